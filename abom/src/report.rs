//! What `abom scan` prints.

use std::io::{self, Write};
use std::path::Path;

use abom::scan::Finding;
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Report {
    files: Vec<File>,
    errors: Vec<Failure>,
    sites: usize,
    patchable: usize,
}

#[derive(Serialize)]
struct File {
    path: String,
    sites: Vec<Finding>,
}

#[derive(Serialize)]
struct Failure {
    path: String,
    error: String,
}

impl Report {
    pub fn add(&mut self, path: &Path, sites: Vec<Finding>) {
        self.sites += sites.len();
        self.patchable += sites.iter().filter(|site| site.patchable).count();
        let path = path.display().to_string();
        self.files.push(File { path, sites });
    }

    pub fn fail(&mut self, path: &Path, error: &anyhow::Error) {
        let (path, error) = (path.display().to_string(), format!("{error:#}"));
        eprintln!("abom: {}: {error}", printable(&path));
        self.errors.push(Failure { path, error });
    }

    pub fn is_complete(&self) -> bool {
        self.errors.is_empty()
    }

    pub fn write(&self, out: &mut impl Write, json: bool) -> io::Result<()> {
        if json {
            serde_json::to_writer(&mut *out, self)?;
            writeln!(out)?;
        } else {
            self.write_text(out)?;
        }
        out.flush()
    }

    fn write_text(&self, out: &mut impl Write) -> io::Result<()> {
        for file in self.files.iter().filter(|file| !file.sites.is_empty()) {
            writeln!(out, "{}", printable(&file.path))?;
            for site in &file.sites {
                let number = site.number.map_or("?".into(), |number| number.to_string());
                write!(out, "  {:#010x}  call {number:<4} ", site.address)?;
                match (site.reason, &site.instruction) {
                    (None, _) => writeln!(out, "patchable")?,
                    (Some(reason), None) => writeln!(out, "left alone: {reason}")?,
                    (Some(reason), Some(text)) => writeln!(out, "left alone: {reason}: {text}")?,
                }
            }
        }
        let (files, sites, patchable) = (self.files.len(), self.sites, self.patchable);
        let plural = if files == 1 { "" } else { "s" };
        writeln!(
            out,
            "{patchable} of {sites} sites patchable, in {files} file{plural}"
        )
    }
}

/// File names come from images, and must not steer the terminal.
fn printable(path: &str) -> String {
    path.replace(char::is_control, "\u{fffd}")
}
