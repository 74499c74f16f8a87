//! virtio-blk on a block device of the host, in a slot that may be empty.

use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use super::buffers::Buffers;
use super::{Device, Fault, Model, Queues};
use crate::config::Disk;
use crate::state::{Saved, StateError};

const SECTOR: u64 = 512;
const HEADER_LEN: usize = 16;
const QUEUE_SIZE: u16 = 256;
/// A request's other two descriptors are its header and its status.
const MAX_SEGMENTS: u32 = QUEUE_SIZE as u32 - 2;

const WRITABLE: Model = Model {
    name: "virtio-blk",
    id: VIRTIO_ID_BLOCK,
    features: 1 << VIRTIO_BLK_F_SEG_MAX | 1 << VIRTIO_BLK_F_BLK_SIZE | 1 << VIRTIO_BLK_F_FLUSH,
    queues: 1,
    queue_size: QUEUE_SIZE,
};
const READ_ONLY: Model = Model {
    features: WRITABLE.features | 1 << VIRTIO_BLK_F_RO,
    ..WRITABLE
};

#[derive(Default)]
pub struct Block(pub Option<Disk>);

impl Device for Block {
    fn model(&self) -> &'static Model {
        match &self.0 {
            Some(disk) if disk.is_read_only => &READ_ONLY,
            _ => &WRITABLE,
        }
    }

    fn is_present(&self) -> bool {
        self.0.is_some()
    }

    fn config(&self) -> Vec<u8> {
        let fields = |disk: &Disk| {
            let sectors = disk.size / SECTOR;
            // Then the largest segment, the most segments, the geometry and the block size.
            let words = [
                sectors as u32,
                (sectors >> 32) as u32,
                0,
                MAX_SEGMENTS,
                0,
                disk.block_size,
            ];
            words.map(u32::to_le_bytes).concat()
        };
        self.0.as_ref().map(fields).unwrap_or_default()
    }

    fn close(&mut self) {
        self.0 = None;
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        while let Some(mut chain) = queues.pop(0)? {
            let mut header = [0; HEADER_LEN];
            if chain.readable.read(&mut header) < HEADER_LEN {
                return Err(Fault::Short);
            }
            let header = u128::from_le_bytes(header);
            let len = chain.writable.len().checked_sub(1).ok_or(Fault::Short)?;
            let mut reply = chain.writable.split_front(len)?;
            let (kind, sector) = (header as u32, (header >> 64) as u64);
            let is_done = match (kind, &self.0) {
                (VIRTIO_BLK_T_IN, Some(disk)) => Some(disk.transfer(sector, &mut reply, false)),
                (VIRTIO_BLK_T_OUT, Some(disk)) => {
                    Some(disk.transfer(sector, &mut chain.readable, true))
                }
                (VIRTIO_BLK_T_FLUSH, Some(disk)) => Some(disk.file.sync_data().is_ok()),
                (_, Some(_)) => None,
                (_, None) => Some(false),
            };
            let status = match is_done {
                Some(true) => VIRTIO_BLK_S_OK,
                Some(false) => VIRTIO_BLK_S_IOERR,
                None => VIRTIO_BLK_S_UNSUPP,
            };
            chain.writable.write(&[status as u8]);
            queues.push(0, chain.head, len + 1)?;
        }
        Ok(())
    }

    /// The guest's cache of a disk holds only while nobody else writes to it, which nothing shows.
    /// Over a disk that has changed, a restored guest would destroy the file system.
    fn save(&self) -> Result<Saved, StateError> {
        Err(StateError::Unavailable(
            "a VM that has a block device cannot be saved or moved".into(),
        ))
    }

    fn restore(&mut self, _: &Saved) -> Result<(), StateError> {
        Err(StateError::Damaged(WRITABLE.name))
    }
}

impl Disk {
    /// Returns whether all of it was done.
    fn transfer(&self, sector: u64, data: &mut Buffers, writes: bool) -> bool {
        let end = sector
            .checked_mul(SECTOR)
            .and_then(|start| start.checked_add(data.len() as u64));
        let Some(end) = end.filter(|&end| end <= self.size && !(writes && self.is_read_only))
        else {
            return false;
        };
        while data.len() > 0 {
            let offset = (end - data.len() as u64) as i64;
            let done = match writes {
                true => data.write_at(&self.file, Some(offset)),
                false => data.read_at(&self.file, offset, usize::MAX),
            };
            if !matches!(done, Ok(1..)) {
                return false;
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use super::super::driver::Driver;
    use super::*;
    use crate::seccomp::Kind;

    const SIZE: u64 = 8 * SECTOR;

    /// The file is twice as long as the disk.
    fn disk(is_read_only: bool) -> (Driver, File) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(2 * SIZE).unwrap();
        let disk = Disk::new(file.try_clone().unwrap(), SIZE, 512, is_read_only);
        let mut driver = Driver::new(Kind::Disks, |_, _| Ok(Block(Some(disk))));
        driver.start(0);
        (driver, file)
    }

    fn header(kind: u32, sector: u64) -> [u8; HEADER_LEN] {
        (u128::from(sector) << 64 | u128::from(kind)).to_le_bytes()
    }

    fn ask(driver: &mut Driver, readable: &[&[u8]], writable: &[usize]) -> Vec<u8> {
        driver.offer(0, readable, writable);
        driver.settle().unwrap();
        driver.take(0).unwrap()
    }

    #[test]
    fn what_is_written_is_read_back_unless_the_disk_is_read_only() {
        for (is_read_only, status, byte) in [(false, 0, 7), (true, 1, 0)] {
            let driver = &mut disk(is_read_only).0;
            let write = [&header(VIRTIO_BLK_T_OUT, 7)[..], &[7; 500], &[7; 12]];
            assert_eq!(ask(driver, &write, &[1]), [status]);
            assert_eq!(ask(driver, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [0]);
            let read = ask(driver, &[&header(VIRTIO_BLK_T_IN, 6)], &[512, 513]);
            assert_eq!(read, [&[0; 512][..], &[byte; 512], &[0]].concat());
            assert_eq!(ask(driver, &[&header(VIRTIO_BLK_T_GET_ID, 0)], &[1]), [2]);
        }
    }

    #[test]
    fn fuzz_disk_requests_stay_on_the_disk() {
        runxc_fuzz::run(100, |rng| {
            let (mut driver, file) = disk(false);
            for _ in 0..20 {
                let sector = runxc_fuzz::pick(rng, &[0, 7, 8, 9, 1 << 55, u64::MAX]);
                let (header, data) = (header(rng.u32(..6), sector), vec![1; rng.usize(..2048)]);
                let header = &header[..HEADER_LEN - usize::from(rng.u8(..) == 0)];
                driver.offer(0, &[header, &data], &[rng.usize(..2048)]);
                if driver.settle().is_err() {
                    break;
                }
                driver.take(0).unwrap();
            }
            let mut beyond = [1; SIZE as usize];
            file.read_exact_at(&mut beyond, SIZE).unwrap();
            assert!(beyond == [0; SIZE as usize] && file.metadata().unwrap().len() == 2 * SIZE);
        });
    }
}
