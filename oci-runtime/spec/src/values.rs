//! The names and values that annotations and the settings have in common.

pub const ABOM: &str = "io.runxc.abom";
pub const BOOT: &str = "io.runxc.boot";
pub const CPU: &str = "io.runxc.cpu";
pub const DAX: &str = "io.runxc.dax";
pub const KERNEL: &str = "io.runxc.kernel";
pub const MAX_CPUS: &str = "io.runxc.max-cpus";
pub const MAX_MEMORY: &str = "io.runxc.max-memory";
pub const MERGE: &str = "io.runxc.merge-pages";
pub const MODE: &str = "io.runxc.mode";
pub const ROOT: &str = "io.runxc.root";
pub const ROOT_SIZE: &str = "io.runxc.root-size";
pub const SECCOMP: &str = "io.runxc.seccomp";
/// The name of a sysctl follows.
pub const SYSCTL: &str = "io.runxc.sysctl.";
pub const VOLUME_WRITES: &str = "io.runxc.volume-writes";

/// Every annotation that runxc accepts under its prefix, beside the sysctls.
pub const ANNOTATIONS: [&str; 13] = [
    ABOM,
    BOOT,
    CPU,
    DAX,
    KERNEL,
    MAX_CPUS,
    MAX_MEMORY,
    MERGE,
    MODE,
    ROOT,
    ROOT_SIZE,
    SECCOMP,
    VOLUME_WRITES,
];
pub const MODES: [&str; 2] = ["ring0", "ring3"];
pub const ABOM_CHOICES: [&str; 3] = ["on", "off", "eager"];
pub const BOOT_CHOICES: [&str; 2] = ["auto", "cold"];
pub const SECCOMP_CHOICES: [&str; 2] = ["auto", "on"];
pub const MAX_VCPUS: u64 = 64;

/// The sysctl that an annotation names. It cannot lead out of /proc/sys.
pub fn sysctl_name(key: &str) -> Option<&str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    let is_word = |word: &str| !word.is_empty() && word.chars().all(allowed);
    let name = key.strip_prefix(SYSCTL)?;
    name.split(['.', '/']).all(is_word).then_some(name)
}

pub fn is_annotation(key: &str) -> bool {
    ANNOTATIONS.contains(&key) || sysctl_name(key).is_some()
}

pub fn one_of(value: &str, words: &[&str]) -> Result<String, String> {
    match words.contains(&value) {
        true => Ok(value.to_owned()),
        false => Err(format!("{value:?} is none of {}", words.join(", "))),
    }
}

pub fn cpu_name(value: &str) -> Result<String, String> {
    let generations = runxc_vmm::CpuGeneration::ALL.iter().map(|it| it.name());
    one_of(
        value,
        &Vec::from_iter(runxc_vmm::CpuModel::NAMES.into_iter().chain(generations)),
    )
}

pub fn check_kernel_name(text: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=64).contains(&text.len()) && !text.starts_with('.') && text.chars().all(allowed) {
        return Ok(());
    }
    Err(format!(
        "{text:?} is not the name of a kernel, which has 1 to 64 letters, digits and `._-`, and no dot first"
    ))
}

/// Reads a size such as `512m` or `1.5GiB`. The units are binary.
pub fn parse_size(text: &str) -> Option<u64> {
    let lower = text.to_lowercase();
    let digits = lower.trim_end_matches(char::is_alphabetic);
    let unit = lower[digits.len()..]
        .trim_end_matches('b')
        .trim_end_matches('i');
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == unit)?;
    let number = digits
        .trim_end()
        .parse::<f64>()
        .ok()
        .filter(|number| *number >= 0.0)?;
    Some((number * 1024_f64.powi(power as i32)) as u64)
}
