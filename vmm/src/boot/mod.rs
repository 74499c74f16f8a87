//! Direct kernel boot by the PVH protocol.

mod mptable;
mod segments;

use std::fs::File;
use std::io;

use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use linux_loader::loader::{Elf, KernelLoader, PvhBootCapability};
use vm_memory::{
    ByteValued, Bytes, GuestAddress, GuestMemory, GuestMemoryError, GuestMemoryRegion,
};

pub use self::segments::segments;
use crate::config::InitramfsPart;
use crate::error::{During, Error};
use crate::layout::{self, virtio_address, virtio_irq};
use crate::memory::{Memory, PAGE};

const START_INFO_MAGIC: u32 = 0x336e_c578;
const E820_RAM: u32 = 1;
/// Linux's COMMAND_LINE_SIZE, less the terminator.
const MAX_COMMAND_LINE: usize = 2047;

const PARAMETERS: &[&str] = &[
    "console=ttyS0 earlycon=uart8250,io,0x3f8 no_timer_check",
    // A panic resets the machine at once, and as a warm reboot, which tells it
    // from a clean end.
    "panic=-1 reboot=k,panic_warm",
    // An interrupt always means a used buffer, so X-LibOS need not ask.
    "virtio_mmio.used_buffers_only=1",
    // Linux reports no free memory unless 32 blocks are free, which at 2 MiB each
    // a small VM never has.
    "page_reporting.page_reporting_order=7",
    // Nor does it report what its CPUs keep in reserve, which would grow to an
    // eighth of all and not shrink while idle.
    "sysctl.vm.percpu_pagelist_high_fraction=256",
    // Memory starts out as zeros, so X-LibOS need not write its whole map of it. Compaction ahead
    // of need would read that map, and wakes an idle VM twice a second.
    "lazy_memmap sysctl.vm.compaction_proactiveness=0",
    // So would comparing the TSC with kvm-clock, which counts the same cycles.
    "tsc=nowatchdog",
    // No device needs bounce buffers, which a VM above 4 GiB would fill with 64 MiB of zeros.
    "swiotlb=noforce",
    // Unlike tmpfs, it can take over the initramfs's pages.
    "rootfstype=ramfs",
];

pub fn command_line(
    memory: u64,
    devices: usize,
    verbose: bool,
    extra: &str,
) -> Result<String, Error> {
    // First, so that it also holds for the early console.
    let level = if verbose { "loglevel=7" } else { "quiet" };
    let mut line = format!("{level} {}", PARAMETERS.join(" "));
    // Linux's own sizes would take 8 MiB of 2 GiB, all of it written at boot.
    for (parameter, bytes_per_entry) in [
        ("dhash_entries", 32 << 10),
        ("ihash_entries", 64 << 10),
        ("thash_entries", 256 << 10),
        // Linux then allows eight connections for each, which is its usual limit at 2 GiB.
        ("nf_conntrack.hashsize", 256 << 10),
    ] {
        // Linux would round up.
        let entries = 1u64 << (memory / bytes_per_entry).max(1024).ilog2();
        line += &format!(" {parameter}={entries}");
    }
    for index in 0..devices {
        let (address, irq) = (virtio_address(index), virtio_irq(index));
        line += &format!(" virtio_mmio.device=4K@{address:#x}:{irq}");
    }
    line = format!("{line} {extra}");
    if line.len() > MAX_COMMAND_LINE || line.contains('\0') {
        return Err(Error::Config(format!(
            "the kernel command line holds a NUL or is over {MAX_COMMAND_LINE} bytes"
        )));
    }
    Ok(line)
}

/// Puts all that the kernel needs in memory, and returns its entry point.
pub fn load(
    memory: &Memory,
    kernel: &mut File,
    initramfs: &[InitramfsPart],
    command_line: &str,
    vcpus: u8,
) -> Result<u64, Error> {
    let high_ram = Some(GuestAddress(layout::HIGH_RAM));
    let loaded = Elf::load(&**memory, None, kernel, high_ram).map_err(|error| {
        Error::Kernel(format!(
            "it is no whole ELF file that fits the VM's memory ({error})"
        ))
    })?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else {
        return Err(Error::Kernel(
            "it has no PVH entry point (CONFIG_PVH)".into(),
        ));
    };

    let low_end = memory.iter().next().map_or(0, |region| region.len());
    // Right after the kernel, it shares the last of the host's huge pages that that touches.
    let initramfs_start = loaded.kernel_end.next_multiple_of(PAGE);
    let initramfs_size = initramfs.iter().map(InitramfsPart::size).sum::<u64>();
    let initramfs_end = initramfs_start + initramfs_size;
    if initramfs_end > low_end {
        let needed = initramfs_end.div_ceil(1 << 20);
        return Err(Error::Config(format!(
            "the VM's memory is too small: the kernel and its initramfs alone need {needed} MiB"
        )));
    }
    load_initramfs(memory, initramfs_start, initramfs)
        .map_err(io::Error::other)
        .during("load the initramfs")?;
    let module = hvm_modlist_entry {
        paddr: initramfs_start,
        size: initramfs_size,
        ..Default::default()
    };
    let map = memory_map(memory);
    let start_info = hvm_start_info {
        magic: START_INFO_MAGIC,
        version: 1,
        nr_modules: u32::from(initramfs_size != 0),
        modlist_paddr: layout::MODULE_LIST,
        cmdline_paddr: layout::COMMAND_LINE,
        memmap_paddr: layout::MEMORY_MAP,
        memmap_entries: map.len() as u32,
        ..Default::default()
    };
    let map: Vec<u8> = map.iter().flat_map(ByteValued::as_slice).copied().collect();
    let pieces = [
        (layout::START_INFO, start_info.as_slice()),
        (layout::MODULE_LIST, module.as_slice()),
        (layout::MEMORY_MAP, &map),
        (layout::COMMAND_LINE, command_line.as_bytes()),
        (layout::MP_POINTER, &mptable::pointer()),
        (layout::MP_TABLE, &mptable::table(vcpus)),
    ];
    for (address, bytes) in pieces.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
        memory
            .write_slice(bytes, GuestAddress(address))
            .map_err(|error| Error::Kernel(error.to_string()))?;
    }
    Ok(entry.0)
}

fn load_initramfs(
    memory: &Memory,
    start: u64,
    pieces: &[InitramfsPart],
) -> Result<(), GuestMemoryError> {
    let mut address = GuestAddress(start);
    for piece in pieces.iter().filter(|piece| piece.size() != 0) {
        match piece {
            InitramfsPart::Bytes(bytes) => memory.write_slice(bytes, address),
            InitramfsPart::File(file, size) => {
                memory.read_exact_volatile_from(address, &mut &*file, *size as usize)
            }
        }?;
        address.0 += piece.size();
    }
    Ok(())
}

fn memory_map(memory: &Memory) -> Vec<hvm_memmap_table_entry> {
    let ram = |start: u64, end: u64| hvm_memmap_table_entry {
        addr: start,
        size: end - start,
        type_: E820_RAM,
        reserved: 0,
    };
    let regions = memory.iter().map(|region| {
        let start = region.start_addr().0;
        ram(start.max(layout::HIGH_RAM), start + region.len())
    });
    [ram(0, layout::MP_POINTER)]
        .into_iter()
        .chain(regions)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::allocate;

    #[test]
    fn ram_beyond_the_device_hole_moves_above_it() {
        let map = memory_map(&allocate(5 << 30).unwrap());
        let ranges: Vec<_> = map
            .iter()
            .map(|ram| (ram.addr, ram.addr + ram.size))
            .collect();
        assert_eq!(
            ranges,
            [(0, 0x9_fc00), (1 << 20, 3 << 30), (4 << 30, 6 << 30)]
        );
    }

    #[test]
    fn a_command_line_that_linux_would_cut_short_is_refused() {
        let line = command_line(0, 2, false, "a=b").unwrap();
        assert!(line.ends_with("4K@0xd0000000:5 virtio_mmio.device=4K@0xd0001000:6 a=b"));
        assert!(command_line(0, 2, false, &"x".repeat(2000)).is_err());
        assert!(command_line(0, 2, false, "a\0b").is_err());
    }

    #[test]
    fn the_initramfs_is_its_pieces_end_to_end_and_none_may_be_short() {
        let memory = allocate(PAGE).unwrap();
        let file = |size| InitramfsPart::File(File::open("/proc/self/exe").unwrap(), size);
        let bytes = |text: &'static str| InitramfsPart::Bytes(text.as_bytes().into());
        load_initramfs(&memory, 1, &[bytes("<"), file(4), bytes(""), bytes(">")]).unwrap();
        let loaded: [u8; 8] = memory.read_obj(GuestAddress(0)).unwrap();
        assert_eq!(&loaded, b"\0<\x7fELF>\0");

        let empty = InitramfsPart::File(File::open("/dev/null").unwrap(), 1);
        assert!(load_initramfs(&memory, 0, &[empty]).is_err());
    }

    #[test]
    fn a_file_that_is_no_kernel_is_named_as_such() {
        let memory = allocate(32 << 20).unwrap();
        let error = load(&memory, &mut File::open("/dev/null").unwrap(), &[], "", 1).unwrap_err();
        assert!(matches!(error, Error::Kernel(_)), "{error}");
    }
}
