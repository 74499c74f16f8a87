//! The validation suite of the OCI's runtime-tools, which prepare.sh builds.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use runxc_tests::{Output, Run, Runtime, TIME_LIMIT, checkout, on_both, prepared};

on_both!(
    #[ignore = "long"]
    only_the_documented_programs_fail
);

/// A program passes if it exits with 0 and no check fails. Those for hooks have no checks, and
/// report a failure only as a diagnostic.
fn passes(output: &Output) -> bool {
    let has = |start| output.stdout.lines().any(|line| line.starts_with(start));
    let is_silent = has("1..0") && !output.stdout.contains("\"error\"");
    output.status == 0 && !has("not ok ") && (has("ok ") || is_silent)
}

/// The names in the table of docs/compatibility.md, whose rows are `| programs | runxc | runc | why |`.
fn documented_failures(runtime: Runtime) -> BTreeSet<String> {
    let page = fs::read_to_string(checkout().join("docs/compatibility.md")).unwrap();
    let (_, section) = page.split_once("## OCI validation suite").unwrap();
    let column = if runtime == Runtime::Runxc { 2 } else { 3 };
    let rows = section
        .lines()
        .map(|line| line.split('|').collect::<Vec<_>>());
    let may_fail = |cell: &&str| matches!(cell.trim(), "fails" | "varies");
    let failing = rows.filter(|cells| cells.get(column).is_some_and(may_fail));
    let names = failing.flat_map(|cells| cells[1].split('`').skip(1).step_by(2));
    names.map(String::from).collect()
}

fn only_the_documented_programs_fail(runtime: Runtime) {
    let suite = prepared("container");
    let (mut total, mut failed) = (0, BTreeSet::new());
    let documented = documented_failures(runtime);
    for program in fs::read_dir(suite.join("validation")).unwrap() {
        let program = program.unwrap();
        let name = program.file_name().into_string().unwrap();
        let mut command = Command::new(program.path());
        command.current_dir(&suite).env("RUNTIME", runtime.name());
        let output = command.run_within(5 * TIME_LIMIT);
        total += 1;
        println!(
            "{name} {}",
            if passes(&output) { "passes" } else { "fails" }
        );
        if !passes(&output) {
            if !documented.contains(&name) {
                let checks = output.stdout.lines().filter(|l| l.starts_with("not ok "));
                eprintln!("{output}{}", checks.collect::<Vec<_>>().join("\n"));
            }
            failed.insert(name);
        }
    }
    println!(
        "{}: {} of {total} pass",
        runtime.name(),
        total - failed.len()
    );
    // Some of the documented failures depend on the host, such as those for cgroup v2.
    let unexpected: Vec<_> = failed.difference(&documented).collect();
    assert!(unexpected.is_empty(), "{unexpected:?}");
    assert_eq!(total, 58);
    let least = if runtime == Runtime::Runxc { 23 } else { 25 };
    assert!(total - failed.len() >= least, "{failed:?}");
}
