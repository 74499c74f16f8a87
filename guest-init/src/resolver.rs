//! Stands in for Docker's resolver, which listens on the loopback interface of the engine's
//! namespace, out of the guest's reach.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use runxc_protocol::{Bytes, DnsMessage, Reply, receive, send};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use crate::sys;

const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 11), 53);

/// Beyond these the oldest is dropped, and its client asks again.
const MAX_QUERIES: usize = 1024;
const MAX_CONNECTIONS: usize = 64;

enum Client {
    Udp(SocketAddr),
    Tcp(u64),
}

struct Connection {
    stream: TcpStream,
    /// The start of a query.
    inbox: Vec<u8>,
    /// Whether the client may send more. It may still be waiting for answers.
    open: bool,
}

struct Relay<'a> {
    host: &'a File,
    udp: UdpSocket,
    listener: TcpListener,
    connections: BTreeMap<u64, Connection>,
    queries: BTreeMap<u64, Client>,
    /// Numbers both connections and queries, oldest first.
    serial: u64,
}

/// Accepts the request, and serves until the host closes the connection.
pub fn relay(mut host: &File) -> Result<()> {
    let udp = bind(SocketType::DGRAM).context("bind 127.0.0.11:53")?;
    let listener = bind(SocketType::STREAM).context("bind 127.0.0.11:53")?;
    rustix::net::listen(&listener, MAX_CONNECTIONS as i32)?;
    send(&mut host, &Reply::Done)?;
    let mut relay = Relay {
        host,
        udp: udp.into(),
        listener: listener.into(),
        connections: BTreeMap::new(),
        queries: BTreeMap::new(),
        serial: 0,
    };
    while relay.step().is_ok() {}
    Ok(())
}

fn bind(kind: SocketType) -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, kind, flags, None)?;
    // These let a name server in the container bind port 53 of every address.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, true)?;
    rustix::net::bind(&socket, &ADDRESS)?;
    Ok(socket)
}

impl Relay<'_> {
    fn step(&mut self) -> Result<()> {
        let open = || self.connections.iter().filter(|(_, c)| c.open);
        let fixed = [self.host.as_fd(), self.udp.as_fd(), self.listener.as_fd()];
        let all = fixed.into_iter().chain(open().map(|c| c.1.stream.as_fd()));
        let mut fds: Vec<_> = all
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        sys::poll(&mut fds, None)?;
        let ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        let readable = open().zip(&ready[3..]).filter(|(_, ready)| **ready);
        for key in readable.map(|((key, _), _)| *key).collect::<Vec<_>>() {
            self.read_tcp(key)?;
        }
        if ready[0] {
            let answer = receive(&mut self.host)?;
            self.deliver(answer);
        }
        if ready[1] {
            let mut query = vec![0; u16::MAX.into()];
            if let Ok((len, client)) = self.udp.recv_from(&mut query) {
                self.ask(Client::Udp(client), &query[..len])?;
            }
        }
        // The client is still in the queue, so the next poll would return at once.
        if ready[2] && self.accept().is_err() {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        Ok(())
    }

    fn accept(&mut self) -> io::Result<()> {
        let (stream, _) = self.listener.accept()?;
        stream.set_nonblocking(true)?;
        self.serial += 1;
        let (inbox, open) = (Vec::new(), true);
        self.connections.insert(
            self.serial,
            Connection {
                stream,
                inbox,
                open,
            },
        );
        if self.connections.len() > MAX_CONNECTIONS {
            self.connections.pop_first();
        }
        Ok(())
    }

    fn read_tcp(&mut self, key: u64) -> Result<()> {
        let Some(connection) = self.connections.get_mut(&key) else {
            return Ok(());
        };
        let mut buffer = [0; 4096];
        let len = connection.stream.read(&mut buffer).unwrap_or(0);
        connection.open = len > 0;
        connection.inbox.extend(&buffer[..len]);
        let queries: Vec<_> = std::iter::from_fn(|| take_query(&mut connection.inbox)).collect();
        for query in queries {
            self.ask(Client::Tcp(key), &query)?;
        }
        self.close_if_done(key);
        Ok(())
    }

    fn close_if_done(&mut self, key: u64) {
        let waits = |client: &Client| matches!(client, Client::Tcp(other) if *other == key);
        if self.connections.get(&key).is_some_and(|c| !c.open) && !self.queries.values().any(waits)
        {
            self.connections.remove(&key);
        }
    }

    fn ask(&mut self, client: Client, query: &[u8]) -> Result<()> {
        self.serial += 1;
        let message = DnsMessage {
            id: self.serial as u32,
            tcp: matches!(client, Client::Tcp(_)),
            payload: Bytes::from(query),
        };
        self.queries.insert(self.serial, client);
        if self.queries.len() > MAX_QUERIES {
            self.queries.pop_first();
        }
        Ok(send(&mut self.host, &message)?)
    }

    fn deliver(&mut self, answer: DnsMessage) {
        let age = (self.serial as u32).wrapping_sub(answer.id);
        match self.queries.remove(&self.serial.wrapping_sub(age.into())) {
            Some(Client::Udp(client)) => drop(self.udp.send_to(&answer.payload, client)),
            Some(Client::Tcp(key)) => {
                let len = (answer.payload.len() as u16).to_be_bytes();
                let framed = [&len[..], &answer.payload].concat();
                let connection = self.connections.get_mut(&key);
                match connection.map(|connection| connection.stream.write_all(&framed)) {
                    Some(Ok(())) => self.close_if_done(key),
                    _ => drop(self.connections.remove(&key)),
                }
            }
            None => {}
        }
    }
}

/// Over TCP, each message follows its length.
fn take_query(inbox: &mut Vec<u8>) -> Option<Vec<u8>> {
    let end = 2 + usize::from(u16::from_be_bytes(*inbox.first_chunk()?));
    (inbox.len() >= end).then(|| inbox.drain(..end).skip(2).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_is_taken_only_when_whole() {
        let mut inbox = b"\0\x02ab\0\x03c".to_vec();
        assert_eq!(take_query(&mut inbox).unwrap(), b"ab");
        assert_eq!(take_query(&mut inbox), None);
        inbox.extend(b"de");
        assert_eq!(take_query(&mut inbox).unwrap(), b"cde");
    }
}
