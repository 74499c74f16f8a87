//! The state in which firmware would leave a CPU.

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;

use super::saved::one_msr;
use crate::error::{During, Error};
use crate::layout;

const CR0_PROTECTED: u64 = 1 | 1 << 4;
const MISC_ENABLE: u32 = 0x1a0;
const FAST_STRINGS: u64 = 1;
const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
const ALL_WRITE_BACK: u64 = 1 << 11 | 6;

/// Flat 32-bit protected mode without paging, as PVH asks.
pub fn enter_protected_mode(vcpu: &VcpuFd, entry: u64, cr4: u64) -> Result<(), Error> {
    let flat = |selector, type_| kvm_segment {
        limit: u32::MAX,
        selector,
        type_,
        present: 1,
        db: 1,
        s: 1,
        g: 1,
        ..Default::default()
    };
    let mut sregs = vcpu.get_sregs().during("read a vCPU's registers")?;
    sregs.cs = flat(0x08, 0xb);
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [flat(0x10, 0x3); 5];
    sregs.tr = kvm_segment {
        limit: 0x67,
        selector: 0x18,
        type_: 0xb,
        present: 1,
        ..Default::default()
    };
    (sregs.cr0, sregs.cr4) = (CR0_PROTECTED, cr4);
    vcpu.set_sregs(&sregs).during("set a vCPU's registers")?;
    let regs = kvm_regs {
        rip: entry,
        rbx: layout::START_INFO,
        rflags: 2,
        ..Default::default()
    };
    vcpu.set_regs(&regs).during("set a vCPU's registers")
}

/// Without these, Linux shuns `rep movs` on Intel and turns PAT off.
pub fn set_msrs(vcpu: &VcpuFd) -> Result<(), Error> {
    for (index, bits) in [
        (MISC_ENABLE, FAST_STRINGS),
        (MTRR_DEFAULT_TYPE, ALL_WRITE_BACK),
    ] {
        let mut msrs = one_msr(index, 0).during("list MSRs")?;
        // KVM reads none if it does not have this one.
        if vcpu.get_msrs(&mut msrs).during("read a vCPU's MSRs")? == 1 {
            msrs.as_mut_slice()[0].data |= bits;
            vcpu.set_msrs(&msrs).during("set a vCPU's MSRs")?;
        }
    }
    Ok(())
}
