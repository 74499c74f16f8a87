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
    names: Vec<String>,
}

pub fn run(options: &Options) -> Result<u8> {
    build::stage()?;
    let program = paths::stage().join("bin/runxc-benches");
    let names = options.names.join(" ");
    let [rows, contenders] =
        [&options.rows, &options.contenders].map(|it| it.as_deref().unwrap_or(""));
    Command::new(&program)
        .args(["check", &names, rows, contenders])
        .run()?;

    build::release(&paths::stage())?;
    let wants = |name: &str| names.is_empty() || options.names.iter().any(|it| it == name);
    let needs_workloads = ["abom", "servers", "scaling", "kernels"]
        .into_iter()
        .any(wants);
    let mut suites = vec![Suite::at("benches"), Suite::at("tests")];
    suites.extend(needs_workloads.then(|| Suite::at("tests/e2e/workloads")));
    suite::prepare(&suites, wants("abom"))?;
    if wants("kernels") {
        suite::prepare(&[Suite::at("tests/e2e/kernels")], true)?;
    }
    // Made by root, it could not be removed by the user.
    files::create_dir(&paths::target("bench"))?;

    // Time under emulation means nothing.
    let count_instructions = options.count_instructions || host::is_emulated()?;
    let run = |names: &str| {
        let words = ["run", names, rows, contenders].map(Into::into);
        let second_cpu = (names == "scaling").then(|| "RUNXC_TESTBED_COUNTED_CPUS=2".into());
        host::run(&host::Job {
            count_instructions,
            command: [&[program.clone().into()][..], &words].concat(),
            variables: Vec::from_iter(second_cpu),
        })
    };
    let status = run(&names)?;
    // A second CPU would change what the others count, so this one has a testbed of its own.
    let is_asked = wants("scaling") && (!names.is_empty() || [rows, contenders] == ["", ""]);
    let is_left = is_asked && count_instructions && names != "scaling";
    Ok(status.max(if is_left { run("scaling")? } else { 0 }))
}
