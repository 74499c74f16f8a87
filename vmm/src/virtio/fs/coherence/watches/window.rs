//! Announces the server's own changes, so that their events are not counted.

use std::ffi::CStr;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::inotify::ReadFlags as Kind;
use smallvec::SmallVec;

use super::{Watches, name_change, take_expected};
use crate::sync::lock;

/// The time in which the server makes some changes for the guest.
pub struct Window<'a> {
    watches: &'a Watches,
    /// Once it has opened.
    number: Option<u64>,
    has_caught_up: bool,
    nodes: SmallVec<[u64; 4]>,
}

impl Watches {
    pub fn window(&self) -> Window<'_> {
        Window {
            watches: self,
            number: None,
            has_caught_up: false,
            nodes: SmallVec::new(),
        }
    }
}

impl Window<'_> {
    /// One that has opened reads the events as it closes.
    pub fn open(&mut self) -> u64 {
        let next = || self.watches.windows.fetch_add(1, Relaxed);
        *self.number.get_or_insert_with(next)
    }

    pub fn expect(&mut self, node: u64, kinds: Kind) {
        let table = &mut *lock(&self.watches.table);
        if !self.has_caught_up {
            if !table.watches.contains_key(&node) {
                return;
            }
            // The events so far are those of others.
            self.watches.read_events(table);
            self.has_caught_up = true;
            self.open();
        }
        if let Some(watch) = table.watches.get_mut(&node) {
            if watch.own_changes.is_empty() {
                self.nodes.push(node);
            }
            watch.own_changes |= kinds;
        }
    }

    /// Makes a change that raises one event for each of `changes`: a directory, a kind and a name.
    /// If another's like event is taken for it, then its own is counted instead.
    pub fn change_names<T, E>(
        &mut self,
        changes: &[(u64, Kind, &CStr)],
        change: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let mut table = lock(&self.watches.table);
        let number = self.open();
        let mut expected = SmallVec::<[_; 4]>::new();
        for &(dir, kind, name) in changes {
            if table.watches.contains_key(&dir) {
                let hash = name_change(dir, kind, name);
                table.own_names.push_back((hash, number));
                expected.push((dir, hash));
            }
        }
        drop(table);
        change().inspect_err(|_| {
            for (dir, hash) in expected {
                // If it has come all the same, it was somebody else's.
                if !take_expected(&mut lock(&self.watches.table).own_names, hash) {
                    self.watches.spoil(dir);
                }
            }
        })
    }
}

impl Drop for Window<'_> {
    fn drop(&mut self) {
        let Some(number) = self.number else {
            return;
        };
        let table = &mut *lock(&self.watches.table);
        self.watches.read_events(table);
        table.own_names.retain(|&(_, window)| window != number);
        for node in &self.nodes {
            if let Some(watch) = table.watches.get_mut(node) {
                watch.own_changes = Kind::empty();
            }
        }
    }
}
