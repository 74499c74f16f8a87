//! Lets the guest cache files and queue writes without anybody being able to tell.
//!
//! All that enters or leaves the VM passes a device. Before one gives the guest anything, the
//! changes made on the host so far are counted in its memory. Before one lets anything out, the
//! writes that the guest has queued so far are applied.

pub mod page;
mod subscriptions;
mod watches;
mod write_queue;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use self::page::Page;
pub use self::watches::{Watches, Window};
pub use self::write_queue::{Ring, WriteQueue};
use crate::dax::DaxWindow;
use crate::memory::{self, Memory};

/// A watch keeps an inode in the host's memory, which is up to 2 KiB on an overlay.
const GUEST_BYTES_PER_WATCH: u64 = 64 << 10;

pub struct Coherence {
    pub page: Arc<Page>,
    pub watches: Arc<Watches>,
    pub queue: WriteQueue,
}

impl Coherence {
    /// Without an inotify instance nothing is watched, and so nothing is queued.
    pub fn new(
        memory: &Memory,
        inotify: Option<OwnedFd>,
        dax: Option<Arc<DaxWindow>>,
    ) -> io::Result<Arc<Self>> {
        let max_watches = memory::size(memory) / GUEST_BYTES_PER_WATCH;
        let page = Arc::new(Page::new(memory));
        let queue = WriteQueue::new(page.clone())?;
        let bell = queue.bell.clone();
        let watches = Watches::new(page.clone(), inotify, max_watches as usize, bell, dax).into();
        Ok(Arc::new(Self {
            page,
            watches,
            queue,
        }))
    }

    pub(super) fn detach(&self) {
        self.page.move_to(None);
        self.queue.attach(Ring::default());
    }
}
