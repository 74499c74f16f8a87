//! From the series to a git repository, and back.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::command::{Run, git_in};
use crate::files;
use crate::recipe::CORE_DIR;
use crate::series::Series;

/// The tag of the commit that holds Linux without the series.
const BASE: &str = "base";

/// Makes the repository `dir`. The patcher's core is linked in, and stays out of the commits.
pub fn import(source: &Path, series: &Series, core: &[PathBuf], dir: &Path) -> Result<()> {
    ensure!(!dir.exists(), "{} exists already", dir.display());
    files::create_dir(dir)?;
    let dir = &dir.canonicalize()?;
    crate::say(format_args!("committing Linux in {}", dir.display()));
    let mut entries = files::list(source)?;
    entries.retain(|entry| !entry.ends_with(".git"));
    let mut copy = Command::new("cp");
    copy.args(["--recursive", "--no-dereference", "--reflink=auto"]);
    copy.args(entries).arg(dir).run()?;

    let git = |args: &[&str]| git_in(dir).args(args).run();
    git(&["init", "--quiet", "--initial-branch=xlibos"])?;
    git(&["-c", "core.compression=1", "add", "--force", "."])?;
    git(&["commit", "--quiet", "--message=Linux"])?;
    git(&["tag", BASE])?;

    let exclude = format!("/{CORE_DIR}/\n");
    files::write(&dir.join(".git/info/exclude"), exclude.as_bytes(), 0o644)?;
    files::create_dir(&dir.join(CORE_DIR))?;
    for file in core {
        symlink(file, dir.join(CORE_DIR).join(files::name(file)))?;
    }
    if series.patches.is_empty() {
        return Ok(());
    }
    git_in(dir)
        .args(["am", "--quiet", "--whitespace=nowarn"])
        .args(series.patches.iter().map(|patch| &patch.path))
        .run()
        .context("mend the patch in that repository, then run `git am --continue` there")
}

/// Replaces the patches and the file `series` in `series_dir` with the commits of `dir`.
pub fn export(dir: &Path, series_dir: &Path) -> Result<()> {
    let is_ours = dir.join(".git").exists();
    ensure!(is_ours, "{} is no git repository", dir.display());
    let dir = &dir.canonicalize()?;
    let git = |args: &[&str]| git_in(dir).args(args).read();
    git(&["rev-parse", "--quiet", "--verify", BASE])
        .with_context(|| format!("tag the commit before the first patch as `{BASE}`"))?;
    let unfinished = |name| dir.join(".git").join(name).exists();
    ensure!(
        !unfinished("rebase-apply") && !unfinished("rebase-merge"),
        "finish the `git am` or `git rebase` in {} first",
        dir.display()
    );
    let edits = git(&["status", "--short", "--untracked-files=no"])?;
    ensure!(edits.is_empty(), "commit these edits first:\n{edits}");

    // Without hashes, counts and a version, a patch changes only when its commit does.
    let out = tempfile::tempdir()?;
    git_in(dir)
        .args(["format-patch", "--quiet", "--zero-commit", "--no-signature"])
        .args(["--abbrev=7", "--no-numbered", BASE, "--output-directory"])
        .arg(out.path())
        .run()?;
    let patches = files::list(out.path())?;
    ensure!(!patches.is_empty(), "there is no commit after `{BASE}`");

    let mut list = String::new();
    for patch in &patches {
        let name = files::name(patch);
        files::update(&series_dir.join(&name), &files::read(patch)?, 0o644)?;
        list += &format!("{name}\n");
    }
    files::update(&series_dir.join("series"), list.as_bytes(), 0o644)?;
    for old in files::list(series_dir)? {
        let name = files::name(&old);
        if name.ends_with(".patch") && !out.path().join(name).exists() {
            fs::remove_file(old)?;
        }
    }
    crate::say(format_args!("the series has {} patches", patches.len()));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::series::tests::edit;
    use crate::tree::tests::tree_of;

    #[test]
    fn the_series_survives_the_round_trip_and_takes_in_new_commits() {
        let source = tree_of(&[("a.c", "one\n"), ("core.c", "")]);
        let first = edit("a.c", "one", "two");
        let patches = tree_of(&[("series", "old.patch\n"), ("old.patch", &first)]);
        let scratch = tree_of(&[]);
        let (source, patches) = (source.path(), patches.path());
        let round_trip = |name| {
            let repository = scratch.path().join(name);
            let series = Series::read(patches).unwrap();
            import(source, &series, &[source.join("core.c")], &repository).unwrap();
            export(&repository, patches).unwrap();
            repository
        };
        let text = || Series::read(patches).unwrap().patches.remove(0).text;

        round_trip("first");
        let exported = text();
        let repository = round_trip("second");
        assert_eq!(text(), exported);
        assert!(repository.join(CORE_DIR).join("core.c").exists());

        fs::write(repository.join("a.c"), "three\n").unwrap();
        assert!(export(&repository, patches).is_err());
        for args in [["add", "--all"], ["commit", "--message=Say three"]] {
            git_in(&repository).args(args).read().unwrap();
        }
        export(&repository, patches).unwrap();
        let list = files::read_text(&patches.join("series")).unwrap();
        assert_eq!(list, "0001-Say-two.patch\n0002-Say-three.patch\n");
        let changes = Series::read(patches).unwrap().apply(source).unwrap();
        assert_eq!(Vec::from_iter(changes.keys()), ["a.c"]);
        assert_eq!(changes["a.c"].as_ref().unwrap().content, b"three\n");
    }
}
