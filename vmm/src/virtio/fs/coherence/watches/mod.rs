//! Hears of the changes that others make to the files which the guest knows, and counts each in the
//! guest's memory.
//!
//! Each file has an inotify watch of its own, since a change through another hard link or mount is
//! not reported to its directory. inotify does not say who made a change. So the server announces
//! its own in a [`Window`], and the events that match are dropped.

mod opens;
mod suspects;
mod window;

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ffi::CStr;
use std::hash::BuildHasher;
use std::mem::{self, MaybeUninit};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};
use rustix::fs::inotify::{self, ReadFlags as Kind, WatchFlags};
use rustix::io::Errno;
use smallvec::SmallVec;
use vmm_sys_util::eventfd::EventFd;

use self::opens::Opens;
pub use self::window::Window;
use super::page::{self, CLOCK, GLANCE, Page, SLOTS};
use super::subscriptions::Subscriptions;
use crate::dax::DaxWindow;
use crate::sync::{lock, ring};

/// Another writer's event can merge with one of ours. So for this long after one, ours count too.
const CONTENTION: Duration = Duration::from_secs(1);
/// More in a row count as an overflow, so that a flood cannot hold a thread.
const MAX_EVENTS: usize = 1 << 15;
/// A watch that ends has the guest ask again about all files of its slot, also those that it has
/// just heard of. So at the limit many end at once.
const MAX_DROPPED: usize = 1024;
const BUFFER_LEN: usize = 8192;
/// With the longest name.
const MAX_EVENT_LEN: usize = 272;
/// A read that gave no more events than this had room for another, and so has left none.
const SURE_EVENTS: usize = BUFFER_LEN / MAX_EVENT_LEN - 2;

const NAMES: Kind = (Kind::CREATE.union(Kind::DELETE))
    .union(Kind::MOVED_FROM)
    .union(Kind::MOVED_TO);
/// A close is all that tells of stores through a mapping.
const CONTENTS: Kind = Kind::MODIFY.union(Kind::CLOSE_WRITE);
const ITSELF: Kind = (Kind::ATTRIB.union(Kind::MOVE_SELF)).union(Kind::DELETE_SELF);

pub struct Watches {
    page: Arc<Page>,
    pub inotify: Option<OwnedFd>,
    table: Mutex<Table>,
    windows: AtomicU64,
    /// Rung when events wait for the guest, a shared file may have shrunk, or a sweep is needed.
    bell: Arc<EventFd>,
    /// A file can be read there only while it is known to be unchanged.
    pub dax: Option<Arc<DaxWindow>>,
}

#[derive(Default)]
struct Table {
    clock: u64,
    max_watches: usize,
    /// One inode is several nodes if it is in several mounts.
    nodes: HashMap<i32, SmallVec<[u64; 1]>>,
    watches: HashMap<u64, Watch>,
    /// How many of those are of directories.
    directories: usize,
    /// The descriptors, with the next to make way first. Some have ended already.
    by_age: VecDeque<i32>,
    /// The hash of each change of a name that is expected, and its window.
    own_names: VecDeque<(u64, u64)>,
    subscriptions: Subscriptions,
    glances: u64,
    /// The guest may still be relying on the last.
    has_glance: bool,
    /// The descriptors that tell of many opens, which are of no more interest.
    noisy: Vec<i32>,
    suspects: HashSet<u64>,
}

struct Watch {
    descriptor: i32,
    is_directory: bool,
    own_changes: Kind,
    status: Status,
    contended_at: Option<Instant>,
    is_untouched: bool,
    opens: Opens,
}

#[derive(Clone, Copy)]
pub struct Status {
    /// Nobody else has written to it since the clock had this value.
    pub quiet_since: u64,
    /// The last to write to it was the guest.
    pub is_the_guests: bool,
    /// Another has just changed it, or the guest has it in two places.
    pub is_contended: bool,
}

impl Table {
    fn dropped_at_once(&self) -> usize {
        MAX_DROPPED.min(self.max_watches / 8)
    }

    fn remove(&mut self, node: u64) -> Option<Watch> {
        let watch = self.watches.remove(&node)?;
        self.directories -= usize::from(watch.is_directory);
        Some(watch)
    }
}

impl Watch {
    fn note_another(&mut self) {
        (self.contended_at, self.is_untouched) = (Some(Instant::now()), false);
        self.opens.end_alone();
    }

    fn is_contended(&mut self) -> bool {
        self.contended_at.take_if(|at| at.elapsed() > CONTENTION);
        self.contended_at.is_some()
    }
}

fn name_change(directory: u64, kind: Kind, name: &CStr) -> u64 {
    FixedState::default().hash_one((directory, kind.bits(), name))
}

impl Watches {
    pub fn new(
        page: Arc<Page>,
        inotify: Option<OwnedFd>,
        max_watches: usize,
        bell: Arc<EventFd>,
        dax: Option<Arc<DaxWindow>>,
    ) -> Self {
        let table = Table {
            max_watches,
            ..Table::default()
        };
        Self {
            page,
            inotify,
            table: table.into(),
            windows: AtomicU64::new(0),
            bell,
            dax,
        }
    }

    pub fn clock(&self) -> u64 {
        lock(&self.table).clock
    }

    /// Ends every watch, and goes on from `clock`.
    pub fn restart(&self, clock: u64) {
        let mut table = lock(&self.table);
        let descriptors = mem::take(&mut table.nodes).into_keys();
        descriptors.for_each(|descriptor| self.unwatch(descriptor));
        *table = Table {
            clock,
            max_watches: table.max_watches,
            ..Table::default()
        };
        self.count(&mut table.clock, 0..SLOTS);
    }

    /// Has the guest ask about everything again.
    pub fn count_all(&self) {
        self.count(&mut lock(&self.table).clock, 0..SLOTS);
    }

    fn count(&self, clock: &mut u64, nodes: impl IntoIterator<Item = u64>) {
        *clock += 1;
        for node in nodes {
            self.page.set(page::slot(node), *clock);
        }
        self.page.set(CLOCK, *clock);
    }

    /// The node is not as the guest believes.
    pub fn spoil(&self, node: u64) {
        let table = &mut *lock(&self.table);
        self.count(&mut table.clock, [node]);
        if let Some(watch) = table.watches.get_mut(&node) {
            watch.status.quiet_since = table.clock;
            watch.note_another();
        }
    }

    pub fn status(&self, node: u64) -> Option<Status> {
        let table = &mut *lock(&self.table);
        let watch = table.watches.get_mut(&node)?;
        let is_contended = watch.is_contended() || table.nodes[&watch.descriptor].len() > 1;
        Some(Status {
            is_contended,
            ..watch.status
        })
    }

    /// Whether the guest has made it, and nobody else has changed it or its names.
    pub fn is_untouched(&self, node: u64) -> bool {
        (lock(&self.table).watches.get(&node)).is_some_and(|watch| watch.is_untouched)
    }

    pub fn touch(&self, node: u64) {
        if let Some(watch) = lock(&self.table).watches.get_mut(&node) {
            watch.is_untouched = false;
        }
    }

    fn watch(&self, path: &CStr, kinds: Kind) -> Result<i32, Errno> {
        let flags = WatchFlags::from_bits_retain(kinds.bits()) | WatchFlags::MASK_ADD;
        let inotify = self.inotify.as_ref().ok_or(Errno::NOSYS)?;
        inotify::add_watch(inotify, path, flags)
    }

    fn unwatch(&self, descriptor: i32) {
        if let Some(inotify) = &self.inotify {
            // It fails if the file has gone, and the watch with it.
            let _ = inotify::remove_watch(inotify, descriptor);
        }
    }

    /// A change before this may have been missed, unless the guest has just made the file.
    pub fn add(&self, node: u64, path: &CStr, is_directory: bool, is_new: bool) -> Option<()> {
        let mut kinds = ITSELF | if is_directory { NAMES } else { CONTENTS };
        kinds.set(Kind::OPEN, is_new && !is_directory);
        let added = self.watch(path, kinds);
        let table = &mut *lock(&self.table);
        if added == Err(Errno::NOSPC) {
            // The user's limit. Making room lets the next one in.
            self.drop_oldest(table, None);
        }
        let descriptor = added.ok()?;
        if table.watches.contains_key(&node) {
            return Some(());
        }
        let nodes = table.nodes.entry(descriptor).or_default();
        if nodes.is_empty() {
            table.by_age.push_back(descriptor);
        } else {
            self.count(&mut table.clock, nodes.iter().copied());
        }
        nodes.push(node);
        if table.by_age.len() > 2 * table.nodes.len() {
            table.by_age.retain(|old| table.nodes.contains_key(old));
        }
        let status = Status {
            quiet_since: if is_new { 0 } else { table.clock },
            is_the_guests: is_new,
            is_contended: false,
        };
        let watch = Watch {
            descriptor,
            is_directory,
            own_changes: Kind::empty(),
            status,
            contended_at: None,
            is_untouched: is_new,
            opens: Opens::new(kinds.contains(Kind::OPEN)),
        };
        table.watches.insert(node, watch);
        table.directories += usize::from(is_directory);
        if table.watches.len() > table.max_watches {
            self.drop_oldest(table, Some(descriptor));
            for _ in 1..table.dropped_at_once() {
                self.drop_oldest(table, None);
            }
        }
        Some(())
    }

    fn drop_oldest(&self, table: &mut Table, newest: Option<i32>) {
        // One directory's watch keeps all of its names.
        let keeps_directories = table.directories <= table.watches.len() / 2;
        let is_needed = |table: &Table, node: u64| {
            (keeps_directories && table.watches[&node].is_directory)
                || self.is_relied_on(table, node)
        };
        let found = (0..table.by_age.len()).find_map(|_| {
            let descriptor = table.by_age.pop_front()?;
            let nodes = table.nodes.get(&descriptor)?;
            if nodes.iter().any(|&node| is_needed(table, node)) {
                table.by_age.push_back(descriptor);
                return None;
            }
            Some(descriptor)
        });
        if let Some(descriptor) = found.or(newest) {
            self.unwatch(descriptor);
            self.lose(table, descriptor);
        }
    }

    /// By more than the guest's cache.
    fn is_relied_on(&self, table: &Table, node: u64) -> bool {
        table.subscriptions.nodes.contains(&node)
            || self.dax.as_ref().is_some_and(|dax| dax.has(node))
    }

    fn lose(&self, table: &mut Table, descriptor: i32) {
        for node in table.nodes.remove(&descriptor).unwrap_or_default() {
            let watch = table.remove(node);
            self.revoke(node);
            if !watch.is_some_and(|watch| watch.own_changes.contains(Kind::DELETE_SELF)) {
                self.count(&mut table.clock, [node]);
                self.add_suspect(&mut table.suspects, node);
            }
        }
    }

    fn revoke(&self, node: u64) {
        if let Some(dax) = &self.dax {
            dax.revoke(node);
        }
    }

    /// The guest has forgotten the node.
    pub fn remove(&self, node: u64) {
        let table = &mut *lock(&self.table);
        if !table.subscriptions.nodes.is_empty() {
            table.subscriptions.remove(node);
        }
        table.suspects.remove(&node);
        self.end_quietly(table, node);
    }

    /// The guest no longer trusts what it knows of the node.
    pub fn forgo(&self, node: u64) {
        let table = &mut *lock(&self.table);
        if !self.is_relied_on(table, node) {
            self.end_quietly(table, node);
        }
    }

    fn end_quietly(&self, table: &mut Table, node: u64) {
        // Only the file's own events tell that those of its directory were the guest's doing.
        if !table.subscriptions.nodes.is_empty() {
            self.read_events(table);
        }
        if let Some(Watch { descriptor, .. }) = table.remove(node)
            && let Entry::Occupied(mut nodes) = table.nodes.entry(descriptor)
        {
            if nodes.get().len() > 1 {
                nodes.get_mut().retain(|other| *other != node);
            } else {
                nodes.remove();
                self.unwatch(descriptor);
            }
        }
    }

    /// Whether a few more watches would end older ones.
    pub fn is_crowded(&self) -> bool {
        let table = lock(&self.table);
        table.watches.len() + table.dropped_at_once() >= table.max_watches
    }

    /// What is read from now on of a file without a watch holds while the page has the number that
    /// this returns.
    pub fn begin_glance(&self) -> u64 {
        let table = &mut *lock(&self.table);
        (table.glances, table.has_glance) = (table.glances + 1, true);
        self.page.set(GLANCE, table.glances);
        table.glances
    }

    pub fn end_glance(&self) {
        self.void_glance(&mut lock(&self.table));
    }

    fn void_glance(&self, table: &mut Table) {
        if mem::take(&mut table.has_glance) {
            self.page.set(GLANCE, 0);
        }
    }

    /// Passes the events of a watched node on to the guest. Half of the watches may be so.
    pub fn subscribe(&self, node: u64, path: &CStr) -> Result<(), Errno> {
        self.watch(path, CONTENTS)?;
        let table = &mut *lock(&self.table);
        let nodes = &mut table.subscriptions.nodes;
        if !nodes.contains(&node) && nodes.len() >= table.max_watches / 2 {
            return Err(Errno::NOSPC);
        }
        nodes.insert(node);
        Ok(())
    }

    pub fn has_subscribers(&self) -> bool {
        !lock(&self.table).subscriptions.nodes.is_empty()
    }

    pub fn subscribed(&self) -> Vec<u64> {
        Vec::from_iter(lock(&self.table).subscriptions.nodes.iter().copied())
    }

    pub fn has_events(&self) -> bool {
        lock(&self.table).subscriptions.has_events()
    }

    pub fn take_events(&self, room: usize) -> Vec<u8> {
        lock(&self.table).subscriptions.take(room)
    }

    /// Counts every change that the host has finished, and ends a glance. Any thread may call this:
    /// it never waits for a file system.
    pub fn catch_up(&self) {
        let table = &mut *lock(&self.table);
        self.void_glance(table);
        self.read_events(table);
    }

    fn read_events(&self, table: &mut Table) {
        let Some(inotify) = self.inotify.as_ref().filter(|_| !table.nodes.is_empty()) else {
            return;
        };
        let had_events = table.subscriptions.has_events();
        let mut buffer = [MaybeUninit::uninit(); BUFFER_LEN];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let (mut count, mut offered) = (0, Kind::empty());
        while !(reader.is_buffer_empty() && (1..=SURE_EVENTS).contains(&count))
            && let Ok(event) = reader.next()
        {
            count += 1;
            if event.events().contains(Kind::QUEUE_OVERFLOW) || count > MAX_EVENTS {
                self.count(&mut table.clock, 0..SLOTS);
                for (&node, watch) in &mut table.watches {
                    self.revoke(node);
                    self.add_suspect(&mut table.suspects, node);
                    (watch.status.quiet_since, watch.is_untouched) = (table.clock, false);
                    watch.opens.end_alone();
                }
                table.subscriptions.overflow();
                if count > MAX_EVENTS {
                    break;
                }
            } else if event.events().contains(Kind::IGNORED) {
                self.lose(table, event.wd());
            } else if event.events().contains(Kind::OPEN) {
                self.hear_open(table, event.wd());
            } else if is_of_interest(table, &event) {
                let nodes = table.nodes.get(&event.wd()).map_or(&[][..], |nodes| nodes);
                for &node in &SmallVec::<[u64; 1]>::from_slice(nodes) {
                    offered = self.hear(table, node, &event, offered);
                }
            }
        }
        if !had_events && table.subscriptions.has_events() {
            ring(&self.bell);
        }
    }

    /// A file's event comes right after its directory's for the same change. `offered` is the kind
    /// of such a directory's event, if the last was one and went to the guest. Returns the next.
    fn hear(&self, table: &mut Table, node: u64, event: &inotify::Event, offered: Kind) -> Kind {
        let (kind, name) = (event.events() - Kind::ISDIR, event.file_name());
        let offer = |to: &mut Subscriptions| to.offer(node, event.events(), event.cookie(), name);
        let Some(watch) = table.watches.get_mut(&node) else {
            return Kind::empty();
        };
        let is_own = match name {
            Some(_) if !NAMES.contains(kind) => {
                let is_offered = offer(&mut table.subscriptions);
                return if is_offered { kind } else { Kind::empty() };
            }
            Some(name) => take_expected(&mut table.own_names, name_change(node, kind, name)),
            None => watch.own_changes.contains(kind),
        };
        if is_own && kind == offered {
            table.subscriptions.withdraw_last();
        }
        if !is_own {
            watch.note_another();
            offer(&mut table.subscriptions);
        }
        // A lost link raises this.
        if !is_own && kind == Kind::ATTRIB && !watch.is_directory {
            self.add_suspect(&mut table.suspects, node);
        }
        if !is_own || (kind == Kind::MODIFY && watch.is_contended()) {
            self.count(&mut table.clock, [node]);
            if CONTENTS.contains(kind) {
                watch.status.quiet_since = table.clock;
            }
        }
        let has_chore = |dax: &Arc<DaxWindow>| dax.note_change(node);
        // A file thread has a pass after the guest's own changes anyway.
        if kind == Kind::MODIFY && self.dax.as_ref().is_some_and(has_chore) && !is_own {
            ring(&self.bell);
        }
        if CONTENTS.contains(kind) {
            watch.status.is_the_guests = is_own;
        }
        Kind::empty()
    }
}

/// A directory also hears of changes to its files, which only a subscriber wants.
fn is_of_interest(table: &Table, event: &inotify::Event) -> bool {
    event.file_name().is_none()
        || NAMES.intersects(event.events())
        || !table.subscriptions.nodes.is_empty()
}

fn take_expected(own_names: &mut VecDeque<(u64, u64)>, change: u64) -> bool {
    let place = own_names.iter().position(|&(own, _)| own == change);
    place.and_then(|place| own_names.remove(place)).is_some()
}
