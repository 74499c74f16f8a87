//! The guest's physical address space.

pub const PAGE: u64 = 4096;

/// Linux writes 0x1234 here before a warm reboot, as the BIOS once wanted.
pub const REBOOT_FLAG: u64 = 0x472;
pub const START_INFO: u64 = 0x6000;
pub const MODULE_LIST: u64 = 0x6040;
pub const MEMORY_MAP: u64 = 0x6080;
pub const COMMAND_LINE: u64 = 0x7000;
/// The end of low RAM, and one of the places where Linux looks for this.
pub const MP_POINTER: u64 = 0x9_fc00;
pub const MP_TABLE: u64 = 0xf_0000;
pub const HIGH_RAM: u64 = 0x10_0000;

/// No RAM lies from here to 4 GiB.
pub const DEVICE_HOLE: u64 = 0xc000_0000;
pub const VIRTIO: u64 = 0xd000_0000;
pub const VIRTIO_STRIDE: u64 = 0x1000;
/// Within a network slot's page. X-LibOS's `virtio_pairs.h` has the same.
pub const QUEUE_PAIR_STRIDE: u64 = 0x200;
/// X-LibOS's `fs/sharefs/protocol.h` has the same.
pub const DAX_WINDOW: u64 = 0xd200_0000;
/// Of its part in the hole.
pub const DAX_WINDOW_SIZE: u64 = 704 << 20;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Intel's KVM needs a page here, and three for the TSS.
pub const IDENTITY_MAP: u64 = 0xfffb_c000;
pub const TSS: usize = 0xfffb_d000;
pub const ABOVE_HOLE: u64 = 1 << 32;

pub const SERIAL_IRQ: u32 = 4;
pub const IO_APIC_PINS: u8 = 24;

/// The virtio devices by index, under their names in a snapshot. A saved guest knows the address of
/// each, so a new one goes at the end. The disk slots follow, and are never saved.
pub const VIRTIO_DEVICES: [&str; 12] = [
    "net0", "net1", "net2", "net3", "net4", "net5", "net6", "net7", "vsock", "rng", "balloon", "fs",
];

/// The registers of the virtio device with this index.
pub fn virtio_address(index: usize) -> u64 {
    VIRTIO + index as u64 * VIRTIO_STRIDE
}

pub fn virtio_irq(index: usize) -> u32 {
    SERIAL_IRQ + 1 + index as u32
}
