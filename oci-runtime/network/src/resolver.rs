//! Passes the guest's DNS queries to Docker's resolver, which is on the namespace's loopback.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream, UdpSocket};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use runxc_protocol::{DnsMessage, Request, call, receive, send};

use crate::{Doing, Error, Vm};

const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 11), 53);

/// The ports from which the resolver asks other servers. They lie above the guest's, so that a
/// filter can tell whose answer a packet is.
pub const HOST_PORTS: RangeInclusive<u16> = 0xf000..=0xffff;

/// Further queries are dropped, as by a busy server.
const MAX_IN_FLIGHT: usize = 32;
const TIME_LIMIT: Duration = Duration::from_secs(10);

pub struct Resolver {
    udp_sockets: io::Result<File>,
    port_range: io::Result<File>,
    is_relayed: bool,
}

impl Resolver {
    pub fn open() -> Self {
        let port_range = "/proc/sys/net/ipv4/ip_local_port_range";
        Self {
            udp_sockets: File::open("/proc/thread-self/net/udp"),
            port_range: File::options().write(true).open(port_range),
            is_relayed: false,
        }
    }

    /// Docker binds some port of the address, and translates port 53 to it.
    pub fn is_present(&mut self) -> bool {
        let mut table = String::new();
        if let (false, Ok(file)) = (self.is_relayed, &mut self.udp_sockets) {
            // After a failure, the next change brings another look.
            let _ = file.rewind().and_then(|()| file.read_to_string(&mut table));
        }
        let bound = format!(": {:08X}:", u32::from_ne_bytes(ADDRESS.ip().octets()));
        self.is_relayed || table.contains(&bound)
    }

    /// Starts the relay, unless it runs. It ends with the VM.
    pub fn relay(&mut self, vm: &dyn Vm) -> Result<(), Error> {
        if self.is_relayed {
            return Ok(());
        }
        let range = format!("{} {}", HOST_PORTS.start(), HOST_PORTS.end());
        let file = self
            .port_range
            .as_ref()
            .map_err(|error| error.kind().into());
        file.and_then(|file| file.write_all_at(range.as_bytes(), 0))
            .doing("set ip_local_port_range for Docker's resolver")?;
        let mut connection = vm.connect().doing("reach the guest")?;
        call(&mut connection, &Request::RelayResolver)?;
        let thread = thread::Builder::new().name("resolver".into());
        thread
            .spawn(|| serve(connection, ADDRESS.into()))
            .doing("relay Docker's resolver")?;
        self.is_relayed = true;
        Ok(())
    }
}

fn serve(mut guest: UnixStream, server: SocketAddr) -> Result<(), runxc_protocol::Error> {
    guest.set_read_timeout(None)?;
    guest.set_write_timeout(None)?;
    let answers = Arc::new(Mutex::new(guest.try_clone()?));
    loop {
        let query: DnsMessage = receive(&mut guest)?;
        if Arc::strong_count(&answers) > MAX_IN_FLIGHT {
            continue;
        }
        let answers = answers.clone();
        // A query that is dropped is asked again.
        let _ = thread::Builder::new().spawn(move || {
            let ask = if query.tcp {
                ask_over_tcp
            } else {
                ask_over_udp
            };
            if let Ok(answer) = ask(server, &query.payload) {
                let payload = answer.into();
                let mut guest = answers.lock().unwrap_or_else(PoisonError::into_inner);
                let _ = send(&mut *guest, &DnsMessage { payload, ..query });
            }
        });
    }
}

fn ask_over_udp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    socket.set_read_timeout(Some(TIME_LIMIT))?;
    socket.connect(server)?;
    socket.send(query)?;
    let mut answer = vec![0; u16::MAX.into()];
    let len = socket.recv(&mut answer)?;
    answer.truncate(len);
    Ok(answer)
}

fn ask_over_tcp(server: SocketAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let len = u16::try_from(query.len()).map_err(io::Error::other)?;
    let mut stream = TcpStream::connect_timeout(&server, TIME_LIMIT)?;
    stream.set_read_timeout(Some(TIME_LIMIT))?;
    stream.set_write_timeout(Some(TIME_LIMIT))?;
    stream.write_all(&[&len.to_be_bytes(), query].concat())?;
    let mut len = [0; 2];
    stream.read_exact(&mut len)?;
    let mut answer = vec![0; u16::from_be_bytes(len).into()];
    stream.read_exact(&mut answer)?;
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_holds_up_no_other_and_a_flood_is_dropped() {
        let server = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = server.local_addr().unwrap();
        let (mut guest, host) = UnixStream::pair().unwrap();
        let relay = thread::spawn(move || serve(host, address));
        for id in 0..4 * MAX_IN_FLIGHT as u32 {
            let (tcp, payload) = (false, vec![id as u8].into());
            send(&mut guest, &DnsMessage { id, tcp, payload }).unwrap();
        }
        guest.shutdown(std::net::Shutdown::Write).unwrap();
        assert!(relay.join().unwrap().is_err());

        let mut query = [0];
        for _ in 0..MAX_IN_FLIGHT {
            let (_, client) = server.recv_from(&mut query).unwrap();
            server.send_to(&[query[0], 0xaa], client).unwrap();
            let answer: DnsMessage = receive(&mut guest).unwrap();
            assert_eq!(answer.payload[..], [answer.id as u8, 0xaa]);
        }
        assert!(receive::<DnsMessage>(&mut guest).is_err());
    }
}
