//! One queue pair of virtio-net on a tap, in a slot that may be empty.

mod checksum;
mod coalesce;
mod receive;
mod tap;
#[cfg(test)]
mod tests;
mod transmit;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use vmm_sys_util::epoll::EventSet;

use self::receive::Receiver;
use self::transmit::Transmitter;
use super::{Device, Fault, Model, QUEUE_SIZE, Queues, Watcher};
use crate::config::Nic;
use crate::error::{During, Error};
use crate::state::{Saved, State, StateError};

const RX: usize = 0;
pub const TX: usize = 1;

const CSUM: u64 = 1 << VIRTIO_NET_F_CSUM;
const GUEST_CSUM: u64 = 1 << VIRTIO_NET_F_GUEST_CSUM;
const MAC: u64 = 1 << VIRTIO_NET_F_MAC;
const GUEST_TSO4: u64 = 1 << VIRTIO_NET_F_GUEST_TSO4;
const GUEST_TSO6: u64 = 1 << VIRTIO_NET_F_GUEST_TSO6;
const GUEST_ECN: u64 = 1 << VIRTIO_NET_F_GUEST_ECN;
const HOST_TSO4: u64 = 1 << VIRTIO_NET_F_HOST_TSO4;
const HOST_TSO6: u64 = 1 << VIRTIO_NET_F_HOST_TSO6;
const HOST_ECN: u64 = 1 << VIRTIO_NET_F_HOST_ECN;
const MERGE_BUFFERS: u64 = 1 << VIRTIO_NET_F_MRG_RXBUF;
/// X-LibOS's `VIRTIO_NET_F_PAIRS`.
const QUEUE_PAIRS: u64 = 1 << 49;

const HEADER_LEN: usize = size_of::<virtio_net_hdr_v1>();
/// Where the header says how many buffers hold the frame.
const BUFFER_COUNT: std::ops::Range<usize> = 10..12;
/// The header, Ethernet with a VLAN tag, and the largest IPv6 packet.
const MAX_PACKET: usize = HEADER_LEN + 18 + 40 + 0xffff;

pub struct Net {
    watcher: Watcher,
    is_first_pair: bool,
    link: Option<Link>,
}

struct Link {
    nic: Nic,
    queue_pairs: u16,
    /// The tap is set up for the first driver alone. That takes the host's RTNL lock, which a guest
    /// could otherwise hold by resetting the device over and over.
    has_had_driver: bool,
    receiver: Receiver,
    transmitter: Transmitter,
}

/// A packet that waited is lost, as on any network. The tap and its address are the new host's.
#[derive(Serialize, Deserialize)]
struct NetState;

impl State for NetState {
    const KIND: &str = "virtio-net";
    const VERSION: u16 = 1;
}

impl Net {
    pub fn new(watcher: Watcher) -> Self {
        Self {
            watcher,
            is_first_pair: true,
            link: None,
        }
    }

    pub fn further_pair(watcher: Watcher) -> Self {
        Self {
            is_first_pair: false,
            ..Self::new(watcher)
        }
    }

    pub fn attach(&mut self, nic: Nic) -> Result<(), Error> {
        tap::prepare(&nic.tap).during("set up the tap")?;
        if !self.is_first_pair {
            // An older guest never drives this pair, and would miss the flows that came here.
            tap::steer_flows(&nic.tap, false).during("detach a queue of the tap")?;
        }
        self.link_to(nic)
    }

    /// The interface's address and how many pairs it has, unless the slot is empty.
    pub fn interface(&mut self) -> Option<([u8; 6], &mut u16)> {
        let link = self.link.as_mut()?;
        Some((link.nic.mac, &mut link.queue_pairs))
    }

    fn link_to(&mut self, nic: Nic) -> Result<(), Error> {
        if self.link.is_some() {
            return Err(Error::Config("the network slot is in use".into()));
        }
        self.watcher
            .watch(&nic.tap, 0, EventSet::IN)
            .during("watch the tap")?;
        self.link = Some(Link {
            nic,
            queue_pairs: 1,
            has_had_driver: false,
            receiver: Receiver::new(),
            transmitter: Transmitter::default(),
        });
        Ok(())
    }

    pub fn detach(&mut self) -> Result<(), Error> {
        self.link
            .take()
            .map(drop)
            .ok_or_else(|| Error::Config("the network slot is empty".into()))
    }
}

impl Device for Net {
    fn model(&self) -> &'static Model {
        const TO_HOST: u64 = CSUM | HOST_TSO4 | HOST_TSO6 | HOST_ECN;
        const TO_GUEST: u64 = GUEST_CSUM | GUEST_TSO4 | GUEST_TSO6 | GUEST_ECN;
        const FIRST: Model = Model {
            name: NetState::KIND,
            id: VIRTIO_ID_NET,
            // Indirect descriptors would cost the guest an allocation for each frame.
            features: MAC | MERGE_BUFFERS | QUEUE_PAIRS | TO_HOST | TO_GUEST,
            queues: 2,
            queue_size: QUEUE_SIZE,
        };
        // Its buffers then fit in the MiB that the guest gets for each vCPU.
        const FURTHER: Model = Model {
            queue_size: QUEUE_SIZE / 2,
            ..FIRST
        };
        if self.is_first_pair { &FIRST } else { &FURTHER }
    }

    fn is_present(&self) -> bool {
        self.link.is_some()
    }

    fn config(&self) -> Vec<u8> {
        let status = [0; 2];
        let of =
            |link: &Link| [&link.nic.mac[..], &status, &link.queue_pairs.to_le_bytes()].concat();
        self.link.as_ref().map(of).unwrap_or_default()
    }

    fn close(&mut self) {
        self.link = None;
    }

    fn ready(&mut self, _: u32, _: EventSet) {
        if let Some(link) = &mut self.link {
            link.receiver.readable = true;
        }
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        let Some(link) = &mut self.link else {
            while let Some(chain) = queues.pop_output(TX)? {
                queues.push(TX, chain.head, 0)?;
            }
            return Ok(());
        };
        link.transmitter.transmit(&link.nic.tap, queues)?;
        if !std::mem::replace(&mut link.has_had_driver, true) {
            // A failure is only slower: the host finishes each frame itself, or uses other queues.
            let _ = match self.is_first_pair {
                true => tap::set_offloads(&link.nic.tap, queues.features()),
                false => tap::steer_flows(&link.nic.tap, true),
            };
        }
        link.receiver.receive(&link.nic.tap, queues)
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&NetState)
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        saved.open().map(|NetState| ())
    }
}
