//! Collects the files that another may have deleted, for the server's next sweep.

use std::mem;

use foldhash::HashSet;

use super::Watches;
use crate::sync::{lock, ring};

impl Watches {
    pub fn suspect(&self, node: u64) {
        self.add_suspect(&mut lock(&self.table).suspects, node);
    }

    pub(super) fn add_suspect(&self, suspects: &mut HashSet<u64>, node: u64) {
        if suspects.is_empty() {
            ring(&self.bell);
        }
        suspects.insert(node);
    }

    pub fn has_suspects(&self) -> bool {
        !lock(&self.table).suspects.is_empty()
    }

    pub fn take_suspects(&self) -> HashSet<u64> {
        mem::take(&mut lock(&self.table).suspects)
    }
}
