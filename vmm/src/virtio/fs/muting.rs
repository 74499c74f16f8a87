//! Keeps the file thread asleep while a vCPU makes changes, whose inotify events would wake it.
//!
//! The vCPU reads the events after each request, and the next tick of the pacing timer ends this.

use std::sync::{Arc, Mutex};

use vmm_sys_util::epoll::EventSet;

use super::FILES_CHANGED;
use super::coherence::Coherence;
use crate::sync::{lock, ring};
use crate::virtio::Watcher;

pub struct Muting {
    watcher: Watcher,
    coherence: Arc<Coherence>,
    is_muted: Mutex<bool>,
}

impl Muting {
    pub fn new(watcher: Watcher, coherence: Arc<Coherence>) -> Arc<Self> {
        Arc::new(Self {
            watcher,
            coherence,
            is_muted: Mutex::new(false),
        })
    }

    pub fn is_muted(&self) -> bool {
        *lock(&self.is_muted)
    }

    pub fn mute(&self) {
        let mut is_muted = lock(&self.is_muted);
        if let (false, Some(inotify)) = (*is_muted, &self.coherence.watches.inotify) {
            *is_muted = self.watcher.unwatch(inotify).is_ok();
            drop(is_muted);
            // The file thread sets the timer.
            ring(&self.coherence.queue.bell);
        }
    }

    /// If the host lacks the memory, the next tick tries again.
    pub fn end(&self) {
        let mut is_muted = lock(&self.is_muted);
        if let (true, Some(inotify)) = (*is_muted, &self.coherence.watches.inotify) {
            *is_muted = (self.watcher.watch(inotify, FILES_CHANGED, EventSet::IN)).is_err();
        }
    }
}
