//! The 8250 serial port, and the bounded kernel log behind it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};
use vm_superio::serial::NoEvents;
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::EventFd;

use crate::state::{Saved, State, StateError};

const KEPT: usize = 64 << 10;
const COPIED: usize = 4 << 20;
const SHOW_DIVISOR: u8 = 0x80;
const MAX_LINE: usize = 4096;
/// What Linux prints before it spins for ever, if it panics too early to reboot.
const PANIC_WITHOUT_REBOOT: &[u8] = b"] ---[ end Kernel panic - not syncing";

pub struct Console(Serial<Interrupt, NoEvents, Log>);

/// The log stays behind.
#[derive(Serialize, Deserialize)]
struct ConsoleState {
    /// Each register and the value to write to it, in order.
    writes: [(u8, u8); 7],
}

impl State for ConsoleState {
    const KIND: &str = "serial";
    const VERSION: u16 = 1;
}

impl Console {
    pub fn new(interrupt: EventFd, copy: Option<File>) -> Self {
        let log = Log {
            copy,
            ..Log::default()
        };
        Self(Serial::new(Interrupt(interrupt), log))
    }

    pub fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub fn write(&mut self, register: u8, value: u8) {
        // A lost interrupt harms only the guest's logging.
        let _ = self.0.write(register, value);
    }

    pub fn log(&self) -> String {
        let log = self.0.writer();
        log.kept
            .iter()
            .chain(&log.line)
            .map(|&byte| char::from(byte))
            .collect()
    }

    pub fn save(&self) -> Result<Saved, StateError> {
        const LINE_CONTROL: u8 = 3;
        let now = self.0.state();
        let writes = [
            (1, now.interrupt_enable),
            (LINE_CONTROL, SHOW_DIVISOR),
            (0, now.baud_divisor_low),
            (1, now.baud_divisor_high),
            (LINE_CONTROL, now.line_control),
            (4, now.modem_control),
            (7, now.scratch),
        ];
        Saved::of(&ConsoleState { writes })
    }

    pub fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        for (register, value) in saved.open::<ConsoleState>()?.writes {
            self.write(register, value);
        }
        // A driver in mid-write waits for the interrupt that follows a byte. The log drops this one.
        if self.0.state().line_control & SHOW_DIVISOR == 0 {
            self.write(0, b'\r');
        }
        Ok(())
    }

    pub fn saw_final_panic(&self) -> bool {
        self.0.writer().final_panic
    }
}

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

/// Holds only printable ASCII, tabs and newlines.
#[derive(Default)]
struct Log {
    kept: VecDeque<u8>,
    line: Vec<u8>,
    copy: Option<File>,
    copied: usize,
    final_panic: bool,
}

impl Log {
    fn end_line(&mut self) {
        // The kernel's timestamp must come right before it, so that a message
        // which quotes a program cannot end the VM.
        let stamp_end = self.line.iter().position(|&byte| byte == b']').unwrap_or(0);
        self.final_panic |= self.line[stamp_end..].starts_with(PANIC_WITHOUT_REBOOT);

        self.line.push(b'\n');
        if let Some(copy) = &mut self.copy {
            self.copied += self.line.len();
            if self.copied > COPIED {
                let _ = copy.write_all(b"(the rest of the kernel log is left out)\n");
                self.copy = None;
            } else if copy.write_all(&self.line).is_err() {
                self.copy = None;
            }
        }
        self.kept
            .drain(..(self.kept.len() + self.line.len()).saturating_sub(KEPT));
        self.kept.extend(self.line.drain(..));
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            match byte {
                b'\r' | b'\n' => {}
                b'\t' | b' '..=b'~' => self.line.push(byte),
                _ => write!(self.line, "\\x{byte:02x}")?,
            }
            if byte == b'\n' || self.line.len() >= MAX_LINE {
                self.end_line();
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
