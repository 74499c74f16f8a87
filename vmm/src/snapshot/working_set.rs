//! The pages that every clone of a snapshot is about to write or read.
//!
//! Left to the guest, each costs up to three VM exits: for a read, for the write, and once more
//! because the copy has invalidated KVM's mapping. Copied and mapped beforehand, it costs none.

use std::collections::BTreeSet;
use std::iter;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::populated::{self, Touch};
use super::resident::union;
use crate::error::{During, Error};
use crate::memory::{self, HUGE_PAGE, PAGE};
use crate::pages::{self, PageSet};
use crate::sync::lock;
use crate::vm::Vm;

/// Together they bound what a wrong set can cost a VM, and a message.
const MAX_PAGES: u64 = (8 << 20) / PAGE;
const MAX_RUNS: usize = 1024;
/// A guest takes new pages beside those that it has.
const MARGIN: u64 = BLOCK;
/// The pages of one huge page.
const BLOCK: u64 = HUGE_PAGE / PAGE;
/// Linux allows a process 65,530 mappings.
const MAX_SEPARATED: usize = 32;

/// Each run's first page and its length. It is only a hint, and any value is safe to use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkingSet(pub Vec<(u32, u16)>);

impl WorkingSet {
    fn of(set: PageSet) -> Self {
        let mut runs = Vec::<(u32, u16)>::new();
        let pages = drain(set).map_while(|page| u32::try_from(page).ok());
        for page in pages.take(MAX_PAGES as usize) {
            match runs.last_mut() {
                Some((first, len)) if page - *first == u32::from(*len) => *len += 1,
                _ => runs.push((page, 1)),
            }
        }
        runs.truncate(MAX_RUNS);
        Self(runs)
    }

    /// Within the limits, and a memory of this many pages.
    fn runs(&self, pages: u64) -> impl Iterator<Item = Range<u64>> {
        let mut left = MAX_PAGES;
        let bounded = self.0.iter().take(MAX_RUNS).map(move |&(first, len)| {
            let (first, len) = (u64::from(first), u64::from(len).min(left));
            left -= len;
            first..pages.min(first + len)
        });
        bounded.flat_map(pages::within_regions)
    }
}

fn drain(mut set: PageSet) -> impl Iterator<Item = u64> {
    iter::successors(set.pop(0), move |&page| set.pop(page))
}

fn block_of(page: u64) -> u64 {
    page / BLOCK
}

fn only_read(touched: PageSet, written: PageSet, pages: u64) -> PageSet {
    let written = BTreeSet::from_iter(drain(written));
    let split = BTreeSet::from_iter(written.iter().copied().map(block_of));
    let (mut read, mut seen) = (PageSet::new(pages), BTreeSet::new());
    for page in drain(touched).filter(|page| !written.contains(page)) {
        if split.contains(&block_of(page)) || seen.insert(block_of(page)) {
            read.insert(page..page + 1);
        }
    }
    read
}

impl Vm {
    /// What this VM has written since it was [loaded](Self::load), in and near the snapshot's pages.
    pub fn working_set(&self) -> Result<WorkingSet, Error> {
        self.touched(Touch::Write).map(WorkingSet::of)
    }

    /// Makes a later [`read_set`](Self::read_set) exact, at the price of thousands of mappings. The
    /// VM must be [prefaulted](Self::prefault), and have yet to run.
    ///
    /// For a read, Linux maps the neighbouring pages too, but only those of the same mapping.
    pub fn trace_reads(&self) -> Result<(), Error> {
        let written = BTreeSet::from_iter(drain(self.touched(Touch::Write)?).map(block_of));
        for block in written.into_iter().take(MAX_SEPARATED) {
            memory::separate(&self.0.bus.memory, block * BLOCK..(block + 1) * BLOCK);
        }
        Ok(())
    }

    /// What this VM has only read. One page stands for a huge page that nothing has written to.
    pub fn read_set(&self) -> Result<WorkingSet, Error> {
        let pages = memory::pages(&self.0.bus.memory);
        let (touched, written) = (self.touched(Touch::Any)?, self.touched(Touch::Write)?);
        Ok(WorkingSet::of(only_read(touched, written, pages)))
    }

    fn touched(&self, touch: Touch) -> Result<PageSet, Error> {
        let (memory, mut searched) = (&self.0.bus.memory, 0);
        let pages = memory::pages(memory);
        let mut touched = PageSet::new(pages);
        if let Some(page_map) = &self.0.page_map {
            for extent in lock(&self.0.mapped).iter() {
                let start = extent.start.saturating_sub(MARGIN).max(searched);
                searched = pages.min(extent.end + MARGIN);
                populated::add_to(&mut touched, memory, page_map, (touch, start..searched))
                    .during("find the memory that the guest has used")?;
            }
        }
        Ok(touched)
    }

    /// For a VM that is loaded and has yet to run. The calling thread must not be confined. The
    /// pages of `read` are mapped, but not copied.
    pub fn prefault(&self, written: &WorkingSet, read: &WorkingSet) {
        let (memory, vcpu) = (&self.0.bus.memory, lock(&self.0.vcpus[0]));
        let pages = memory::pages(memory);
        // What an older host cannot do here, the guest's faults do later.
        if (written.runs(pages)).all(|run| memory::populate(memory, run).is_ok()) {
            let all = union(written.runs(pages).chain(read.runs(pages)).collect());
            let _ = (all.into_iter().flat_map(pages::within_regions)).try_for_each(|run| {
                vcpu.map(pages::address_of(run.start).0, (run.end - run.start) * PAGE)
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;

    use rustix::mm::MapFlags;
    use vm_memory::Bytes;

    use super::*;

    #[test]
    fn adjacent_pages_make_a_run() {
        let mut set = PageSet::new(200);
        for run in [3..4, 60..70, 199..200] {
            set.insert(run);
        }
        let runs: Vec<_> = WorkingSet::of(set).runs(200).collect();
        assert_eq!(runs, [3..4, 60..70, 199..200]);
    }

    #[test]
    fn a_huge_page_that_was_only_read_counts_once() {
        let [mut touched, mut written] = [(); 2].map(|()| PageSet::new(2000));
        touched.insert(7..11);
        touched.insert(512..1536);
        written.insert(8..9);
        let read = Vec::from_iter(drain(only_read(touched, written, 2000)));
        assert_eq!(read, [7, 9, 10, 512, 1024]);
    }

    #[test]
    fn a_read_of_a_separate_page_maps_no_other() {
        let (memory, file) = (memory::allocate(64 * PAGE).unwrap(), tempfile::tempfile());
        let mut file = file.unwrap();
        file.write_all(&[1; 64 * PAGE as usize]).unwrap();
        memory::map_file(&memory, 0..64, (&file, 0), MapFlags::PRIVATE).unwrap();
        memory::separate(&memory, 0..64);
        for page in [20, 41] {
            memory.read_obj::<u8>(pages::address_of(page)).unwrap();
        }
        let (mut touched, page_map) = (PageSet::new(64), File::open("/proc/self/pagemap"));
        populated::add_to(
            &mut touched,
            &memory,
            &page_map.unwrap(),
            (Touch::Any, 0..64),
        )
        .unwrap();
        assert_eq!(Vec::from_iter(drain(touched)), [20, 41]);
    }

    #[test]
    fn any_set_stays_within_the_memory_and_the_limit() {
        runxc_fuzz::run(200, |rng| {
            let pages = rng.u64(..1 << 21);
            let run = |_| (rng.u32(..) >> rng.u8(..32), rng.u16(..) >> rng.u8(..16));
            let set = WorkingSet((0..40).map(run).collect());
            assert!(set.runs(pages).all(|run| run.end <= pages));
            assert!(set.runs(pages).flatten().count() as u64 <= MAX_PAGES);
        });
    }
}
