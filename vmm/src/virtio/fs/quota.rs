//! A limit that several threads draw on.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Counts what is left.
#[derive(Clone)]
pub struct Quota(Arc<AtomicUsize>);

/// A part of a quota, which goes back when this is dropped.
pub struct Claim {
    quota: Quota,
    size: usize,
}

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(limit.into()))
    }

    pub fn empty_claim(&self) -> Claim {
        let quota = self.clone();
        Claim { quota, size: 0 }
    }
}

impl Claim {
    /// False, with no change, if the quota has too little left.
    pub fn resize(&mut self, size: usize) -> bool {
        let change = |left: usize| (left + self.size).checked_sub(size);
        let fits = self.quota.0.fetch_update(Relaxed, Relaxed, change).is_ok();
        if fits {
            self.size = size;
        }
        fits
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.resize(0);
    }
}
