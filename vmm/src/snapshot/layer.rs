//! A layer is a snapshot that has only the pages which a VM has changed since it was loaded. Its
//! extents replace those of the snapshot and the layers beneath it.

use std::fs::File;
use std::ops::Range;

use rustix::mm::MapFlags;

use super::export::{is_zeros, slice_of};
use super::populated::{self, Touch};
use crate::error::{During, Error};
use crate::memory::{self, PAGE};
use crate::pages::PageSet;
use crate::sync::lock;
use crate::vm::Vm;

/// Each is a mapping in every VM that loads the layer.
pub const MAX_EXTENTS: usize = 2048;
/// A mapping costs about as much as copying this many pages.
const MIN_GAP: u64 = 2;

/// What a new layer holds.
pub struct Layer {
    /// How many of the VM's layers stay beneath it. It takes the others in.
    kept: usize,
    pub extents: Vec<Range<u64>>,
}

impl Layer {
    /// The VM must be paused.
    pub fn of(vm: &Vm, kept: usize) -> Result<Self, Error> {
        let (memory, layers) = (&vm.0.bus.memory, lock(&vm.0.layers));
        let pages = memory::pages(memory);
        let (mut changed, mut backed) = (PageSet::new(pages), PageSet::new(pages));
        match &vm.0.page_map {
            Some(page_map) => {
                populated::add_to(&mut changed, memory, page_map, (Touch::Private, 0..pages))
                    .during("find the memory that the guest has changed")?;
            }
            None => changed.insert(0..pages),
        }
        let (beneath, taken_in) = layers.split_at(kept.min(layers.len()));
        for extent in lock(&vm.0.mapped).iter().chain(layers.iter().flatten()) {
            backed.insert(extent.clone());
        }
        (taken_in.iter().flatten()).for_each(|extent| changed.insert(extent.clone()));
        let (mut runs, mut from) = (Vec::<Range<u64>>::new(), 0);
        while let Some(page) = changed.pop(from) {
            from = page;
            if backed.contains(page) || !is_zeros(&slice_of(memory, page..page + 1)?) {
                match runs.last_mut() {
                    Some(run) if run.end == page => run.end += 1,
                    _ => runs.push(page..page + 1),
                }
            }
        }
        let (kept, extents) = (beneath.len(), joined(runs));
        Ok(Self { kept, extents })
    }

    /// Has the VM use the layer's file in place of its own copy of these pages.
    pub fn put_under(&self, vm: &Vm, file: &File) -> Result<(), Error> {
        let mut layers = lock(&vm.0.layers);
        layers.truncate(self.kept);
        layers.push(self.extents.clone());
        let mut offset = PAGE;
        for extent in &self.extents {
            let place = (file, offset);
            memory::map_file(&vm.0.bus.memory, extent.clone(), place, MapFlags::PRIVATE)
                .during("map a layer")?;
            offset += (extent.end - extent.start) * PAGE;
        }
        Ok(())
    }
}

/// Closes the shortest gaps, until few enough runs are left.
fn joined(mut runs: Vec<Range<u64>>) -> Vec<Range<u64>> {
    let mut gap = MIN_GAP;
    loop {
        runs.dedup_by(|next, kept| {
            let is_near = next.start - kept.end <= gap;
            if is_near {
                kept.end = next.end;
            }
            is_near
        });
        if runs.len() <= MAX_EXTENTS {
            return runs;
        }
        gap *= 2;
    }
}

#[test]
fn joined_runs_are_few_and_cover_every_page() {
    runxc_fuzz::run(20, |rng| {
        let mut end = 0;
        let mut next = |_| {
            let start = end + rng.u64(1..100);
            end = start + rng.u64(1..5);
            start..end
        };
        let runs = Vec::from_iter((0..5000).map(&mut next));
        let extents = joined(runs.clone());
        assert!((2..=MAX_EXTENTS).contains(&extents.len()));
        for run in runs {
            let extent = &extents[extents.partition_point(|extent| extent.end < run.end)];
            assert!(extent.start <= run.start);
        }
    });
}
