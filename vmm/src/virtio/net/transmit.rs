//! Moves frames from the guest's buffers to the tap.

use std::fs::File;

use super::coalesce::Segment;
use super::{MAX_PACKET, TX, checksum};
use crate::virtio::buffers::Buffers;
use crate::virtio::{Fault, Queues};

/// Up to this length, a copy costs less than a list of the guest's buffers.
const SMALL_PACKET: usize = 512;

#[derive(Default)]
pub struct Transmitter {
    /// The last packet's copy, kept only until the queue shows whether the next one continues it.
    held: Vec<u8>,
}

impl Transmitter {
    pub fn transmit(&mut self, tap: &File, queues: &mut Queues) -> Result<(), Fault> {
        let mut front = [0; SMALL_PACKET];
        while let Some(chain) = &mut queues.pop_output(TX)? {
            let packet = &mut chain.readable;
            // The headers go from a copy, so that the guest cannot change them once they are checked.
            let (len, copied) = (packet.len(), packet.read(&mut front));
            if len <= MAX_PACKET && checksum::spares_the_sender(&front[..copied]) {
                self.add(tap, &front[..copied], packet);
            }
            queues.push(TX, chain.head, 0)?;
        }
        self.flush(tap);
        Ok(())
    }

    fn add(&mut self, tap: &File, front: &[u8], rest: &Buffers) {
        let is_joined = !self.held.is_empty()
            && Segment::parse(front, front.len() + rest.len())
                .is_some_and(|next| next.append_to(&mut self.held));
        if !is_joined {
            self.flush(tap);
            self.held.extend_from_slice(front);
        }
        if rest.len() > 0 {
            let mut whole = Buffers::default();
            whole.append(self.held.as_mut_slice().into());
            rest.slices().for_each(|slice| whole.append(*slice));
            let _ = whole.write_to(tap, MAX_PACKET);
            drop(whole);
            self.held.clear();
        }
    }

    fn flush(&mut self, tap: &File) {
        if !self.held.is_empty() {
            // The tap refuses a malformed packet, or any while it is down.
            let _ = rustix::io::write(tap, &self.held);
            self.held.clear();
        }
    }
}
