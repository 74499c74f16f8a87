use anyhow::Result;
use runxc_lifecycle::{Kernels, Processor, Settings, check_host};

use super::print;

/// Prints the facts as it learns them, so that they come with a failure too.
pub fn run() -> Result<()> {
    let Processor {
        vendor, hypervisor, ..
    } = Processor::of_this_host();
    print(format_args!("CPU vendor: {vendor}"))?;
    match hypervisor {
        Some(name) => print(format_args!("Nested: yes, this host is a VM under {name}"))?,
        None => print("Nested: no")?,
    }
    check_host()?;
    let settings = Settings::load()?;
    let kernel = Kernels::new(&settings)?.find(settings.kernel())?;
    kernel.open()?;
    print(format_args!("Kernel: {}", kernel.folder.display()))?;
    print("This host can run X-Containers.")
}
