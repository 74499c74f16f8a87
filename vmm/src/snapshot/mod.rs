//! Taking a VM out of its process, and putting it into another.
//!
//! An [`Export`] gives a VM out as batches of bytes. An [`Import`] takes them straight into a
//! blank VM, and a [`SnapshotWriter`] into a file, from which any number of VMs can start. The
//! writer may run in another process, and trusts no batch.

mod batch;
mod delta;
mod dictionary;
mod export;
mod file;
pub(crate) mod image;
mod import;
mod layer;
mod machine;
mod populated;
mod resident;
mod sections;
#[cfg(test)]
mod state_tests;
#[cfg(test)]
mod tests;
mod working_set;

pub use self::batch::MAX_BATCH;
pub use self::dictionary::{Dictionary, DictionaryIndex};
pub use self::export::{Export, Progress};
pub use self::file::{Snapshot, SnapshotWriter};
pub use self::import::Import;
pub use self::working_set::WorkingSet;

/// The most bytes of state, beside memory. The file server's grows with the guest's memory.
fn max_state(pages: u64) -> usize {
    (4 << 20) + pages as usize * 256
}
