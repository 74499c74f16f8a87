//! KVM's count of a vCPU's `hlt` instructions. In ring 0 an application's `hlt`
//! does not fault, so the guest kernel reads this to learn that one ran.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use kvm_bindings::{kvm_stats_desc, kvm_stats_header};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl;

use crate::error::os_result;

pub const PORT: u16 = 0x5e0;
pub const UNAVAILABLE: u32 = u32::MAX;

const KVM_GET_STATS_FD: libc::Ioctl = 0xaece;

pub struct HaltExits {
    statistics: File,
    offset: u64,
}

impl HaltExits {
    /// `None` before Linux 5.14.
    pub fn open(vcpu: &VcpuFd) -> Option<Self> {
        // SAFETY: this request takes no argument.
        let fd = os_result(unsafe { ioctl(vcpu, KVM_GET_STATS_FD) }).ok()?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let statistics = unsafe { File::from_raw_fd(fd) };
        let mut header = [0; size_of::<kvm_stats_header>()];
        statistics.read_exact_at(&mut header, 0).ok()?;
        let [name_size, count, descriptors, data] = [1, 2, 4, 5].map(|index| word(&header, index));

        let stride = size_of::<kvm_stats_desc>() + name_size;
        let mut table = vec![0; stride * count];
        statistics
            .read_exact_at(&mut table, descriptors as u64)
            .ok()?;
        let descriptor = table
            .chunks(stride)
            .find(|entry| entry[size_of::<kvm_stats_desc>()..].starts_with(b"halt_exits\0"))?;
        let offset = (data + word(descriptor, 2)) as u64;
        Some(Self { statistics, offset })
    }

    /// The low half of the count.
    pub fn read(&self) -> Option<u32> {
        let mut count = [0; 8];
        self.statistics
            .read_exact_at(&mut count, self.offset)
            .ok()?;
        Some(u64::from_ne_bytes(count) as u32)
    }
}

fn word(bytes: &[u8], index: usize) -> usize {
    u32::from_ne_bytes(bytes.as_chunks().0[index]) as usize
}
