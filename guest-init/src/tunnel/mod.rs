//! A sandbox's way out. Its VM has no network device, so the host decides on every connection.
//!
//! The default route leads to a tun device that guest-init reads. A TCP connection's first packet
//! waits there until the host has connected, so that connect(2) gives the true result. Its packets
//! then go back into the guest, readdressed to a socket whose bytes are copied to the host.

mod device;
mod dns;
mod flows;
mod packets;

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use runxc_protocol::agent::{Datagram, Event, GATEWAY, Inbound, Outbound};
use runxc_protocol::{receive, send};
use rustix::event::PollFlags;

use self::flows::{Flows, Verdict};
use self::packets::{Packet, Unreachable};
use crate::{dial, sys};

/// Link-local, so that it hides no destination that the host would allow.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 21);
const RESOLVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 53);
/// For a program that has given up while the host was connecting.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

static TUNNEL: OnceLock<Tunnel> = OnceLock::new();

struct Tunnel {
    device: File,
    /// Without it, everything is refused.
    host: Mutex<Option<Arc<File>>>,
    flows: Mutex<Flows>,
    queries: Mutex<dns::Queries>,
}

pub fn make() -> Result<()> {
    let new = Tunnel {
        device: device::create(ADDRESS).context("make the tunnel's device")?,
        host: Mutex::default(),
        flows: Mutex::default(),
        queries: Mutex::default(),
    };
    ensure!(TUNNEL.set(new).is_ok(), "the tunnel exists");
    let (tunnel, builder) = (find()?, thread::Builder::new().stack_size(128 << 10));
    Ok(builder.spawn(|| tunnel.run()).map(drop)?)
}

/// Programs expect their hostname to resolve, and /etc/hosts is the same in every clone.
pub fn set_own_name(name: &str) {
    if let Some(tunnel) = TUNNEL.get() {
        sys::lock(&tunnel.queries).own_name = name.into();
    }
}

fn find() -> Result<&'static Tunnel> {
    TUNNEL.get().context("there is no tunnel")
}

/// Accepts the call, and serves until the host closes the connection.
pub fn open(mut host: &File) -> Result<()> {
    let tunnel = find()?;
    // In a copy of the VM, nobody is going to answer the original's questions.
    sys::lock(&tunnel.flows).forget_waiting();
    let copy = Arc::new(host.try_clone()?);
    send(&mut host, &Event::Done)?;
    *sys::lock(&tunnel.host) = Some(copy);
    while let Ok(message) = receive(&mut host) {
        tunnel.emit(tunnel.bring_in(message));
    }
    Ok(())
}

/// Accepts the call, and copies both ways until the connection is over.
pub fn accept(flow: u16, host: &File) -> Result<()> {
    let tunnel = find()?;
    let relay = || {
        let listener = TcpListener::bind((ADDRESS, 0))?;
        let first = sys::lock(&tunnel.flows).open(flow, listener.local_addr()?.port());
        tunnel.emit(Some(first.context("there is no such connection")?));
        let has_come = sys::wait_for(listener.as_fd(), PollFlags::IN, Some(HANDSHAKE_LIMIT))?;
        ensure!(has_come, "the program has given up");
        let (socket, _) = listener.accept()?;
        drop(listener);
        socket.set_nodelay(true)?;
        send(&mut &*host, &Event::Done)?;
        dial::join(host, &File::from(OwnedFd::from(socket)));
        Ok(())
    };
    let result = relay();
    sys::lock(&tunnel.flows).close(flow);
    result
}

impl Tunnel {
    /// Until the container deletes the device.
    fn run(&self) {
        let mut buffer = vec![0; u16::MAX.into()];
        while let Ok(len) = (&self.device).read(&mut buffer) {
            self.emit(self.take_out(&buffer[..len]));
        }
    }

    fn emit(&self, packet: Option<Vec<u8>>) {
        // A network may lose packets.
        let _ = packet.map(|packet| (&self.device).write(&packet));
    }

    /// False if there is no host to tell.
    fn tell(&self, message: &Outbound) -> bool {
        let host = sys::lock(&self.host).clone();
        host.is_some_and(|host| send(&mut &*host, message).is_ok())
    }

    /// Like the next, it returns a packet for the guest.
    fn take_out(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let message = match packets::parse(bytes)? {
            Packet::Tcp(segment) => match sys::lock(&self.flows).route(&segment, bytes)? {
                Verdict::Pass(packet) => return Some(packet),
                Verdict::Ask { flow, to } => Outbound::Connect { flow, to },
            },
            Packet::Udp(datagram) if datagram.to == RESOLVER => {
                match sys::lock(&self.queries).ask(datagram.from, &datagram.payload)? {
                    Ok(question) => question,
                    Err(answer) => return from_resolver(answer),
                }
            }
            Packet::Udp(datagram) => Outbound::Datagram(datagram),
            Packet::Other => return packets::unreachable(bytes, Unreachable::Forbidden),
        };
        match message {
            _ if self.tell(&message) => None,
            Outbound::Connect { flow, .. } => self.bring_in(Inbound::Refused {
                flow,
                is_port_closed: false,
            }),
            Outbound::Resolve { query, .. } => self.bring_in(Inbound::Resolved {
                query,
                addresses: Vec::new(),
            }),
            Outbound::Datagram(_) => packets::unreachable(bytes, Unreachable::Forbidden),
        }
    }

    fn bring_in(&self, message: Inbound) -> Option<Vec<u8>> {
        match message {
            Inbound::Refused {
                flow,
                is_port_closed,
            } => {
                let why = match is_port_closed {
                    true => Unreachable::Port,
                    false => Unreachable::Forbidden,
                };
                packets::unreachable(&sys::lock(&self.flows).refuse(flow)?, why)
            }
            Inbound::Datagram(datagram) => packets::udp(&datagram),
            Inbound::Resolved { query, addresses } => {
                from_resolver(sys::lock(&self.queries).answer(query, &addresses)?)
            }
        }
    }
}

fn from_resolver((to, payload): dns::Answer) -> Option<Vec<u8>> {
    let (from, payload) = (RESOLVER, payload.into());
    packets::udp(&Datagram { from, to, payload })
}
