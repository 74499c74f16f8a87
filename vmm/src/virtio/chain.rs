//! Reads a chain of descriptors once, and checks it.
//!
//! virtio-queue's own walk looks each field up in the whole of guest memory, which is too
//! slow for packets.

use virtio_queue::desc::split::Descriptor;
use vm_memory::{VolatileMemory, VolatileSlice};

use super::Fault;
use super::buffers::Buffers;
use crate::memory::{self, Memory};
use crate::pages::PageSet;

const DESCRIPTOR_LEN: usize = size_of::<Descriptor>();
/// With indirect descriptors a chain may be longer than its queue. This is also
/// as many as readv(2) takes.
pub const MAX_CHAIN: usize = 1024;

/// Where a queue's descriptors are.
#[derive(Clone, Copy)]
pub struct Table {
    pub address: u64,
    pub entries: usize,
}

impl Table {
    #[inline(always)]
    pub fn chain<'a>(
        self,
        memory: &'a Memory,
        head: u16,
        written: Option<&mut PageSet>,
    ) -> Result<Chain<'a>, Fault> {
        let table = memory::slice(memory, self.address, DESCRIPTOR_LEN * self.entries);
        Chain::read(memory, table.ok_or(Fault::Layout)?, head, written)
    }
}

pub struct Chain<'a> {
    pub head: u16,
    pub readable: Buffers<'a>,
    pub writable: Buffers<'a>,
}

impl<'a> Chain<'a> {
    /// Adds the pages of the writable buffers to `written`.
    #[inline(always)]
    fn read(
        memory: &'a Memory,
        mut table: VolatileSlice<'a>,
        head: u16,
        mut written: Option<&mut PageSet>,
    ) -> Result<Self, Fault> {
        let mut chain = Self {
            head,
            readable: Buffers::default(),
            writable: Buffers::default(),
        };
        let (mut index, mut is_indirect) = (head, false);
        while chain.readable.count() + chain.writable.count() < MAX_CHAIN {
            let place = table.get_ref::<Descriptor>(usize::from(index) * DESCRIPTOR_LEN);
            let descriptor = place.map_err(|_| Fault::Chain)?.load();
            let (address, len) = (descriptor.addr(), descriptor.len() as usize);
            let slice = memory::slice(memory, address.0, len).ok_or(Fault::Address)?;
            if descriptor.refers_to_indirect_table() {
                if is_indirect || len % DESCRIPTOR_LEN != 0 {
                    break;
                }
                (table, index, is_indirect) = (slice, 0, true);
                continue;
            }
            if descriptor.is_write_only() {
                if let Some(written) = &mut written {
                    written.insert_buffer(address.0, len as u64);
                }
                chain.writable.append(slice);
            } else if chain.writable.len() == 0 {
                chain.readable.append(slice);
            } else {
                break;
            }
            // The used ring holds a length of 32 bits.
            if chain.readable.len() + chain.writable.len() > u32::MAX as usize {
                break;
            }
            if !descriptor.has_next() {
                return Ok(chain);
            }
            index = descriptor.next();
        }
        Err(Fault::Chain)
    }
}
