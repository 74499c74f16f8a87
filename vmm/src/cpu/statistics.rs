//! KVM's counts for a vCPU, which tell X-LibOS of what raises no exception in the guest.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use kvm_bindings::{kvm_stats_desc, kvm_stats_header};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl;

use crate::error::os_result;

const KVM_GET_STATS_FD: libc::Ioctl = 0xaece;

/// It has each count's offset in the file, and gives the count's low half.
pub struct Statistics {
    file: File,
    halt_exits: Option<u64>,
    pf_taken: Option<u64>,
    pf_fixed: Option<u64>,
}

impl Statistics {
    /// `None` before Linux 5.14.
    pub fn open(vcpu: &VcpuFd) -> Option<Self> {
        // SAFETY: this request takes no argument.
        let fd = os_result(unsafe { ioctl(vcpu, KVM_GET_STATS_FD) }).ok()?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        let mut header = [0; size_of::<kvm_stats_header>()];
        file.read_exact_at(&mut header, 0).ok()?;
        let [name_size, count, descriptors, data] = [1, 2, 4, 5].map(|index| word(&header, index));

        let stride = size_of::<kvm_stats_desc>() + name_size;
        let mut table = vec![0; stride * count];
        file.read_exact_at(&mut table, descriptors as u64).ok()?;
        let offset_of = |name: &[u8]| {
            let has_name = |entry: &&[u8]| entry[size_of::<kvm_stats_desc>()..].starts_with(name);
            Some((data + word(table.chunks(stride).find(has_name)?, 2)) as u64)
        };
        Some(Self {
            file,
            halt_exits: offset_of(b"halt_exits\0"),
            pf_taken: offset_of(b"pf_taken\0"),
            pf_fixed: offset_of(b"pf_fixed\0"),
        })
    }

    /// In ring 0 an application's `hlt` does not fault.
    pub fn halts(&self) -> Option<u32> {
        self.read(self.halt_exits?)
    }

    /// The faults on guest memory that left the page missing. `None` before Linux 5.19.
    pub fn unfixed_faults(&self) -> Option<u32> {
        let (taken, fixed) = (self.read(self.pf_taken?)?, self.read(self.pf_fixed?)?);
        Some(taken.wrapping_sub(fixed))
    }

    fn read(&self, offset: u64) -> Option<u32> {
        let mut count = [0; 8];
        self.file.read_exact_at(&mut count, offset).ok()?;
        Some(u64::from_ne_bytes(count) as u32)
    }
}

fn word(bytes: &[u8], index: usize) -> usize {
    u32::from_ne_bytes(bytes.as_chunks().0[index]) as usize
}
