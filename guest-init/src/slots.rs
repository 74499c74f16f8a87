//! The VMM's devices that are empty at boot, by their index among all its devices.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::sys;

const DRIVER: &str = "/sys/bus/platform/drivers/virtio-mmio";

fn name(index: u32) -> String {
    format!("virtio-mmio.{index}")
}

/// Makes the kernel look at a slot. Returns an attribute of the device of this class that it holds.
pub fn probe(index: u32, class: &str, attribute: &str) -> Result<String> {
    let device = PathBuf::from(DRIVER).join(name(index));
    if !device.exists() {
        sys::set(format!("{DRIVER}/bind"), name(index))?;
    }
    let entries = |dir| fs::read_dir(dir).into_iter().flatten().flatten();
    let mut found = entries(device).flat_map(|virtio| entries(virtio.path().join(class)));
    let found = found.next();
    let found =
        found.with_context(|| format!("the kernel has no driver for the {class} device"))?;
    Ok(fs::read_to_string(found.path().join(attribute))?
        .trim()
        .into())
}

pub fn release(index: u32) -> Result<()> {
    sys::set(format!("{DRIVER}/unbind"), name(index))
}
