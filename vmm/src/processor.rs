//! Who made this host's CPU, and whether the host is itself a guest.

use std::arch::x86_64::__cpuid;

pub const HYPERVISOR: u32 = 1 << 31;
const HYPERVISOR_LEAF: u32 = 0x4000_0000;

#[derive(Debug)]
#[non_exhaustive]
pub struct Processor {
    pub vendor: String,
    /// The hypervisor below this host, under which VMs are nested.
    pub hypervisor: Option<String>,
}

impl Processor {
    pub fn of_this_host() -> Self {
        let (vendor, hypervisor) = (__cpuid(0), __cpuid(HYPERVISOR_LEAF));
        let is_guest = __cpuid(1).ecx & HYPERVISOR != 0;
        Self {
            vendor: name([vendor.ebx, vendor.edx, vendor.ecx]),
            hypervisor: is_guest.then(|| name([hypervisor.ebx, hypervisor.ecx, hypervisor.edx])),
        }
    }
}

pub(crate) fn name(signature: [u32; 3]) -> String {
    let bytes = signature.map(u32::to_le_bytes);
    let text = String::from_utf8_lossy(bytes.as_flattened());
    match text.trim_matches(['\0', ' ']) {
        "GenuineIntel" => "Intel",
        "AuthenticAMD" => "AMD",
        "KVMKVMKVM" => "KVM",
        "Microsoft Hv" => "Hyper-V",
        "VMwareVMware" => "VMware",
        "XenVMMXenVMM" => "Xen",
        "TCGTCGTCGTCG" => "QEMU's emulator",
        "" => "an unnamed one",
        other => other,
    }
    .to_owned()
}

#[test]
fn signatures_are_read_in_register_order() {
    assert_eq!(name([0x756e_6547, 0x4965_6e69, 0x6c65_746e]), "Intel");
    assert_eq!(name([0x4b4d_564b, 0x564b_4d56, 0x4d]), "KVM");
    assert_eq!(name([0x6463_6261, 0, 0]), "abcd");
}
