//! `cargo xtask bench`: prepares the benchmarks of benches/, and runs them on a KVM host.

use std::process::Command;

use anyhow::Result;

use crate::command::Run;
use crate::suite::{self, Suite};
use crate::{build, files, host, paths};

#[derive(clap::Args)]
pub struct Options {
    /// Count instructions in the testbed, even if this machine could measure time
    #[arg(long)]
    count_instructions: bool,
    /// Measure only the rows whose names contain this
    #[arg(long, value_name = "TEXT")]
    rows: Option<String>,
    /// Measure only these, such as `ring0,ring3,runc`
    #[arg(long, value_name = "LIST")]
    contenders: Option<String>,
    /// syscalls, abom, servers, scaling, files, many-files, start, memory, density, huge-pages, kernels,
    /// functions, sandboxes, migration or pod; all if there is none
    name: Option<String>,
}

pub fn run(options: &Options) -> Result<u8> {
    build::stage()?;
    let program = paths::stage().join("bin/runxc-benches");
    let selection = [&options.name, &options.rows, &options.contenders];
    let selection = selection.map(|choice| choice.as_deref().unwrap_or(""));
    Command::new(&program).arg("check").args(selection).run()?;

    build::release(&paths::stage())?;
    let needs_workloads = matches!(
        selection[0],
        "" | "abom" | "servers" | "scaling" | "kernels"
    );
    let mut suites = vec![Suite::at("benches"), Suite::at("tests")];
    suites.extend(needs_workloads.then(|| Suite::at("tests/e2e/workloads")));
    suite::prepare(&suites, matches!(selection[0], "" | "abom"))?;
    if matches!(selection[0], "" | "kernels") {
        suite::prepare(&[Suite::at("tests/e2e/kernels")], true)?;
    }
    // Made by root, it could not be removed by the user.
    files::create_dir(&paths::target("bench"))?;

    // Time under emulation means nothing.
    let count_instructions = options.count_instructions || host::is_emulated()?;
    let run = |name: &str| {
        let words = ["run", name, selection[1], selection[2]].map(Into::into);
        let second_cpu = (name == "scaling").then(|| "RUNXC_TESTBED_COUNTED_CPUS=2".into());
        host::run(&host::Job {
            count_instructions,
            command: [&[program.clone().into()][..], &words].concat(),
            variables: Vec::from_iter(second_cpu),
        })
    };
    let status = run(selection[0])?;
    // A second CPU would change what the others count, so this one has a testbed of its own.
    match count_instructions && selection == ["", "", ""] {
        true => Ok(status.max(run("scaling")?)),
        false => Ok(status),
    }
}
