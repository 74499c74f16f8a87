//! Whether this host can run a guest that lives in ring 0.

use std::arch::x86_64::__cpuid;
use std::fs::File;
use std::io;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::path::Path;
use std::sync::OnceLock;

use kvm_bindings::{KVM_API_VERSION, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2};
use kvm_ioctls::{Cap, Kvm, VcpuExit};
use vm_memory::{Bytes, GuestAddress};

use crate::error::{During, Error};
use crate::{cpu, layout, memory};

/// Engines read an exit status out of "no such file or directory" and
/// "permission denied", so these messages avoid both.
#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error(
        "this host has no /dev/kvm: turn on virtualization (VT-x or AMD-V) in the firmware, or \
         nested virtualization if this is a VM, and load kvm_intel or kvm_amd"
    )]
    Missing,
    #[error(
        "this user may not open /dev/kvm: join the group that owns it (usually kvm) and log in \
         again, or run as root"
    )]
    Denied,
    #[error(
        "this host's KVM only interprets guest ring 0, where all of an X-Container runs: use a \
         machine with VT-x or AMD-V, or a VM with nested virtualization"
    )]
    Interpreted,
    #[error("this host's KVM is not usable: {0}")]
    Unusable(String),
}

pub fn open_kvm() -> Result<File, HostError> {
    open(Path::new("/dev/kvm"))
}

fn open(path: &Path) -> Result<File, HostError> {
    let opened = File::options().read(true).write(true).open(path);
    opened.map_err(|error| match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => HostError::Missing,
        Some(libc::EACCES | libc::EPERM) => HostError::Denied,
        _ => HostError::Unusable(format!("cannot open {}: {error}", path.display())),
    })
}

/// Asks KVM now what each later VM of this process or of its forks would.
pub fn examine_kvm(kvm: &File) -> Result<(), Error> {
    let kvm = adopt(kvm.try_clone().during("copy a descriptor")?);
    supported_cpuid(&kvm).map(drop)
}

/// KVM runs `cpuid` for each entry, which on a nested host is a VM exit.
pub(crate) fn supported_cpuid(kvm: &Kvm) -> Result<&'static [kvm_cpuid_entry2], Error> {
    static KNOWN: OnceLock<Vec<kvm_cpuid_entry2>> = OnceLock::new();
    if let Some(known) = KNOWN.get() {
        return Ok(known);
    }
    let cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES);
    let cpuid = cpuid.during("read KVM's CPUID")?;
    Ok(KNOWN.get_or_init(|| cpuid.as_slice().to_vec()))
}

/// [`open_kvm`], then [`check_kvm`].
pub fn check_host() -> Result<(), HostError> {
    check_kvm(&open_kvm()?)
}

/// Checks KVM's capabilities, and runs a guest of two instructions.
pub fn check_kvm(kvm: &File) -> Result<(), HostError> {
    check(kvm, true)
}

/// The same without the guest, if the processor has VT-x or AMD-V. Linux rewrites its own code to
/// run that guest, and KVM interprets ring 0 only for want of those.
pub fn check_kvm_briefly(kvm: &File) -> Result<(), HostError> {
    const VMX: u32 = 1 << 5;
    const SVM: u32 = 1 << 2;
    let can_virtualize = __cpuid(1).ecx & VMX != 0 || __cpuid(0x8000_0001).ecx & SVM != 0;
    check(kvm, !can_virtualize)
}

fn check(kvm: &File, with_guest: bool) -> Result<(), HostError> {
    let unusable = |error: &dyn std::error::Error| HostError::Unusable(error.to_string());
    let kvm = adopt(kvm.try_clone().map_err(|error| unusable(&error))?);
    if kvm.get_api_version() != KVM_API_VERSION as i32 {
        return Err(HostError::Unusable("it does not speak KVM's API".into()));
    }
    if with_guest && !executes_ring_0(&kvm).map_err(|error| unusable(&error))? {
        return Err(HostError::Interpreted);
    }
    let needed = [
        Cap::Irqchip,
        Cap::Irqfd,
        Cap::Ioeventfd,
        Cap::TscDeadlineTimer,
    ];
    match needed.into_iter().find(|&cap| !kvm.check_extension(cap)) {
        Some(cap) => Err(HostError::Unusable(format!(
            "it lacks the capability {cap:?}"
        ))),
        None => Ok(()),
    }
}

pub(crate) fn adopt(kvm: File) -> Kvm {
    // SAFETY: the descriptor is open, and passes from one owner to the other.
    unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) }
}

/// Creates a VM, with the addresses that only Intel's KVM needs.
pub(crate) fn create_vm(kvm: &Kvm) -> Result<kvm_ioctls::VmFd, Error> {
    let vm = loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => break result.during("create a VM")?,
        }
    };
    vm.set_identity_map_address(layout::IDENTITY_MAP)
        .during("place the identity map")?;
    vm.set_tss_address(layout::TSS).during("place the TSS")?;
    Ok(vm)
}

/// KVM's instruction emulator does not know `pxor`, so only a processor gets
/// past it to the store.
fn executes_ring_0(kvm: &Kvm) -> Result<bool, Error> {
    const PXOR_THEN_STORE: [u8; 9] = [0x66, 0x0f, 0xef, 0xc0, 0xa3, 0x00, 0x00, 0x00, 0xd0];
    const CR4_OSFXSR: u64 = 1 << 9;

    let memory = memory::allocate(memory::PAGE)?;
    memory
        .write_slice(&PXOR_THEN_STORE, GuestAddress(0))
        .map_err(io::Error::other)
        .during("load the test guest")?;
    let vm = create_vm(kvm)?;
    // SAFETY: the vCPU runs only in this function, which holds the memory.
    unsafe { memory::register(&memory, &vm, false) }?;
    let mut vcpu = vm.create_vcpu(0).during("create a vCPU")?;
    cpu::registers::enter_protected_mode(&vcpu, 0, CR4_OSFXSR)?;
    loop {
        return match vcpu.run() {
            Ok(VcpuExit::MmioWrite(..)) => Ok(true),
            Ok(VcpuExit::InternalError | VcpuExit::Shutdown) => Ok(false),
            Ok(exit) => Err(io::Error::other(format!("it ended with {exit:?}"))),
            Err(error) if error.errno() == libc::EINTR => continue,
            Err(error) => Err(error.into()),
        }
        .during("run a test guest");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_device_gets_advice_that_engines_do_not_misread() {
        let error = open(Path::new("/nonexistent/kvm")).unwrap_err();
        assert!(matches!(error, HostError::Missing));
        for error in [error, HostError::Denied, HostError::Interpreted] {
            let text = error.to_string().to_lowercase();
            assert!(!text.contains("no such file") && !text.contains("permission denied"));
        }
    }

    #[test]
    fn another_device_is_not_taken_for_kvm() {
        let null = open(Path::new("/dev/null")).unwrap();
        assert!(matches!(check_kvm(&null), Err(HostError::Unusable(_))));
    }
}
