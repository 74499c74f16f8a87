//! The patched tree that make sees. A file is rewritten only when its content changes, so
//! make redoes no more than an edit requires.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::command::Run;
use crate::files;

/// Lists the files in which a patched tree may differ from its source.
const RECORD: &str = ".changed-files";

/// New contents by path. `None` removes the file.
pub type Changes = BTreeMap<String, Option<File>>;

#[derive(PartialEq)]
pub struct File {
    pub content: Vec<u8>,
    executable: bool,
}

impl File {
    pub fn read(path: &Path) -> Result<Self> {
        let content = files::read(path)?;
        let executable = fs::metadata(path)?.permissions().mode() & 0o100 != 0;
        Ok(Self {
            content,
            executable,
        })
    }

    pub fn read_if_any(path: &Path) -> Result<Option<Self>> {
        path.exists().then(|| Self::read(path)).transpose()
    }

    /// Replaces the file, and so never writes through a hard link.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mode = if self.executable { 0o755 } else { 0o644 };
        files::write(path, &self.content, mode)
    }
}

/// Makes `tree` equal to `source` with `changes`.
pub fn update(tree: &Path, source: &Path, changes: &Changes) -> Result<()> {
    let record = tree.join(RECORD);
    if !record.exists() {
        link_or_copy(source, tree)?;
    }
    let earlier = fs::read_to_string(&record).unwrap_or_default();
    let current = changes.keys().map(String::as_str);
    let names: BTreeSet<_> = earlier.lines().chain(current).collect();
    // The record comes first, so that the next run repairs an interrupted one.
    let listing = Vec::from_iter(names.iter().copied()).join("\n");
    files::update(&record, listing.as_bytes(), 0o644)?;

    for name in names {
        let original = File::read_if_any(&source.join(name))?;
        let wanted = changes.get(name).unwrap_or(&original);
        let path = tree.join(name);
        if File::read_if_any(&path)? == *wanted {
            continue;
        }
        match wanted {
            Some(file) => file.write(&path)?,
            None => fs::remove_file(&path)
                .with_context(|| format!("cannot remove {}", path.display()))?,
        }
    }
    Ok(())
}

fn link_or_copy(source: &Path, tree: &Path) -> Result<()> {
    let copy = |how| -> Result<Command> {
        files::remove_dir(tree)?;
        files::create_dir(tree)?;
        let mut entries = files::list(source)?;
        entries.retain(|entry| !entry.ends_with(".git"));
        let mut cp = Command::new("cp");
        cp.args(["--recursive", "--no-dereference", how]);
        cp.args(entries).arg(tree);
        Ok(cp)
    };
    // Links fail across file systems, and to another user's files.
    if copy("--link")?.output()?.status.success() {
        return Ok(());
    }
    copy("--reflink=auto")?.run()
}

#[cfg(test)]
pub mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    pub fn tree_of(entries: &[(&str, &str)]) -> tempfile::TempDir {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in entries {
            files::write(&dir.path().join(name), text.as_bytes(), 0o644).unwrap();
        }
        dir
    }

    fn changes(entries: &[(&str, Option<&str>)]) -> Changes {
        let file = |text: &str| File {
            content: text.into(),
            executable: false,
        };
        let entry = |&(name, text): &(&str, Option<&str>)| (name.to_owned(), text.map(file));
        entries.iter().map(entry).collect()
    }

    #[test]
    fn only_what_changed_is_rewritten_and_dropped_changes_are_undone() {
        let source = tree_of(&[("kept", "0"), ("edited", "0"), ("removed", "0")]);
        let scratch = tree_of(&[]);
        let (source, tree) = (source.path(), &scratch.path().join("tree"));
        let read = |dir: &Path, name| fs::read_to_string(dir.join(name)).ok();
        let inode = |name| fs::metadata(tree.join(name)).unwrap().ino();

        let first = changes(&[
            ("kept", Some("1")),
            ("edited", Some("1")),
            ("removed", None),
            ("new/file", Some("1")),
        ]);
        update(tree, source, &first).unwrap();
        assert_eq!(read(tree, "edited").unwrap(), "1");
        assert_eq!(read(tree, "new/file").unwrap(), "1");
        assert_eq!(read(tree, "removed"), None);
        assert_eq!(read(source, "edited").unwrap(), "0");

        let kept = inode("kept");
        update(tree, source, &changes(&[("kept", Some("1"))])).unwrap();
        assert_eq!(inode("kept"), kept);
        assert_eq!(read(tree, "edited").unwrap(), "0");
        assert_eq!(read(tree, "removed").unwrap(), "0");
        assert_eq!(read(tree, "new/file"), None);
    }
}
