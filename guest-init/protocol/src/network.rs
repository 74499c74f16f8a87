//! The network of the engine's namespace, as the guest should copy it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Bytes, Message};

/// Everything but the loopback interface, which is always up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Network {
    pub interfaces: Vec<Interface>,
    /// Without those that the kernel derives from addresses.
    pub routes: Vec<Route>,
    /// The permanent entries.
    pub neighbours: Vec<Neighbour>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    /// The VMM's slot for the device. The guest lets go of a device that is no
    /// longer listed, so send that before removing it from the VM.
    pub slot: u8,
    pub mac: [u8; 6],
    pub mtu: u32,
    pub up: bool,
    pub addresses: Vec<Address>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Address {
    pub local: IpAddr,
    pub prefix_len: u8,
    /// The other end of a point-to-point link.
    pub peer: Option<IpAddr>,
    pub broadcast: Option<IpAddr>,
    /// `RT_SCOPE_*`.
    pub scope: u8,
    /// Whether the kernel adds a route to the prefix.
    pub prefix_route: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    /// The unspecified address of its family for a default route.
    pub destination: IpAddr,
    pub prefix_len: u8,
    /// Empty for a route that leads nowhere, several for a multipath route.
    pub next_hops: Vec<NextHop>,
    pub preferred_source: Option<IpAddr>,
    pub metric: Option<u32>,
    pub table: u32,
    /// `RT_SCOPE_*`.
    pub scope: u8,
    /// `RTN_*`.
    pub kind: u8,
    /// `RTPROT_*`.
    pub protocol: u8,
    /// `RTAX_*` and its value: the MTU, for one.
    pub metrics: Vec<(u16, u32)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NextHop {
    pub interface: String,
    pub gateway: Option<IpAddr>,
    pub on_link: bool,
    /// The weight less one, as netlink has it.
    pub hops: u8,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Neighbour {
    pub interface: String,
    pub address: IpAddr,
    pub mac: [u8; 6],
}

/// A query from the guest, or the host's answer with the same `id`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DnsMessage {
    pub id: u32,
    /// Whether the client asked over TCP, and so can take a long answer.
    pub tcp: bool,
    /// Without TCP's length prefix.
    pub payload: Bytes,
}

impl Message for DnsMessage {
    const MAX_LEN: usize = u16::MAX as usize + 16;
}
