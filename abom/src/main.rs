//! The `abom` tool. See docs/abom.md.

mod report;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use abom::scan::{self, Finding};
use anyhow::{Context, Result, ensure};
use clap::Parser;
use report::Report;

/// Shows what X-LibOS's system call patcher would do to a program
#[derive(Parser)]
#[command(name = "abom", version)]
enum Command {
    /// List the system call sites, which of them would be patched once hot, and why not the rest
    Scan {
        /// An ELF file, or a directory to search without following symbolic links
        #[arg(value_name = "FILE|DIR")]
        path: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

fn main() -> ExitCode {
    let Command::Scan { path, json } = Command::parse();
    match run(&path, json) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("abom: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Returns whether everything could be read.
fn run(path: &Path, json: bool) -> Result<bool> {
    let mut report = Report::default();
    if path.is_dir() {
        scan_tree(path, &mut report);
    } else {
        let findings = scan_file(path).with_context(|| path.display().to_string())?;
        report.add(path, findings);
    }
    match report.write(&mut io::BufWriter::new(io::stdout().lock()), json) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(error).context("cannot write the report")
        }
        _ => Ok(report.is_complete()),
    }
}

fn scan_file(path: &Path) -> Result<Vec<Finding>> {
    // Opening a FIFO would wait for a writer.
    ensure!(fs::metadata(path)?.is_file(), "not a regular file");
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    let magic = object::elf::ELFMAG;
    (&file).take(magic.len() as u64).read_to_end(&mut bytes)?;
    if bytes == magic {
        file.read_to_end(&mut bytes)?;
    }
    Ok(scan::scan(&bytes)?)
}

/// Passes over what is not for x86-64, and goes on after what is damaged.
fn scan_tree(dir: &Path, report: &mut Report) {
    let entries = fs::read_dir(dir).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut entries = match entries {
        Ok(entries) => entries,
        Err(error) => return report.fail(dir, &error.into()),
    };
    entries.sort_by_key(fs::DirEntry::file_name);
    for entry in entries {
        let path = entry.path();
        match entry.file_type() {
            Ok(kind) if kind.is_dir() => scan_tree(&path, report),
            Ok(kind) if kind.is_file() => match scan_file(&path) {
                Ok(findings) => report.add(&path, findings),
                Err(error) => match error.downcast_ref() {
                    Some(scan::Error::NotElf | scan::Error::OtherKind) => {}
                    _ => report.fail(&path, &error),
                },
            },
            Ok(_) => {}
            Err(error) => report.fail(&path, &error.into()),
        }
    }
}
