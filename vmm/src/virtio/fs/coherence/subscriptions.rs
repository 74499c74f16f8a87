//! The inotify events that wait for the guest.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::CStr;

use rustix::fs::inotify::ReadFlags;

/// Linux's default for one inotify instance.
const MAX_EVENTS: usize = 16384;

#[derive(Default)]
pub struct Subscriptions {
    pub nodes: BTreeSet<u64>,
    /// Each is a `struct sharefs_event`.
    events: VecDeque<Vec<u8>>,
    /// The subscribers that have yet to hear that events were lost.
    overflowed: BTreeSet<u64>,
}

fn encode(node: u64, kind: ReadFlags, cookie: u32, name: Option<&CStr>) -> Vec<u8> {
    let name = name.map_or(&[][..], CStr::to_bytes_with_nul);
    let room = name.len().next_multiple_of(8);
    let kind_and_cookie = u64::from(cookie) << 32 | u64::from(kind.bits());
    let header = [node, kind_and_cookie, room as u64].map(u64::to_le_bytes);
    [header.as_flattened(), name, &[0; 8][..room - name.len()]].concat()
}

impl Subscriptions {
    /// Says whether the event now waits.
    pub fn offer(&mut self, node: u64, kind: ReadFlags, cookie: u32, name: Option<&CStr>) -> bool {
        if !self.nodes.contains(&node) {
            return false;
        }
        if self.events.len() >= MAX_EVENTS {
            self.overflowed.insert(node);
            return false;
        }
        self.events.push_back(encode(node, kind, cookie, name));
        true
    }

    pub fn withdraw_last(&mut self) {
        self.events.pop_back();
    }

    pub fn overflow(&mut self) {
        self.overflowed.clone_from(&self.nodes);
    }

    pub fn remove(&mut self, node: u64) {
        self.nodes.remove(&node);
        self.overflowed.remove(&node);
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty() || !self.overflowed.is_empty()
    }

    /// As many whole events as fit.
    pub fn take(&mut self, room: usize) -> Vec<u8> {
        if self.events.is_empty() {
            let notices = std::mem::take(&mut self.overflowed).into_iter();
            let notice = |node| encode(node, ReadFlags::QUEUE_OVERFLOW, 0, None);
            self.events.extend(notices.map(notice));
        }
        let mut bytes = Vec::new();
        while let Some(event) = self
            .events
            .front()
            .filter(|e| bytes.len() + e.len() <= room)
        {
            bytes.extend(event);
            self.events.pop_front();
        }
        bytes
    }
}
