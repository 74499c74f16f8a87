//! Routes the guest's port and memory accesses to devices. Where there is none,
//! reads give all ones and writes do nothing, as on a PC.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use vm_memory::{Bytes, GuestAddress};

use crate::console::Console;
use crate::exit::ExitReason;
use crate::layout::{REBOOT_FLAG, VIRTIO, VIRTIO_STRIDE};
use crate::memory::Memory;
use crate::thread::lock;
use crate::virtio::Transport;

const SERIAL: Range<u16> = 0x3f8..0x400;
const KEYBOARD_CONTROLLER: u16 = 0x64;
const PULSE_RESET: u8 = 0xfe;
const WARM_REBOOT: u16 = 0x1234;

pub struct Bus {
    pub memory: Memory,
    pub console: Mutex<Console>,
    pub virtio: Vec<Arc<Transport>>,
}

impl Bus {
    pub fn port_in(&self, port: u16, data: &mut [u8]) {
        data.fill(match port {
            _ if SERIAL.contains(&port) => lock(&self.console).read((port - SERIAL.start) as u8),
            // Ready for the reset command.
            KEYBOARD_CONTROLLER => 0,
            _ => 0xff,
        });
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
        let offset = address.checked_sub(VIRTIO)?;
        let device = self.virtio.get((offset / VIRTIO_STRIDE) as usize)?;
        Some((device, offset % VIRTIO_STRIDE))
    }
}
