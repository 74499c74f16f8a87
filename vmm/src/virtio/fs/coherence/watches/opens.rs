//! Knows which of the files that the guest has made nobody else has opened. Nobody can be waiting for
//! a lock on those, so the guest may queue its unlocks.

use std::mem;

use super::{Table, Watches};
use crate::sync::lock;

/// Each wakes a file thread. After so many the watch makes way for one that does not hear them.
const MAX_HEARD: u8 = 8;

pub struct Opens {
    is_alone: bool,
    /// The guest has been told so.
    is_promised: bool,
    /// How many of the server's own are under way.
    own: u8,
    heard: u8,
}

impl Opens {
    pub fn new(is_alone: bool) -> Self {
        Self {
            is_alone,
            is_promised: false,
            own: 0,
            heard: 0,
        }
    }

    /// The caller counts a change.
    pub fn end_alone(&mut self) {
        (self.is_alone, self.is_promised) = (false, false);
    }
}

impl Watches {
    /// If it says yes, another's first open counts as a change.
    pub fn promise_alone(&self, node: u64) -> bool {
        (lock(&self.table).watches.get_mut(&node)).is_some_and(|watch| {
            watch.opens.is_promised = watch.opens.is_alone;
            watch.opens.is_alone
        })
    }

    /// Runs `open`, and takes the node's opens meanwhile for its own. One that bypasses this
    /// only makes the guest's locks slower.
    pub fn open_own<T>(&self, node: u64, open: impl FnOnce() -> T) -> T {
        let count = |change: i8| {
            let table = &mut *lock(&self.table);
            table.watches.get(&node).filter(|it| it.opens.is_alone)?;
            self.read_events(table);
            let own = &mut table.watches.get_mut(&node)?.opens.own;
            *own = own.saturating_add_signed(change);
            Some(())
        };
        let is_counted = count(1).is_some();
        let opened = open();
        if is_counted {
            count(-1);
        }
        opened
    }

    pub(super) fn hear_open(&self, table: &mut Table, descriptor: i32) {
        for node in table.nodes.get(&descriptor).into_iter().flatten() {
            let Some(opens) = table.watches.get_mut(node).map(|watch| &mut watch.opens) else {
                continue;
            };
            if opens.is_alone && opens.own > 0 {
                continue;
            }
            if opens.is_promised {
                self.count(&mut table.clock, [*node]);
            }
            opens.end_alone();
            opens.heard = opens.heard.saturating_add(1);
            if opens.heard == MAX_HEARD {
                table.noisy.push(descriptor);
            }
        }
    }

    /// Not every thread that reads events may end a watch. A new mask could lose an event.
    pub fn drop_noisy(&self) {
        let table = &mut *lock(&self.table);
        for descriptor in mem::take(&mut table.noisy) {
            let is_needed = |&node: &u64| self.is_relied_on(table, node);
            if (table.nodes.get(&descriptor)).is_some_and(|nodes| !nodes.iter().any(is_needed)) {
                self.unwatch(descriptor);
                self.lose(table, descriptor);
            }
        }
    }
}
