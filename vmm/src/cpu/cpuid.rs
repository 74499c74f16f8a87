//! What KVM supports, with the VM's own topology: one package of cores that
//! have one thread each.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use crate::processor::HYPERVISOR;

const VMX: u32 = 1 << 5;
const TSC_DEADLINE: u32 = 1 << 24;
const MULTI_CORE: u32 = 1 << 28;
const SVM: u32 = 1 << 2;
const AMD_CORE_COUNTERS: u32 = 1 << 23;
const AMX: u32 = 1 << 22 | 1 << 24 | 1 << 25;
const TILE_CONFIG: u32 = 1 << 17;
const TILE_DATA: u32 = 1 << 18;
const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

pub fn for_vcpu(supported: &[kvm_cpuid_entry2], id: u8, count: u8) -> Vec<kvm_cpuid_entry2> {
    let (id, count) = (u32::from(id), u32::from(count));
    let id_bits = count.next_power_of_two().ilog2();
    let has_tiles = supported
        .iter()
        .any(|entry| (entry.function, entry.index) == (0xd, 0) && entry.eax & TILE_DATA != 0);
    let mut entries = Vec::new();
    for mut entry in supported.iter().copied() {
        match entry.function {
            1 => {
                entry.ebx = (entry.ebx & 0xffff) | (1 << id_bits << 16) | (id << 24);
                entry.ecx = (entry.ecx & !VMX) | TSC_DEADLINE | HYPERVISOR;
                entry.edx = (entry.edx & !MULTI_CORE) | if count > 1 { MULTI_CORE } else { 0 };
            }
            // Caches, Intel's leaf and AMD's: the third level is shared.
            4 | 0x8000_001d if entry.eax & 0x1f != 0 => {
                let others = (1 << id_bits) - 1;
                let sharers = if (entry.eax >> 5) & 7 >= 3 { others } else { 0 };
                let cores = if entry.function == 4 { others } else { 0 };
                entry.eax = (entry.eax & 0x3fff) | (sharers << 14) | (cores << 26);
            }
            // KVM leaves out the tile data of Intel's AMX unless the process has asked for it,
            // but not the rest. A guest that turns on only the rest faults as it boots.
            7 if entry.index == 0 && !has_tiles => entry.edx &= !AMX,
            0xd if entry.index == 0 && !has_tiles => entry.eax &= !TILE_CONFIG,
            // Performance counters, and AMD's topology of several dies.
            0xa | 0x8000_0022 | 0x8000_0026 => {
                (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0)
            }
            function if TOPOLOGY_LEAVES.contains(&function) => {
                if entry.index == 0 {
                    entries.extend(topology(function, id, count, id_bits));
                }
                continue;
            }
            0x8000_0001 => entry.ecx &= !(SVM | AMD_CORE_COUNTERS),
            0x8000_0008 => entry.ecx = (id_bits << 12) | (count - 1),
            0x8000_001e => (entry.eax, entry.ebx, entry.ecx) = (id, id, 0),
            _ => {}
        }
        entries.push(entry);
    }
    entries
}

/// The thread level, the core level and the end of the list.
fn topology(function: u32, id: u32, count: u32, id_bits: u32) -> [kvm_cpuid_entry2; 3] {
    [(0, 0, 1, 1), (1, id_bits, count, 2), (2, 0, 0, 0)].map(|(index, shift, cpus, kind)| {
        kvm_cpuid_entry2 {
            function,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: shift,
            ebx: cpus,
            ecx: (kind << 8) | index,
            edx: id,
            ..Default::default()
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amx_is_offered_whole_or_not_at_all() {
        let offered = |states| {
            let host =
                [(7, 0, AMX | 1), (0xd, states, 0)].map(|(function, eax, edx)| kvm_cpuid_entry2 {
                    function,
                    eax,
                    edx,
                    ..Default::default()
                });
            let guest = for_vcpu(&host, 0, 1);
            (guest[0].edx, guest[1].eax)
        };
        let whole = TILE_CONFIG | TILE_DATA | 7;
        assert_eq!(offered(whole), (AMX | 1, whole));
        assert_eq!(offered(TILE_CONFIG | 7), (1, 7));
    }

    #[test]
    fn both_vendors_leaves_tell_the_same_topology() {
        let host = [
            (1, 0),
            (4, 3),
            (0xb, 0),
            (0xb, 1),
            (0x8000_0001, 0),
            (0x8000_0008, 0),
            (0x8000_001e, 0),
        ]
        .map(|(function, index)| kvm_cpuid_entry2 {
            function,
            index,
            eax: !0,
            ebx: !0,
            ecx: !0,
            ..Default::default()
        });
        let entries = for_vcpu(&host, 2, 3);
        let leaf = |function, index| {
            let mut found = entries
                .iter()
                .filter(|e| (e.function, e.index) == (function, index));
            let entry = *found.next().unwrap();
            assert!(found.next().is_none());
            entry
        };
        assert_eq!(leaf(1, 0).ebx >> 16, 0x0204);
        assert_eq!(leaf(4, 3).eax >> 14, (3 << 12) | 3);
        assert_eq!(
            (leaf(0xb, 1).eax, leaf(0xb, 1).ebx, leaf(0xb, 1).edx),
            (2, 3, 2)
        );
        assert_eq!(leaf(0x8000_0008, 0).ecx, 0x2002);
        assert_eq!(leaf(0x8000_001e, 0).eax, 2);
        assert_eq!(
            (leaf(1, 0).ecx & VMX, leaf(0x8000_0001, 0).ecx & SVM),
            (0, 0)
        );
    }
}
