//! The benchmarks. `cargo xtask bench` runs this on a KVM host; see docs/performance.md.

mod abom;
mod chart;
mod contender;
mod cycles;
mod file_work;
mod functions;
mod generators;
mod huge_pages;
mod kernels;
mod many_files;
mod memory;
mod meter;
mod migration;
mod operations;
mod pod;
mod sandboxes;
mod scaling;
mod selection;
mod servers;
mod start;
mod table;

use std::fs;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use runxc_tests::{checkout, json};
use selection::Selection;
use table::Table;

type Benchmark = fn(&Selection) -> Vec<Table>;

const BENCHMARKS: [(&str, Benchmark); 15] = [
    ("syscalls", operations::system_calls),
    ("abom", abom::run),
    ("servers", servers::run),
    ("scaling", scaling::run),
    ("files", operations::files),
    ("many-files", many_files::run),
    ("start", start::run),
    ("memory", memory::idle),
    ("density", memory::density),
    ("huge-pages", huge_pages::run),
    ("kernels", kernels::run),
    ("functions", functions::run),
    ("sandboxes", sandboxes::run),
    ("migration", migration::run),
    ("pod", pod::run),
];

fn main() -> ExitCode {
    match perform() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn perform() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [verb, names, rows, contenders] = &args[..] else {
        bail!("run this through `cargo xtask bench`");
    };
    let selection = Selection::new(rows, contenders)?;
    let mut chosen = BENCHMARKS.to_vec();
    let (wanted, known) = (
        Vec::from_iter(names.split_whitespace()),
        BENCHMARKS.map(|it| it.0),
    );
    if let Some(name) = wanted.iter().find(|name| !known.contains(name)) {
        bail!("{name:?} is not one of {}", known.join(", "));
    }
    chosen.retain(|(name, _)| wanted.is_empty() || wanted.contains(name));
    if verb == "check" {
        return Ok(());
    }

    let method = meter::method()?;
    println!("{method}\n");
    let mut reported = 0;
    for (name, benchmark) in chosen {
        let mut tables = benchmark(&selection);
        tables.retain(|table| !table.is_empty());
        if !tables.is_empty() {
            report(name, &method, &tables)?;
            reported += 1;
        }
    }
    ensure!(selection.failures() == 0, "some measurements failed");
    ensure!(reported > 0, "nothing matches that selection");
    Ok(())
}

/// Prints the tables, and writes them to target/bench with a chart of the first.
fn report(name: &str, method: &str, tables: &[Table]) -> Result<()> {
    let text: String = tables.iter().map(|table| format!("{table}\n")).collect();
    print!("{text}");
    let data: Vec<_> = tables.iter().map(Table::json).collect();
    let data = json!({"version": 1, "method": method, "tables": data});
    for (extension, content) in [
        ("md", format!("{method}\n\n{text}")),
        ("json", format!("{data:#}\n")),
        ("svg", chart::svg(&tables[0])),
    ] {
        let path = checkout().join(format!("target/bench/{name}.{extension}"));
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
