//! Routes the guest's port and memory accesses to devices. Where there is none,
//! reads give all ones and writes do nothing, as on a PC.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use vm_memory::{Bytes, GuestAddress};

use crate::console::Console;
use crate::dax::DaxWindow;
use crate::exit::ExitReason;
use crate::layout::{QUEUE_PAIR_STRIDE, REBOOT_FLAG, VIRTIO, VIRTIO_STRIDE};
use crate::memory::{self, Memory, PAGE};
use crate::queue_pairs::QueuePair;
use crate::sync::lock;
use crate::virtio::{LockPort, RequestPort, Transport};

const SERIAL: Range<u16> = 0x3f8..0x400;
const KEYBOARD_CONTROLLER: u16 = 0x64;
const PULSE_RESET: u8 = 0xfe;
/// Takes the address of a page, with a count of pages in its low bits.
const DISCARD: u16 = 0x5e4;
const FILE_LOCK: u16 = 0x5e8;
const FILE_REQUEST: u16 = 0x5ec;
/// The vCPU itself answers a read.
pub const DAX_STALL: u16 = 0x5f0;
const WARM_REBOOT: u16 = 0x1234;

pub struct Bus {
    pub memory: Memory,
    pub dax: Option<Arc<DaxWindow>>,
    pub console: Mutex<Console>,
    pub locks: Option<LockPort>,
    pub file_requests: Option<RequestPort>,
    pub virtio: Vec<Arc<Transport>>,
    pub queue_pairs: Vec<QueuePair>,
}

impl Bus {
    pub fn transports(&self) -> impl Iterator<Item = &Arc<Transport>> {
        let pairs = self.queue_pairs.iter().map(|pair| &pair.transport);
        self.virtio.iter().chain(pairs)
    }

    pub fn port_in(&self, port: u16, data: &mut [u8]) -> Result<(), ExitReason> {
        data.fill(match port {
            _ if SERIAL.contains(&port) => lock(&self.console).read((port - SERIAL.start) as u8),
            // Ready for the reset command.
            KEYBOARD_CONTROLLER => 0,
            _ => 0xff,
        });
        let answer = match (port, data.len(), &self.locks, &self.file_requests) {
            (FILE_LOCK, 4, Some(locks), _) => locks.read(),
            (FILE_REQUEST, 4, _, Some(requests)) => requests.read()?,
            _ => None,
        };
        if let Some(answer) = answer {
            data.copy_from_slice(&answer.to_le_bytes());
        }
        Ok(())
    }

    pub fn port_out(&self, port: u16, data: &[u8]) -> Result<(), ExitReason> {
        if SERIAL.contains(&port) {
            let mut console = lock(&self.console);
            for &byte in data {
                console.write((port - SERIAL.start) as u8, byte);
            }
            if console.saw_final_panic() {
                return Err(ExitReason::Panic);
            }
        } else if port == KEYBOARD_CONTROLLER && data == [PULSE_RESET] {
            return Err(match self.memory.read_obj(GuestAddress(REBOOT_FLAG)) {
                Ok(WARM_REBOOT) => ExitReason::Panic,
                _ => ExitReason::Reset,
            });
        } else if let (DISCARD, Ok(bytes)) = (port, data.try_into()) {
            let value = u64::from(u32::from_le_bytes(bytes));
            let (address, len) = (value / PAGE * PAGE, value % PAGE * PAGE);
            memory::slice(&self.memory, address, len as usize).inspect(memory::punch_hole);
        } else if let (DAX_STALL, Some(window)) = (port, &self.dax) {
            window.revoke_all();
        }
        Ok(())
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.device_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) -> Result<(), ExitReason> {
        match self.device_at(address) {
            Some((device, offset)) => device.write(offset, data),
            None => Ok(()),
        }
    }

    fn device_at(&self, address: u64) -> Option<(&Transport, u64)> {
        let within = address % QUEUE_PAIR_STRIDE;
        let mut pairs = self.queue_pairs.iter();
        if let Some(pair) = pairs.find(|pair| pair.address() == address - within) {
            return Some((&pair.transport, within));
        }
        let offset = address.checked_sub(VIRTIO)?;
        let device = self.virtio.get((offset / VIRTIO_STRIDE) as usize)?;
        Some((device, offset % VIRTIO_STRIDE))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Seek, Write};

    use runxc_fuzz as fuzz;

    use super::*;
    use crate::sync::event;

    fn bus(copy: Option<std::fs::File>) -> Bus {
        Bus {
            memory: memory::allocate(memory::PAGE).unwrap(),
            dax: None,
            console: Mutex::new(Console::new(event().unwrap(), copy)),
            locks: None,
            file_requests: None,
            virtio: Vec::new(),
            queue_pairs: Vec::new(),
        }
    }

    fn log(bus: &Bus) -> String {
        lock(&bus.console).log()
    }

    #[test]
    fn only_a_vm_that_boots_in_an_image_can_discard_its_pages() {
        use rustix::mm::MapFlags;

        for (sharing, left) in [(MapFlags::SHARED, 0), (MapFlags::PRIVATE, 7)] {
            let mut file = tempfile::tempfile_in("/dev/shm").unwrap();
            file.write_all(&[7; 3 * PAGE as usize]).unwrap();
            let memory = memory::allocate(3 * PAGE).unwrap();
            memory::map_file(&memory, 0..3, (&file, 0), sharing).unwrap();
            let bus = Bus {
                memory,
                ..bus(None)
            };
            // The first reaches beyond the memory.
            for value in [0x0004u32, 0x1001] {
                bus.port_out(DISCARD, &value.to_le_bytes()).unwrap();
            }
            let first_of = |page| {
                bus.memory
                    .read_obj::<u8>(GuestAddress(page * PAGE))
                    .unwrap()
            };
            assert_eq!([0, 1, 2].map(first_of), [7, left, 7]);
        }
    }

    #[test]
    fn a_warm_reboot_is_a_panic() {
        let bus = bus(None);
        assert_eq!(bus.port_out(0x64, &[0xfe]), Err(ExitReason::Reset));
        bus.memory
            .write_obj(WARM_REBOOT, GuestAddress(REBOOT_FLAG))
            .unwrap();
        assert_eq!(bus.port_out(0x64, &[0xfe]), Err(ExitReason::Panic));
    }

    #[test]
    fn a_panic_too_early_to_reboot_is_seen_but_a_quoted_one_is_not() {
        let (bus, line) = (
            bus(None),
            "[    0.1] ---[ end Kernel panic - not syncing: x ]---\r\n",
        );
        assert_eq!(
            bus.port_out(0x3f8, format!("[    0.1] init: {line}").as_bytes()),
            Ok(())
        );
        assert_eq!(bus.port_out(0x3f8, line.as_bytes()), Err(ExitReason::Panic));
    }

    #[test]
    fn a_flood_leaves_a_bounded_log_of_plain_text() {
        let mut copy = tempfile::tempfile().unwrap();
        let bus = bus(Some(copy.try_clone().unwrap()));
        bus.port_out(0x3f8, &vec![b'x'; 5 << 20]).unwrap();
        bus.port_out(0x3f8, b"\x1b[2J\xff\0end\r\n").unwrap();
        assert!(log(&bus).ends_with("x\n\\x1b[2J\\xff\\x00end\n"));
        assert_eq!(log(&bus).len(), 64 << 10);
        let mut copied = String::new();
        copy.rewind()
            .and_then(|()| copy.read_to_string(&mut copied))
            .unwrap();
        assert!(copied.len() < (4 << 20) + 64 && copied.ends_with("is left out)\n"));
    }

    #[test]
    fn fuzz_ports_and_console() {
        fuzz::run(20, |rng| {
            let bus = bus(None);
            for _ in 0..2000 {
                let port = if rng.bool() {
                    rng.u16(SERIAL)
                } else {
                    fuzz::pick(rng, &[0x3f8, 0x64, 0, 0xffff])
                };
                let mut data = fuzz::bytes(rng, 300);
                match rng.u8(..4) {
                    0 => bus.port_in(port, &mut data).unwrap(),
                    1 => bus.read(fuzz::number(rng), &mut data),
                    _ => match bus.port_out(port, &data) {
                        Ok(()) => {}
                        Err(ExitReason::Reset) => assert_eq!((port, data), (0x64, vec![0xfe])),
                        Err(reason) => {
                            assert_eq!(reason, ExitReason::Panic);
                            assert!(log(&bus).contains("end Kernel panic"));
                            break;
                        }
                    },
                }
            }
            assert!(log(&bus).len() <= 68 << 10);
            assert!(
                log(&bus)
                    .bytes()
                    .all(|byte| matches!(byte, b'\t' | b'\n' | b' '..=b'~'))
            );
        });
    }
}
