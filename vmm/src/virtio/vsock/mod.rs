//! virtio-vsock: streams from the host's Unix sockets to ports of the guest.
//!
//! Only the host opens connections, so the guest cannot make us hold more than
//! a buffer for each of those.

mod connection;
mod packet;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::unix::net::{UnixListener, UnixStream};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vm_memory::ByteValued;
use vmm_sys_util::epoll::EventSet;

use self::connection::Connection;
use self::packet::*;
use super::buffers::Buffers;
use super::{Device, Fault, INDIRECT_DESCRIPTORS, Model, Queues, Watcher};
use crate::config;
use crate::error::{During, Error};
use crate::state::{Saved, State, StateError};

const RX: usize = 0;
const TX: usize = 1;

/// Further ones wait in their listener's queue.
const MAX_CONNECTIONS: usize = 1024;
/// Answers to stray packets. Further ones are dropped.
const MAX_REPLIES: usize = 2 * MAX_CONNECTIONS;
/// A connection's host port is also its tag.
const HOST_PORTS: std::ops::Range<u32> = 1 << 30..1 << 31;
const LISTENER: u32 = 0;

pub struct Vsock {
    watcher: Watcher,
    listeners: Vec<(UnixListener, u32)>,
    may_accept: bool,
    /// The port to which the guest has yet to connect, to show that it listens.
    awaited_port: Option<u32>,
    /// By host port.
    connections: BTreeMap<u32, Connection>,
    next_port: u32,
    /// The connection that was served last, so that each gets its turn.
    turn: u32,
    replies: VecDeque<Header>,
    closed: bool,
}

/// Sockets cannot be saved, so a restored guest sees its connections reset.
#[derive(Serialize, Deserialize)]
struct VsockState {
    awaited_port: Option<u32>,
    next_port: u32,
    /// Host and guest ports.
    connections: Vec<(u32, u32)>,
}

impl State for VsockState {
    const KIND: &str = "virtio-vsock";
    const VERSION: u16 = 1;
}

impl Vsock {
    pub fn new(config: config::Vsock, watcher: Watcher) -> Result<Self, Error> {
        for (listener, _) in &config.listeners {
            listener
                .set_nonblocking(true)
                .and_then(|()| watcher.watch(listener, LISTENER, EventSet::IN))
                .during("listen for vsock connections")?;
        }
        Ok(Self {
            watcher,
            listeners: config.listeners,
            may_accept: false,
            awaited_port: config.ready_port,
            connections: BTreeMap::new(),
            next_port: HOST_PORTS.start,
            turn: 0,
            replies: VecDeque::new(),
            closed: false,
        })
    }

    pub fn connect(&mut self, stream: UnixStream, guest_port: u32) -> io::Result<()> {
        if self.closed {
            return Err(io::Error::new(
                io::ErrorKind::ConnectionRefused,
                "the VM has ended",
            ));
        }
        if self.connections.len() >= MAX_CONNECTIONS {
            return Err(io::Error::other(format!(
                "the VM has {MAX_CONNECTIONS} connections already"
            )));
        }
        while !HOST_PORTS.contains(&self.next_port)
            || self.connections.contains_key(&self.next_port)
        {
            self.next_port = HOST_PORTS.start | (self.next_port.wrapping_add(1) % HOST_PORTS.start);
        }
        let port = self.next_port;
        self.next_port += 1;
        stream.set_nonblocking(true)?;
        self.watcher
            .watch(&stream, port, EventSet::IN | EventSet::OUT)?;
        self.connections
            .insert(port, Connection::new(stream, port, guest_port));
        Ok(())
    }

    fn accept(&mut self) {
        while self.may_accept && self.connections.len() < MAX_CONNECTIONS {
            let accepted = self
                .listeners
                .iter()
                .find_map(|(listener, port)| Some((listener.accept().ok()?.0, *port)));
            match accepted {
                // On failure the client sees its connection close.
                Some((stream, port)) => drop(self.connect(stream, port)),
                None => self.may_accept = false,
            }
        }
    }

    fn receive(&mut self, packet: &mut Buffers) -> Result<(), Fault> {
        let mut header = Header::default();
        if packet.read(header.as_mut_slice()) < HEADER_LEN {
            return Err(Fault::Short);
        }
        if (header.source, header.destination) != (GUEST, HOST) {
            return Ok(());
        }
        let (host_port, guest_port) = (header.destination_port, header.source_port);
        let is_stream = header.socket_type == STREAM;
        match self.connections.get_mut(&host_port) {
            Some(connection) if is_stream && connection.guest_port == guest_port => {
                connection.receive(&header, packet);
            }
            _ if header.operation == RESET => {}
            _ => {
                // The attempt is the whole message, so it is refused like any other.
                if header.operation == REQUEST && self.awaited_port == Some(host_port) {
                    self.awaited_port = None;
                }
                self.reset_later(host_port, guest_port);
            }
        }
        Ok(())
    }

    fn reset_later(&mut self, host_port: u32, guest_port: u32) {
        if self.replies.len() < MAX_REPLIES {
            self.replies
                .push_back(Header::to_guest(host_port, guest_port, RESET));
        }
    }

    /// Fills the guest's buffers while there is something to send.
    fn deliver(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        loop {
            let next = self.next_in_turn();
            if self.replies.is_empty() && next.is_none() {
                return Ok(());
            }
            let Some(mut chain) = queues.pop(RX)? else {
                return Ok(());
            };
            let mut front = chain.writable.split_front(HEADER_LEN)?;
            if chain.writable.len() == 0 {
                return Err(Fault::Short);
            }
            let header = self.replies.pop_front().or_else(|| {
                self.turn = next?;
                self.connections
                    .get_mut(&self.turn)?
                    .next_packet(&mut chain.writable)
            });
            match header {
                Some(header) => {
                    front.write(header.as_slice());
                    queues.push(RX, chain.head, HEADER_LEN + header.len as usize)?;
                }
                None => queues.put_back(RX, 1),
            }
        }
    }

    fn next_in_turn(&self) -> Option<u32> {
        if self.awaited_port.is_some() {
            return None;
        }
        let mut all = self
            .connections
            .range(self.turn + 1..)
            .chain(self.connections.range(..=self.turn));
        all.find(|(_, connection)| connection.may_have_packet())
            .map(|(&port, _)| port)
    }
}

impl Device for Vsock {
    fn model(&self) -> &'static Model {
        &Model {
            name: VsockState::KIND,
            id: VIRTIO_ID_VSOCK,
            features: INDIRECT_DESCRIPTORS,
            queues: 3,
            // Linux fills each place with 4 KiB, for as long as the VM lives.
            queue_size: 64,
        }
    }

    fn config(&self) -> Vec<u8> {
        GUEST.to_le_bytes().into()
    }

    fn reset(&mut self) {
        self.connections.clear();
        self.replies.clear();
    }

    fn close(&mut self) {
        self.reset();
        self.listeners.clear();
        self.closed = true;
    }

    fn ready(&mut self, tag: u32, events: EventSet) {
        self.may_accept |= tag == LISTENER;
        if let Some(connection) = self.connections.get_mut(&tag) {
            connection.ready(events);
        }
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        while let Some(mut chain) = queues.pop_output(TX)? {
            self.receive(&mut chain.readable)?;
            queues.push(TX, chain.head, 0)?;
        }
        loop {
            self.accept();
            self.deliver(queues)?;
            let before = self.connections.len();
            self.connections
                .retain(|_, connection| !connection.is_over());
            if !self.may_accept || self.connections.len() == before {
                return Ok(());
            }
        }
    }

    fn save(&self) -> Result<Saved, StateError> {
        let open = self
            .connections
            .iter()
            .map(|(&port, connection)| (port, connection.guest_port));
        let refused = self
            .replies
            .iter()
            .map(|reply| (reply.source_port, reply.destination_port));
        Saved::of(&VsockState {
            awaited_port: self.awaited_port,
            next_port: self.next_port,
            connections: open.chain(refused).collect(),
        })
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        let state: VsockState = saved.open()?;
        self.reset();
        (self.awaited_port, self.next_port) = (state.awaited_port, state.next_port);
        for (host_port, guest_port) in state.connections {
            self.reset_later(host_port, guest_port);
        }
        Ok(())
    }
}
