//! What a directory of tests or benchmarks needs made before it runs.
//!
//! All of it is made outside the testbed, which has no network and compiles slowly.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, debian_script};
use crate::{files, kernel, packages, paths};

/// Every C file of the project compiles without a warning under these.
pub const C_WARNINGS: [&str; 4] = ["-Wall", "-Wextra", "-Wshadow", "-Werror"];
const DEFAULT_BUILD: &str = "gcc -static -pthread";

/// A directory that may hold `packages`, `kernels`, `programs/*.c` and `prepare.sh`.
pub struct Suite {
    pub name: String,
    dir: PathBuf,
}

impl Suite {
    pub fn at(path: &str) -> Self {
        let name = path.rsplit('/').next().unwrap_or(path).to_owned();
        let dir = paths::checkout().join(path);
        Self { name, dir }
    }

    /// The modules of the end-to-end tests.
    pub fn end_to_end() -> Result<Vec<Self>> {
        let mut dirs = files::list(&paths::checkout().join("tests/e2e"))?;
        dirs.retain(|dir| dir.is_dir());
        let suite = |dir: &PathBuf| Self::at(&format!("tests/e2e/{}", files::name(dir)));
        Ok(dirs.iter().map(suite).collect())
    }

    fn list(&self, file: &str, full: bool) -> Result<Vec<String>> {
        let list = self.dir.join(file);
        if !list.exists() {
            return Ok(Vec::new());
        }
        parse_list(&files::read_text(&list)?, full).with_context(|| list.display().to_string())
    }

    fn run_prepare_script(&self, full: bool) -> Result<()> {
        let script = self.dir.join("prepare.sh");
        if !script.exists() {
            return Ok(());
        }
        let out = paths::target("prepared").join(&self.name);
        files::create_dir(&out)?;
        Command::new("bash")
            .arg(&script)
            .current_dir(out)
            .env("RUNXC_FULL", if full { "1" } else { "0" })
            .env("DEBIAN", debian_script())
            .env("RUNXC_CACHE", paths::cache()?)
            .env("RUNXC_KERNEL_SOURCE", kernel::source_tree()?)
            .run()
            .with_context(|| script.display().to_string())
    }

    fn build_programs(&self) -> Result<()> {
        let dir = self.dir.join("programs");
        if !dir.exists() {
            return Ok(());
        }
        let (sources, included): (Vec<_>, Vec<_>) = files::list(&dir)?
            .into_iter()
            .partition(|path| path.extension().is_some_and(|end| end == "c"));
        let newest_included = included.iter().filter_map(|path| modified(path)).max();
        for source in sources {
            let program = paths::target("programs").join(source.file_stem().unwrap_or_default());
            if modified(&program) <= modified(&source).max(newest_included) {
                compile(&source, &program).with_context(|| source.display().to_string())?;
            }
        }
        Ok(())
    }
}

/// Installs the suites' packages, builds their guest programs and kernels, and runs their scripts.
pub fn prepare(suites: &[Suite], full: bool) -> Result<()> {
    let mut wanted = Vec::new();
    for suite in suites {
        wanted.extend(suite.list("packages", full)?);
    }
    packages::install_available(&wanted)?;
    let _lock = files::lock(&paths::target("programs.lock"))?;
    files::create_dir(&paths::target("programs"))?;
    for suite in suites {
        suite.build_programs()?;
        for name in suite.list("kernels", full)? {
            kernel::install(
                &kernel::build(&[name.as_str().into()])?,
                &paths::stage(),
                &name,
            )?;
        }
        suite.run_prepare_script(full)?;
    }
    Ok(())
}

/// Reads lines of `NAME` or `NAME full`.
fn parse_list(text: &str, full: bool) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for line in files::content_lines(text) {
        let (name, when) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let when = when.trim();
        ensure!(
            matches!(when, "" | "full"),
            "{line:?} is neither `NAME` nor `NAME full`"
        );
        if full || when.is_empty() {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}

fn modified(path: &Path) -> Option<std::time::SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}

/// A line `// build: COMPILER FLAGS...` in the source replaces the default.
fn compile(source: &Path, program: &Path) -> Result<()> {
    let text = files::read_text(source)?;
    let build = text.lines().find_map(|line| line.strip_prefix("// build:"));
    let mut words = build.unwrap_or(DEFAULT_BUILD).split_whitespace();
    Command::new(words.next().context("`// build:` names no compiler")?)
        .args(["-O2", "-fanalyzer"])
        .args(C_WARNINGS)
        .arg(source)
        .args(words)
        .arg("-o")
        .arg(program)
        .run()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packages_marked_full_wait_for_a_full_run() {
        let text = "# servers\nnginx\n\nmariadb-server  full # slow\n";
        assert_eq!(parse_list(text, false).unwrap(), ["nginx"]);
        assert_eq!(parse_list(text, true).unwrap(), ["nginx", "mariadb-server"]);
        assert!(parse_list("nginx redis", true).is_err());
    }
}
