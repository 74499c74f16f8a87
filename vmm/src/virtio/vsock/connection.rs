//! One stream between a Unix socket of the host and a port of the guest.

use std::io::{self, ErrorKind, IoSlice, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use vmm_sys_util::epoll::EventSet;

use super::packet::*;
use crate::virtio::buffers::Buffers;

/// The credit that the guest gets, and so the most that we hold for it.
pub const CAPACITY: u32 = 256 << 10;

pub struct Connection {
    stream: UnixStream,
    host_port: u32,
    pub guest_port: u32,
    phase: Phase,

    /// From the guest, and not yet taken by the socket.
    backlog: Vec<u8>,
    forwarded: u32,
    /// What the guest knows of `forwarded`.
    forwarded_told: u32,
    credit_asked: bool,

    readable: bool,
    sent: u32,
    guest_capacity: u32,
    guest_forwarded: u32,

    /// Each side's shutdown flags, and those of ours that the guest has been sent.
    guest_shut: u32,
    host_shut: u32,
    host_shut_told: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    New,
    Requested,
    Open,
    /// Over, once the backlog is written. The guest is owed a reset.
    Closing,
    /// Over, once the backlog is written.
    Closed,
}

impl Connection {
    pub fn new(stream: UnixStream, host_port: u32, guest_port: u32) -> Self {
        Self {
            stream,
            host_port,
            guest_port,
            phase: Phase::New,
            backlog: Vec::new(),
            forwarded: 0,
            forwarded_told: 0,
            credit_asked: false,
            readable: false,
            sent: 0,
            guest_capacity: 0,
            guest_forwarded: 0,
            guest_shut: 0,
            host_shut: 0,
            host_shut_told: 0,
        }
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Closed && self.backlog.is_empty()
    }

    pub fn ready(&mut self, events: EventSet) {
        self.readable |= events.intersects(!EventSet::OUT);
        // A hang-up after our own shutdown may be just the host's half-close,
        // but then this direction is over anyway.
        if events.contains(EventSet::HANG_UP) {
            self.lose_reader();
        }
        self.flush();
    }

    /// Takes a packet from the guest. One that breaks the rules ends the connection.
    pub fn receive(&mut self, header: &Header, payload: &mut Buffers) {
        (self.guest_capacity, self.guest_forwarded) = (header.capacity, header.forwarded);
        let len = header.len as usize;
        let fits = len <= payload.len() && self.backlog.len() + len <= CAPACITY as usize;
        match (self.phase, header.operation) {
            (_, RESET) => self.phase = Phase::Closed,
            (Phase::Closing | Phase::Closed, _) | (Phase::Open, CREDIT_UPDATE) => {}
            (Phase::Requested, RESPONSE) => self.phase = Phase::Open,
            (Phase::Open, DATA) if fits && self.guest_shut & NO_SEND == 0 => {
                self.forward(payload, len)
            }
            (Phase::Open, CREDIT_REQUEST) => self.credit_asked = true,
            (Phase::Open, SHUTDOWN) => {
                self.guest_shut |= header.flags & (NO_RECEIVE | NO_SEND);
                if self.guest_shut == NO_RECEIVE | NO_SEND {
                    self.phase = Phase::Closing;
                } else if self.guest_shut == NO_RECEIVE {
                    let _ = self.stream.shutdown(Shutdown::Read);
                }
                self.flush();
            }
            _ => self.phase = Phase::Closing,
        }
    }

    fn forward(&mut self, payload: &mut Buffers, mut len: usize) {
        if self.backlog.is_empty() {
            let written = self.count_written(payload.write_to(&self.stream, len));
            len -= written;
        }
        if self.host_shut & NO_RECEIVE == 0 {
            let start = self.backlog.len();
            self.backlog.resize(start + len, 0);
            payload.read(&mut self.backlog[start..]);
        }
    }

    fn flush(&mut self) {
        if !self.backlog.is_empty() {
            let outcome = (&self.stream).write_vectored(&[IoSlice::new(&self.backlog)]);
            let written = self.count_written(outcome);
            // A new vector, so that an idle connection holds no memory.
            if written > 0 {
                self.backlog = self.backlog.split_off(written);
            }
        }
        if self.backlog.is_empty()
            && self.guest_shut & NO_SEND != 0
            && self.host_shut & NO_RECEIVE == 0
        {
            self.host_shut |= NO_RECEIVE;
            let _ = self.stream.shutdown(Shutdown::Write);
        }
    }

    fn count_written(&mut self, outcome: io::Result<usize>) -> usize {
        let written = outcome.unwrap_or_else(|error| {
            if error.kind() != ErrorKind::WouldBlock {
                self.lose_reader();
            }
            0
        });
        self.forwarded = self.forwarded.wrapping_add(written as u32);
        written
    }

    fn lose_reader(&mut self) {
        self.host_shut |= NO_RECEIVE;
        self.backlog = Vec::new();
    }

    /// How many bytes the guest has room for.
    fn credit(&self) -> usize {
        let in_flight = self.sent.wrapping_sub(self.guest_forwarded);
        self.guest_capacity.saturating_sub(in_flight) as usize
    }

    fn may_have_data(&self) -> bool {
        let ended = self.host_shut & NO_SEND != 0 || self.guest_shut & NO_RECEIVE != 0;
        self.readable && !ended && self.credit() > 0
    }

    fn owes_credit(&self) -> bool {
        // Linux sends no more than the smaller of the two buffers.
        let window = CAPACITY.min(self.guest_capacity);
        self.credit_asked || self.forwarded.wrapping_sub(self.forwarded_told) > window / 4
    }

    pub fn may_have_packet(&self) -> bool {
        match self.phase {
            Phase::New | Phase::Closing => true,
            Phase::Requested | Phase::Closed => false,
            Phase::Open => {
                self.may_have_data() || self.host_shut != self.host_shut_told || self.owes_credit()
            }
        }
    }

    /// The next packet for the guest, whose data goes into `payload`.
    pub fn next_packet(&mut self, payload: &mut Buffers) -> Option<Header> {
        let mut len = 0;
        let operation = match self.phase {
            Phase::New => {
                self.phase = Phase::Requested;
                REQUEST
            }
            Phase::Closing => {
                self.phase = Phase::Closed;
                RESET
            }
            Phase::Requested | Phase::Closed => return None,
            Phase::Open => {
                len = self.read(payload);
                if len > 0 {
                    DATA
                } else if self.host_shut != self.host_shut_told {
                    self.host_shut_told = self.host_shut;
                    if self.host_shut == NO_RECEIVE | NO_SEND {
                        self.phase = Phase::Closed;
                    }
                    SHUTDOWN
                } else if self.owes_credit() {
                    CREDIT_UPDATE
                } else {
                    return None;
                }
            }
        };
        (self.forwarded_told, self.credit_asked) = (self.forwarded, false);
        Some(Header {
            len: len as u32,
            flags: if operation == SHUTDOWN {
                self.host_shut
            } else {
                0
            },
            capacity: CAPACITY,
            forwarded: self.forwarded,
            ..Header::to_guest(self.host_port, self.guest_port, operation)
        })
    }

    fn read(&mut self, payload: &mut Buffers) -> usize {
        if !self.may_have_data() {
            return 0;
        }
        match payload.read_from(&self.stream, self.credit().min(MAX_PAYLOAD)) {
            Ok(len @ 1..) => {
                self.sent = self.sent.wrapping_add(len as u32);
                return len;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Ok(0) | Err(_) => self.host_shut |= NO_SEND,
        }
        0
    }
}
