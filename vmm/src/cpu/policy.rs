//! What KVM would do by default that does not suit a container.

use kvm_bindings::{
    KVM_CAP_HALT_POLL, KVM_CAP_PMU_CAPABILITY, KVM_CAP_X86_DISABLE_EXITS, KVM_PMU_CAP_DISABLE,
    KVM_X86_DISABLE_EXITS_PAUSE, kvm_enable_cap,
};
use kvm_ioctls::VmFd;

use crate::error::{During, Error};

/// Before the first vCPU is made. A host that lacks one of these keeps its default.
pub fn apply(vm: &VmFd) -> Result<(), Error> {
    let choices = [
        // Polling before a vCPU sleeps is charged to the container, and can use up its quota.
        (KVM_CAP_HALT_POLL, 0),
        // AMD's first counters are there whatever CPUID says.
        (KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE),
        // In ring 0, a program's own spin loops would leave the VM.
        (KVM_CAP_X86_DISABLE_EXITS, KVM_X86_DISABLE_EXITS_PAUSE),
    ];
    for (cap, value) in choices {
        let offered = vm.check_extension_raw(cap.into()) as u32;
        if offered != 0 && offered & value == value {
            let request = kvm_enable_cap {
                cap,
                args: [value.into(), 0, 0, 0],
                ..Default::default()
            };
            vm.enable_cap(&request).during("set KVM's policy")?;
        }
    }
    Ok(())
}
