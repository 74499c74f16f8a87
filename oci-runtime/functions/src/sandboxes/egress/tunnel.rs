//! Carries out what a guest asks for through its tunnel, as far as its gate allows.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use runxc_lifecycle::Sandbox;
use runxc_protocol::agent::{Call, Datagram, Inbound, Outbound};
use runxc_protocol::{Bytes, encode};
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpStream, UdpSocket, lookup_host};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::server_name::{self, HTTP, HTTPS};
use super::{Gate, Pass, is_another_host};
use crate::config::Destination;
use crate::sandboxes::agent::{self, Rest};
use crate::support::lock;

const CONNECT_LIMIT: Duration = Duration::from_secs(30);
/// A UDP peer is forgotten after this much silence.
const SILENCE: Duration = Duration::from_secs(30);
const BACKLOG: usize = 16;
/// Each has a thread.
const MAX_LOOKUPS: usize = 4;
const MAX_ADDRESSES: usize = 12;

#[derive(Clone)]
struct Tunnel {
    gate: Arc<Gate>,
    guest: Arc<Sandbox>,
    answers: mpsc::Sender<Inbound>,
    lookups: Arc<Semaphore>,
}

/// Every flow ends when this is dropped.
pub async fn serve(gate: Arc<Gate>, guest: Arc<Sandbox>, connection: Rest) {
    let ((reader, mut writer), (answers, mut pending)) =
        (connection.into_inner(), mpsc::channel(BACKLOG));
    let lookups = Arc::new(Semaphore::new(MAX_LOOKUPS));
    let tunnel = Tunnel {
        gate,
        guest,
        answers,
        lookups,
    };
    let write = async {
        while let Some(answer) = pending.recv().await {
            writer.write_all(&encode(&answer).ok()?).await.ok()?;
        }
        Some(())
    };
    let read = async {
        let (mut messages, mut flows, mut peers) =
            (agent::frames(reader), JoinSet::new(), Peers::new());
        while let Some(Ok(message)) = messages.next().await {
            while flows.try_join_next().is_some() {}
            if let Some(refusal) = tunnel.begin(message, &mut flows, &mut peers) {
                tunnel.answer(refusal).await;
            }
            // A flood must not keep the thread from other sandboxes.
            tokio::task::consume_budget().await;
        }
    };
    tokio::select! {
        _ = write => {}
        () = read => {}
    }
}

/// By the program's address, and its destination.
type Peers = BTreeMap<(SocketAddrV4, SocketAddrV4), mpsc::Sender<Bytes>>;

impl Tunnel {
    async fn answer(&self, answer: Inbound) {
        // It fails when the tunnel has ended.
        let _ = self.answers.send(answer).await;
    }

    /// Returns the answer to what is refused at once.
    fn begin(
        &self,
        message: Outbound,
        flows: &mut JoinSet<()>,
        peers: &mut Peers,
    ) -> Option<Inbound> {
        match message {
            Outbound::Connect { flow, to } => {
                let Some((name, pass)) = self.permission_for(*to.ip()) else {
                    return Some(Inbound::Refused {
                        flow,
                        is_port_closed: false,
                    });
                };
                flows.spawn(self.clone().connect(flow, to, name, pass));
            }
            Outbound::Resolve { query, name } => {
                let name = Destination::domain(&name)
                    .filter(|it| self.gate.policy.borrow().allows(None, Some(it)));
                let Some((name, pass)) = name.and_then(|name| Some((name, self.gate.pass()?)))
                else {
                    return Some(Inbound::Resolved {
                        query,
                        addresses: Vec::new(),
                    });
                };
                flows.spawn(self.clone().resolve(query, name, pass));
            }
            Outbound::Datagram(Datagram { from, to, payload }) => {
                if peers.get(&(from, to)).is_none_or(mpsc::Sender::is_closed) {
                    // A datagram names no server, so a domain cannot allow it.
                    self.gate.allows(*to.ip(), None).then_some(())?;
                    let ((_, pass), (sender, payloads)) =
                        (self.permission_for(*to.ip())?, mpsc::channel(BACKLOG));
                    peers.retain(|_, peer| !peer.is_closed());
                    peers.insert((from, to), sender);
                    let tunnel = self.clone();
                    flows.spawn(
                        async move { drop((tunnel.exchange(from, to, payloads).await, pass)) },
                    );
                }
                // A network may lose datagrams.
                let _ = peers.get(&(from, to))?.try_send(payload);
            }
        }
        None
    }

    /// With the name that allows it, if its address alone does not.
    fn permission_for(&self, address: Ipv4Addr) -> Option<(Option<String>, Pass)> {
        let name = match self.gate.allows(address, None) {
            true => None,
            false => Some(self.gate.name_for(address)?),
        };
        is_another_host(address).then_some(())?;
        Some((name, self.gate.pass()?))
    }

    async fn connect(self, flow: u16, to: SocketAddrV4, name: Option<String>, _pass: Pass) {
        match timeout(CONNECT_LIMIT, TcpStream::connect(to)).await {
            Ok(Ok(server)) => _ = self.relay(flow, server, to, name).await,
            failure => {
                let is_port_closed =
                    matches!(failure, Ok(Err(it)) if it.kind() == ErrorKind::ConnectionRefused);
                self.answer(Inbound::Refused {
                    flow,
                    is_port_closed,
                })
                .await;
            }
        }
    }

    async fn relay(
        &self,
        flow: u16,
        mut server: TcpStream,
        to: SocketAddrV4,
        mut name: Option<String>,
    ) -> Option<()> {
        let mut client = agent::perform(&self.guest, &Call::Accept { flow })
            .await
            .ok()?;
        server.set_nodelay(true).ok()?;
        let mut start = Vec::new();
        if let Some(name) = name.as_mut().filter(|_| [HTTP, HTTPS].contains(&to.port())) {
            (*name, start) = timeout(CONNECT_LIMIT, server_name::read(&mut client, to.port()))
                .await
                .ok()??;
        }
        let copy = async {
            server.write_all(&start).await?;
            copy_bidirectional(&mut client, &mut server).await
        };
        tokio::select! {
            biased;
            () = self.gate.revoked(*to.ip(), name.as_deref()) => None,
            copied = copy => copied.ok().map(drop),
        }
    }

    async fn resolve(self, query: u16, name: String, _pass: Pass) {
        let _turn = self.lookups.acquire().await;
        let found = lookup_host((name.as_str(), 0)).await.into_iter().flatten();
        let found = found.filter_map(|address| match address {
            SocketAddr::V4(address) => {
                Some(*address.ip()).filter(|&it| self.gate.allows(it, Some(&name)))
            }
            SocketAddr::V6(_) => None,
        });
        let addresses = Vec::from_iter(found.take(MAX_ADDRESSES));
        addresses
            .iter()
            .for_each(|&address| lock(&self.gate.learned).add(&name, address));
        self.answer(Inbound::Resolved { query, addresses }).await;
    }

    async fn exchange(
        &self,
        program: SocketAddrV4,
        peer: SocketAddrV4,
        mut payloads: mpsc::Receiver<Bytes>,
    ) -> io::Result<()> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
        socket.connect(peer).await?;
        let mut buffer = Vec::with_capacity(u16::MAX.into());
        loop {
            buffer.clear();
            tokio::select! {
                biased;
                () = self.gate.revoked(*peer.ip(), None) => return Ok(()),
                received = socket.recv_buf(&mut buffer) => {
                    let (from, to, payload) = (peer, program, buffer[..received?].to_vec().into());
                    self.answer(Inbound::Datagram(Datagram { from, to, payload })).await;
                }
                Some(payload) = payloads.recv() => socket.send(&payload).await.map(drop)?,
                () = sleep(SILENCE) => return Ok(()),
            }
        }
    }
}
