//! Keeps the testbed's kernel from rewriting hot code while two CPUs run.
//!
//! QEMU drops its translation of an instruction just before a write to it, not after. Another CPU
//! can translate the old bytes in between, and Linux, which patches code by way of a breakpoint,
//! then dies on one that is no longer there. It patches the scheduler for its first VM and first
//! CPU limit, and KVM for its first vCPU without an APIC, such as `runxc check` makes. It does so
//! again after the last. So the testbed boots on one CPU, and keeps one of each.

use std::fs;
use std::path::Path;

use anyhow::Result;
use kvm_ioctls::{Kvm, VcpuFd};

/// Starts the second CPU. The result is vCPUs that never run, and must be kept.
pub fn start_second() -> Result<Option<[VcpuFd; 2]>> {
    let online = Path::new("/sys/devices/system/cpu/cpu1/online");
    if !online.exists() {
        return Ok(None);
    }
    let (cgroup, quota) = match Path::new("/sys/fs/cgroup/cpu").exists() {
        true => ("/sys/fs/cgroup/cpu/testbed", "cpu.cfs_quota_us"),
        false => ("/sys/fs/cgroup/testbed", "cpu.max"),
    };
    fs::create_dir(cgroup)?;
    fs::write(Path::new(cgroup).join(quota), "100000")?;
    let (usual, bare) = (Kvm::new()?.create_vm()?, Kvm::new()?.create_vm()?);
    usual.create_irq_chip()?;
    let vcpus = [usual.create_vcpu(0)?, bare.create_vcpu(0)?];
    fs::write(online, "1")?;
    Ok(Some(vcpus))
}
