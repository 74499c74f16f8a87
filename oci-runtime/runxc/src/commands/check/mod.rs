mod host;

use std::path::Path;

use anyhow::Result;
use runxc_lifecycle::{Kernels, Processor, Settings, check_host};

use self::host::Host;
use super::print;

/// For a bug report, which is public: nothing here names an address or a container.
const REPORTED: [&str; 11] = [
    "proc/version",
    "sys/fs/cgroup/cgroup.controllers",
    "sys/kernel/mm/transparent_hugepage/enabled",
    "sys/devices/system/clocksource/clocksource0/current_clocksource",
    "sys/devices/system/cpu/smt/control",
    "sys/module/kvm_intel/parameters/ept",
    "sys/module/kvm_intel/parameters/enable_apicv",
    "sys/module/kvm_amd/parameters/npt",
    "sys/module/kvm_amd/parameters/avic",
    "sys/kernel/security/lsm",
    "proc/sys/user/max_user_namespaces",
];

/// Prints the facts as it learns them, so that they come with a failure too.
pub fn run(is_for_report: bool) -> Result<()> {
    let host = Host(Path::new("/"));
    if is_for_report {
        report(&host)?;
    }
    let Processor {
        vendor, hypervisor, ..
    } = Processor::of_this_host();
    print(format_args!("CPU vendor: {vendor}"))?;
    match hypervisor {
        Some(name) => print(format_args!("Nested: yes, this host is a VM under {name}"))?,
        None => print("Nested: no")?,
    }
    print(format_args!("Linux: {}", host.release()))?;
    for warning in host.warnings() {
        print(format_args!("Warning: {warning}"))?;
    }
    check_host()?;
    let settings = Settings::load()?;
    let kernel = Kernels::new(&settings)?.find(settings.kernel())?;
    kernel.open()?;
    print(format_args!("Kernel: {}", kernel.folder.display()))?;
    print("This host can run X-Containers.")
}

fn report(host: &Host) -> Result<()> {
    print(format_args!("runxc: {}", env!("CARGO_PKG_VERSION")))?;
    let keys = ["PRETTY_NAME", "model name", "flags", "MemTotal"];
    let facts = ["etc/os-release", "proc/cpuinfo", "proc/meminfo"].map(|path| host.read(path));
    let lines = || facts.iter().flat_map(|text| text.lines());
    for line in keys
        .iter()
        .filter_map(|key| lines().find(|line| line.starts_with(key)))
    {
        print(line)?;
    }
    for (path, text) in REPORTED.map(|path| (path, host.read(path))) {
        if !text.is_empty() {
            print(format_args!("/{path}: {text}"))?;
        }
    }
    Ok(())
}
