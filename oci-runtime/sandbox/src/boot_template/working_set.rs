//! The file beside a template that lists the pages which its first clone wrote.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use runxc_vmm::WorkingSet;
use serde::{Deserialize, Serialize};

use super::store::{self, Store};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Contents {
    version: u32,
    template_inode: u64,
    runs: WorkingSet,
}

/// Where one template has it.
pub struct WorkingSetFile {
    template: PathBuf,
    template_inode: u64,
}

impl WorkingSetFile {
    pub fn of(template: &File, path: &Path) -> io::Result<Self> {
        Ok(Self {
            template: path.to_owned(),
            template_inode: template.metadata()?.ino(),
        })
    }

    fn path(&self) -> PathBuf {
        self.template.with_extension(store::WORKING_SET)
    }

    /// `None` if it is missing or of no use. The clone then runs without, and writes another.
    pub fn read(&self) -> Option<WorkingSet> {
        let contents: Contents = serde_json::from_slice(&fs::read(self.path()).ok()?).ok()?;
        let is_current =
            (contents.version, contents.template_inode) == (VERSION, self.template_inode);
        is_current.then_some(contents.runs)
    }

    pub fn write(&self, store: &Store, runs: WorkingSet) -> io::Result<()> {
        let (mut draft, path) = (store.draft()?, self.path());
        draft.write_all(&serde_json::to_vec(&Contents {
            version: VERSION,
            template_inode: self.template_inode,
            runs,
        })?)?;
        store::remove_file(&path)?;
        store.publish(&draft, &path)?;
        // It may have been pruned meanwhile.
        match self.template.try_exists()? {
            true => Ok(()),
            false => store::remove_file(&path),
        }
    }
}
