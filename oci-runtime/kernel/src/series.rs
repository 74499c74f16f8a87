//! The patch series, and what it does to a source tree.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::command::{Run, git_in};
use crate::files;
use crate::tree::{Changes, File};

pub struct Series {
    pub patches: Vec<Patch>,
}

pub struct Patch {
    pub name: String,
    pub path: PathBuf,
    pub text: Vec<u8>,
}

impl Series {
    /// Reads `dir/series` and the patches that it lists.
    pub fn read(dir: &Path) -> Result<Self> {
        let list = files::read_text(&dir.join("series"))?;
        let read = |name: &str| {
            let path = dir.join(name);
            let (name, text) = (name.to_owned(), files::read(&path)?);
            Ok(Patch { name, path, text })
        };
        let patches = files::content_lines(&list).map(read);
        let patches = patches.collect::<Result<Vec<_>>>()?;
        for path in files::list(dir)? {
            let name = files::name(&path);
            ensure!(
                !name.ends_with(".patch") || patches.iter().any(|patch| patch.name == name),
                "{} is not listed in the file `series`",
                path.display()
            );
        }
        Ok(Self { patches })
    }

    /// Fails with the name of the first patch that does not apply.
    pub fn check(&self, source: &Path) -> Result<()> {
        self.apply(source).map(drop)
    }

    /// Applies the patches to copies of the files that they touch, with no fuzz.
    pub(crate) fn apply(&self, source: &Path) -> Result<Changes> {
        let scratch = tempfile::tempdir()?;
        let mut touched = BTreeSet::new();
        for patch in &self.patches {
            for name in patch.touched_files()? {
                let original = source.join(&name);
                if touched.insert(name.clone()) && original.exists() {
                    File::read(&original)?.write(&scratch.path().join(name))?;
                }
            }
            git_in(scratch.path())
                .args(["apply", "--whitespace=nowarn"])
                .arg(&patch.path)
                .run()
                .with_context(|| {
                    format!("{} does not apply to {}", patch.name, source.display())
                })?;
        }
        let mut changes = Changes::new();
        for name in touched {
            let file = File::read_if_any(&scratch.path().join(&name))?;
            changes.insert(name, file);
        }
        Ok(changes)
    }
}

impl Patch {
    fn touched_files(&self) -> Result<BTreeSet<String>> {
        let text = String::from_utf8_lossy(&self.text);
        let names: BTreeSet<_> = text
            .lines()
            .filter_map(|line| line.strip_prefix("diff --git a/")?.split_once(" b/"))
            .flat_map(|(old, new)| [old.to_owned(), new.to_owned()])
            .collect();
        let is_inside = |name: &String| {
            let mut parts = Path::new(name).components();
            parts.all(|part| matches!(part, Component::Normal(_)))
        };
        ensure!(
            !names.is_empty() && names.iter().all(is_inside),
            "{} is not a patch to the tree as `git format-patch` writes it",
            self.name
        );
        Ok(names)
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::tree::tests::tree_of;

    /// A patch that replaces the only line of a file.
    pub fn edit(file: &str, old: &str, new: &str) -> String {
        format!(
            "From: A <a@example.org>\nDate: Thu, 1 Jan 2026 00:00:00 +0000\n\
             Subject: [PATCH] Say {new}\n\nWhy.\n---\n\
             diff --git a/{file} b/{file}\n--- a/{file}\n+++ b/{file}\n@@ -1 +1 @@\n-{old}\n+{new}\n"
        )
    }

    fn apply(patches: &[(&str, &str)]) -> Result<Changes> {
        let names: Vec<_> = patches.iter().map(|(name, _)| *name).collect();
        let list = names.join("\n");
        let dir = tree_of(&[patches, &[("series", &list)]].concat());
        let source = tree_of(&[("k/a.c", "one\n")]);
        let changes = Series::read(dir.path())?.apply(source.path());
        assert_eq!(files::read(&source.path().join("k/a.c"))?, b"one\n");
        changes
    }

    #[test]
    fn patches_build_on_each_other_and_may_rename() {
        let rename = "diff --git a/k/a.c b/b.c\nrename from k/a.c\nrename to b.c\n";
        let changes = apply(&[
            ("1.patch", &edit("k/a.c", "one", "two")),
            ("2.patch", rename),
            ("3.patch", &edit("b.c", "two", "three")),
        ])
        .unwrap();
        assert!(changes["k/a.c"].is_none());
        assert_eq!(changes["b.c"].as_ref().unwrap().content, b"three\n");
    }

    #[test]
    fn the_first_patch_that_does_not_apply_is_named() {
        let error = apply(&[
            ("1.patch", &edit("k/a.c", "other", "two")),
            ("2.patch", &edit("k/a.c", "one", "two")),
        ]);
        let error = error.err().unwrap().to_string();
        assert!(error.starts_with("1.patch does not apply"), "{error}");
    }

    #[test]
    fn stray_empty_and_escaping_patches_are_refused() {
        let dir = tree_of(&[("series", ""), ("forgotten.patch", "")]);
        assert!(Series::read(dir.path()).is_err());
        assert!(apply(&[("1.patch", "words\n")]).is_err());
        assert!(apply(&[("1.patch", &edit("../a.c", "one", "two"))]).is_err());
    }
}
