//! Which of the processor's features a guest sees, and whether another host has them.

use kvm_bindings::kvm_cpuid_entry2 as Entry;

use crate::cpu_model::CpuGeneration::{self, Haswell, Westmere, Zen, Zen3};
use crate::cpu_model::CpuModel::{self, V2, V3};

/// A leaf, a subleaf, and a register from 0 for EAX to 3 for EDX.
type Word = (u32, u32, usize);

const BASIC: Word = (1, 0, 2);
const STRUCTURED: Word = (7, 0, 1);
const EXTENDED: Word = (0x8000_0001, 0, 2);
const STATES: Word = (0xd, 0, 0);
const POWER: Word = (0x8000_0007, 0, 3);
const INVARIANT_TSC: u32 = 1 << 8;
/// The legacy area, the header and the AVX registers.
const AVX_AREA: u32 = 0x340;

/// Every word of flags, with those that a baseline keeps because each supported host has them.
const WORDS: [(Word, u32); 17] = [
    // x2APIC, which KVM emulates.
    (BASIC, 1 << 21),
    ((1, 0, 3), 0x078b_fbff),
    (STRUCTURED, 0),
    ((7, 0, 2), 0),
    ((7, 0, 3), 0),
    ((7, 1, 0), 0),
    ((7, 1, 3), 0),
    ((7, 2, 3), 0),
    (STATES, 0),
    ((0xd, 1, 0), 0),
    ((0xd, 1, 2), 0),
    // KVM's own, as of Linux 5.8.
    ((0x4000_0001, 0, 0), 0x0100_7afb),
    (EXTENDED, 0),
    // SYSCALL, NX, long mode, and AMD's copies of leaf 1's flags.
    ((0x8000_0001, 0, 3), 0x2193_fbff),
    (POWER, 0),
    ((0x8000_0008, 0, 1), 0),
    ((0x8000_0021, 0, 0), 0),
];

/// What each level adds, by the names of /proc/cpuinfo.
const LEVELS: [(CpuModel, Word, u32, &str); 19] = [
    (V2, BASIC, 0, "pni"),
    (V2, BASIC, 9, "ssse3"),
    (V2, BASIC, 13, "cx16"),
    (V2, BASIC, 19, "sse4_1"),
    (V2, BASIC, 20, "sse4_2"),
    (V2, BASIC, 23, "popcnt"),
    (V2, EXTENDED, 0, "lahf_lm"),
    (V3, BASIC, 12, "fma"),
    (V3, BASIC, 22, "movbe"),
    (V3, BASIC, 26, "xsave"),
    (V3, BASIC, 28, "avx"),
    (V3, BASIC, 29, "f16c"),
    (V3, STRUCTURED, 3, "bmi1"),
    (V3, STRUCTURED, 5, "avx2"),
    (V3, STRUCTURED, 8, "bmi2"),
    (V3, EXTENDED, 5, "abm"),
    (V3, STATES, 0, "x87 state"),
    (V3, STATES, 1, "SSE state"),
    (V3, STATES, 2, "AVX state"),
];

/// What each generation has beyond its level.
const EXTRAS: [(&[CpuGeneration], Word, u32, &str); 11] = [
    (CpuGeneration::ALL, BASIC, 1, "pclmulqdq"),
    (CpuGeneration::ALL, BASIC, 25, "aes"),
    (CpuGeneration::ALL, (0x8000_0001, 0, 3), 27, "rdtscp"),
    (&[Westmere, Haswell, Zen3], BASIC, 17, "pcid"),
    (&[Haswell, Zen, Zen3], BASIC, 30, "rdrand"),
    (&[Haswell, Zen, Zen3], STRUCTURED, 0, "fsgsbase"),
    (&[Haswell, Zen3], STRUCTURED, 9, "erms"),
    (&[Haswell, Zen3], STRUCTURED, 10, "invpcid"),
    (&[Zen, Zen3], STRUCTURED, 18, "rdseed"),
    (&[Zen, Zen3], STRUCTURED, 19, "adx"),
    (&[Zen, Zen3], STRUCTURED, 29, "sha_ni"),
];

type Feature = (Word, u32, &'static str);

fn features_of(model: CpuModel, generations: &[CpuGeneration]) -> impl Iterator<Item = Feature> {
    let level = LEVELS.iter().filter(move |it| it.0 <= model);
    let extras = EXTRAS
        .iter()
        .filter(|it| it.0.iter().any(|one| generations.contains(one)));
    let extras = extras.map(|&(_, word, bit, name)| (word, bit, name));
    level
        .map(|&(_, word, bit, name)| (word, bit, name))
        .chain(extras)
}

fn value(entries: &[Entry], (leaf, subleaf, register): Word) -> u32 {
    let found = entries
        .iter()
        .find(|entry| (entry.function, entry.index) == (leaf, subleaf));
    found.map_or(0, |e| [e.eax, e.ebx, e.ecx, e.edx][register])
}

/// Of a physical address.
pub fn address_bits(entries: &[Entry]) -> u32 {
    value(entries, (0x8000_0008, 0, 0)) & 0xff
}

/// Hides what the model lacks. The error lists what this host lacks of the model.
pub fn restrict(
    supported: &[Entry],
    model: CpuModel,
    generation: Option<CpuGeneration>,
) -> Result<Vec<Entry>, String> {
    let mut entries = supported.to_vec();
    if model == CpuModel::Host {
        return Ok(entries);
    }
    let required = || features_of(model, generation.as_slice());
    let absent = required().filter(|(word, bit, _)| value(supported, *word) >> bit & 1 == 0);
    let absent: Vec<_> = absent.map(|feature| feature.2).collect();
    if !absent.is_empty() {
        return Err(absent.join(", "));
    }
    entries.retain(|entry| entry.function != 0xd || (model == V3 && entry.index <= 2));
    for entry in &mut entries {
        let place = (entry.function, entry.index);
        for (word, common) in WORDS.into_iter().filter(|(w, _)| (w.0, w.1) == place) {
            let bits = required().filter(|feature| feature.0 == word);
            let kept = bits.fold(common, |kept, feature| kept | 1 << feature.1);
            *[
                &mut entry.eax,
                &mut entry.ebx,
                &mut entry.ecx,
                &mut entry.edx,
            ][word.2] &= kept;
        }
        if place == (0xd, 0) {
            (entry.ebx, entry.ecx, entry.edx) = (AVX_AREA, AVX_AREA, 0);
        }
    }
    Ok(entries)
}

/// Says what a guest has seen and a host cannot give it.
pub fn shortfall(guest: &[Entry], host: &[Entry]) -> Option<String> {
    let vendor = |entries| [1, 3, 2].map(|register| value(entries, (0, 0, register)));
    if vendor(guest) != vendor(host) {
        let [theirs, ours] = [guest, host].map(|cpu| crate::processor::name(vendor(cpu)));
        return Some(format!(
            "the guest ran on a CPU from {theirs:?}, and this host's is from {ours:?}"
        ));
    }
    let mut names = Vec::new();
    for (word, _) in WORDS {
        let missing = value(guest, word) & !value(host, word);
        for bit in (0..32).filter(|bit| missing >> bit & 1 != 0) {
            let known = features_of(V3, CpuGeneration::ALL).find(|f| (f.0, f.1) == (word, bit));
            let register = ["eax", "ebx", "ecx", "edx"][word.2];
            let unnamed = || format!("CPUID {:#x}.{}:{register}[{bit}]", word.0, word.1);
            names.push(known.map_or_else(unnamed, |feature| feature.2.to_owned()));
        }
    }
    (!names.is_empty()).then(|| format!("this host's CPU lacks {}", names.join(", ")))
}

/// Such a guest keeps time by the TSC, and cannot follow a change of its rate.
pub fn has_invariant_tsc(guest: &[Entry]) -> bool {
    value(guest, POWER) & INVARIANT_TSC != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_everything() -> Vec<Entry> {
        let mut places: Vec<_> = WORDS.iter().map(|(word, _)| (word.0, word.1)).collect();
        places.dedup();
        let entry = |(function, index)| Entry {
            function,
            index,
            eax: !0,
            ebx: !0,
            ecx: !0,
            edx: !0,
            ..Entry::default()
        };
        places.into_iter().map(entry).collect()
    }

    #[test]
    fn a_guest_fits_the_hosts_of_its_level_and_above() {
        let newest = with_everything();
        let [v2, v3] = [V2, V3].map(|model| restrict(&newest, model, None).unwrap());
        assert_eq!((shortfall(&v2, &v3), shortfall(&v3, &newest)), (None, None));
        let lacking = shortfall(&v3, &v2).unwrap();
        assert!(lacking.contains("lacks fma, movbe, xsave, avx, f16c, bmi1, avx2"));
        let lacking = shortfall(&newest, &v3).unwrap();
        assert!(lacking.contains("CPUID 0x7.0:ebx[16]"), "{lacking}");
        assert!(restrict(&v2, V3, None).unwrap_err().contains("avx2"));
        assert!(has_invariant_tsc(&newest) && !has_invariant_tsc(&v3));
    }

    #[test]
    fn a_generation_adds_to_its_level() {
        let of = |generation| restrict(&with_everything(), V3, generation).unwrap();
        let (level, zen, zen3) = (of(None), of(Some(Zen)), of(Some(Zen3)));
        assert_eq!(
            (shortfall(&level, &zen), shortfall(&zen, &zen3)),
            (None, None)
        );
        assert_eq!(
            restrict(&zen, V3, Some(Zen3)).unwrap_err(),
            "pcid, erms, invpcid"
        );
        assert!(
            shortfall(&zen, &level)
                .unwrap()
                .contains("pclmulqdq, aes, rdrand, fsgsbase")
        );
    }

    #[test]
    fn another_vendor_is_named() {
        let intel = Entry {
            ebx: 0x756e_6547,
            edx: 0x4965_6e69,
            ecx: 0x6c65_746e,
            ..Entry::default()
        };
        assert!(shortfall(&[intel], &[]).unwrap().contains("from \"Intel\""));
    }
}
