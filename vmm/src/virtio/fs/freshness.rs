//! Close-to-open consistency: whoever opens a file sees the host's latest
//! contents, yet a file that has not changed stays in the guest's page cache.

use std::hash::BuildHasher;
use std::time::{Duration, SystemTime};

use foldhash::quality::FixedState;
use virtiofsd::fuse::Attr;

/// Timestamps are coarse, so a file that changed this lately could change again
/// and look the same.
pub const SETTLING: Duration = Duration::from_secs(2);

/// Digests of a file's size and times; 0 where unknown.
#[derive(Clone, Default)]
pub struct Freshness {
    told: u64,
    cached: u64,
}

impl Freshness {
    pub fn tell(&mut self, attr: &Attr) {
        self.told = digest(attr);
    }

    /// The guest has changed the file, and knows that its attributes are out of date.
    pub fn written(&mut self) {
        *self = Self::default();
    }

    /// Whether the guest may be trusting attributes that are no longer true.
    pub fn is_misinformed(&self, attr: &Attr) -> bool {
        self.told != 0 && self.told != digest(attr)
    }

    fn is_cached(&self, attr: &Attr) -> bool {
        self.cached == digest(attr)
    }

    /// Notes an open, and says whether the pages that the guest has are still good.
    pub fn open(&mut self, attr: &Attr) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let settled = now.saturating_sub(SETTLING).as_secs() >= attr.ctime;
        let unchanged = self.is_cached(attr);
        self.cached = if settled { digest(attr) } else { 0 };
        unchanged
    }
}

fn digest(attr: &Attr) -> u64 {
    let times = (attr.mtime, attr.mtimensec, attr.ctime, attr.ctimensec);
    FixedState::default().hash_one((attr.size, times)) | 1
}
