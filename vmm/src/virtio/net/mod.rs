//! virtio-net on a tap, in a slot that may be empty.

mod checksum;
mod tap;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use vmm_sys_util::epoll::EventSet;

use super::{Device, Fault, Model, QUEUE_SIZE, Queues, Watcher};
use crate::config::Nic;
use crate::error::{During, Error};
use crate::state::{Saved, State, StateError};

const RX: usize = 0;
const TX: usize = 1;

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

const HEADER_LEN: usize = size_of::<virtio_net_hdr_v1>();
/// Where the header says how many buffers hold the frame.
const BUFFER_COUNT: std::ops::Range<usize> = 10..12;
/// The header, Ethernet with a VLAN tag, and the largest IPv6 packet.
const MAX_PACKET: usize = HEADER_LEN + 18 + 40 + 0xffff;

pub struct Net {
    watcher: Watcher,
    link: Option<Link>,
}

struct Link {
    nic: Nic,
    readable: bool,
    /// The features for which the tap is set up.
    offloads: Option<u64>,
    incoming: Vec<u8>,
    /// The length of a packet in `incoming` that waits for the guest's buffers.
    waiting: Option<usize>,
    /// A copy, so that the guest cannot change a packet once it is checked.
    outgoing: Vec<u8>,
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
            link: None,
        }
    }

    pub fn attach(&mut self, nic: Nic) -> Result<(), Error> {
        tap::prepare(&nic.tap).during("set up the tap")?;
        self.link_to(nic)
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
            readable: true,
            offloads: None,
            incoming: vec![0; MAX_PACKET],
            waiting: None,
            outgoing: vec![0; MAX_PACKET],
        });
        Ok(())
    }

    pub fn detach(&mut self) -> Result<(), Error> {
        self.link
            .take()
            .map(drop)
            .ok_or_else(|| Error::Config("the network slot is empty".into()))
    }

    fn mac(&self) -> Option<[u8; 6]> {
        self.link.as_ref().map(|link| link.nic.mac)
    }
}

impl Link {
    fn transmit(&mut self, len: usize) {
        let packet = &self.outgoing[..len];
        if checksum::spares_the_sender(packet) {
            // The tap refuses a malformed packet, or any while it is down.
            let _ = rustix::io::write(&self.nic.tap, packet);
        }
    }

    fn receive(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        loop {
            if self.waiting.is_none() && self.readable {
                let read = rustix::io::read(&self.nic.tap, &mut self.incoming[..]);
                self.waiting = read
                    .ok()
                    .filter(|len| (HEADER_LEN..=MAX_PACKET).contains(len));
                self.readable = self.waiting.is_some();
            }
            match self.waiting {
                Some(len) if deliver(&mut self.incoming[..len], queues)? => self.waiting = None,
                _ => return Ok(()),
            }
        }
    }
}

/// False if the packet must wait for more buffers. One that could never fit is dropped.
fn deliver(packet: &mut [u8], queues: &mut Queues) -> Result<bool, Fault> {
    match &mut queues.pop(RX)? {
        Some(chain) if chain.writable.len() >= packet.len() => {
            packet[BUFFER_COUNT].copy_from_slice(&1u16.to_le_bytes());
            let written = chain.writable.write(packet);
            queues.push(RX, chain.head, written).map(|()| true)
        }
        first => {
            queues.put_back(RX, usize::from(first.is_some()));
            deliver_in_parts(packet, queues)
        }
    }
}

fn deliver_in_parts(packet: &mut [u8], queues: &mut Queues) -> Result<bool, Fault> {
    let most = if queues.features() & MERGE_BUFFERS != 0 {
        queues.size(RX).max(1)
    } else {
        1
    };
    let (mut chains, mut room) = (Vec::new(), 0);
    while room < packet.len() {
        let hopeless = chains.len() == most;
        let Some(chain) = (if hopeless { None } else { queues.pop(RX)? }) else {
            queues.put_back(RX, chains.len());
            return Ok(hopeless);
        };
        if chain.writable.len() < HEADER_LEN {
            return Err(Fault::Short);
        }
        room += chain.writable.len();
        chains.push(chain);
    }
    packet[BUFFER_COUNT].copy_from_slice(&(chains.len() as u16).to_le_bytes());
    let mut rest = &*packet;
    let mut used = Vec::new();
    for chain in &mut chains {
        let written = chain.writable.write(rest);
        rest = &rest[written..];
        used.push((chain.head, written));
    }
    queues.push_all(RX, &used)?;
    Ok(true)
}

impl Device for Net {
    fn model(&self) -> &'static Model {
        const TO_HOST: u64 = CSUM | HOST_TSO4 | HOST_TSO6 | HOST_ECN;
        const TO_GUEST: u64 = GUEST_CSUM | GUEST_TSO4 | GUEST_TSO6 | GUEST_ECN;
        &Model {
            name: NetState::KIND,
            id: VIRTIO_ID_NET,
            // Indirect descriptors would cost the guest an allocation for each frame.
            features: MAC | MERGE_BUFFERS | TO_HOST | TO_GUEST,
            queues: 2,
            queue_size: QUEUE_SIZE,
        }
    }

    fn is_present(&self) -> bool {
        self.link.is_some()
    }

    fn config(&self) -> Vec<u8> {
        self.mac().unwrap_or_default().into()
    }

    fn close(&mut self) {
        self.link = None;
    }

    fn ready(&mut self, _: u32, _: EventSet) {
        if let Some(link) = &mut self.link {
            link.readable = true;
        }
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        while let Some(chain) = &mut queues.pop_output(TX)? {
            if let Some(link) = self
                .link
                .as_mut()
                .filter(|_| chain.readable.len() <= MAX_PACKET)
            {
                let len = chain.readable.read(&mut link.outgoing);
                link.transmit(len);
            }
            queues.push(TX, chain.head, 0)?;
        }
        let Some(link) = &mut self.link else {
            return Ok(());
        };
        if link.offloads.replace(queues.features()) != Some(queues.features()) {
            // Without offloads the host finishes each frame itself, which is only slower.
            let _ = tap::set_offloads(&link.nic.tap, queues.features());
        }
        link.receive(queues)
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&NetState)
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        saved.open().map(|NetState| ())
    }
}
