//! The host's block devices that a container has been given.

use anyhow::{Context, Result};
use runxc_protocol::Device;

use crate::{slots, sys};

/// After the network slots, vsock, rng, the balloon and the share.
const FIRST_SLOT: u32 = 12;

/// Dropping it writes their caches back, and frees their slots.
#[derive(Default)]
pub struct Disks(Vec<u32>);

impl Disks {
    /// Gives the nodes that name a slot the numbers of its disk.
    pub fn attach(nodes: &mut [Device]) -> Result<Self> {
        let mut disks = Self::default();
        for node in nodes
            .iter_mut()
            .filter(|node| node.major == Device::DISK_SLOT)
        {
            let slot = FIRST_SLOT.saturating_add(node.minor);
            disks.0.push(slot);
            let numbers = slots::probe(slot, "block", "dev");
            let numbers = numbers.with_context(|| format!("attach the disk {}", node.path))?;
            let (major, minor) = numbers.split_once(':').context("a disk has no numbers")?;
            (node.major, node.minor) = (major.parse()?, minor.parse()?);
        }
        Ok(disks)
    }
}

impl Drop for Disks {
    fn drop(&mut self) {
        for &slot in &self.0 {
            sys::log_failure("detach a disk", slots::release(slot));
        }
    }
}
