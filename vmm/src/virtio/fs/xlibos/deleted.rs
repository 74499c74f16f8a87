//! Deleted files that the guest has open. No name leads to them, so a snapshot holds their contents,
//! and each restored guest gets a nameless copy.

use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use virtiofsd::filesystem::SetattrValid as Valid;
use virtiofsd::fuse::{Attr, SetattrIn};
use virtiofsd::soft_idmap::Id;

use super::Server;
use crate::memory;
use crate::state::StateError;
use crate::sync::lock;
use crate::virtio::fs::host::Descriptor;
use crate::virtio::fs::nodes::stale;
use crate::virtio::fs::resolve::Pinned;

/// The thread that saves a VM may open no file, so a file thread does when the VM pauses.
#[derive(Default)]
pub enum Survey {
    #[default]
    Outdated,
    Wanted,
    Done(Vec<(u64, Descriptor, Attr)>),
}

#[derive(Serialize, Deserialize)]
pub struct DeletedFile {
    pub node: u64,
    directory: u64,
    mode: u32,
    owner: (u32, u32),
    modified: (u64, u32),
    #[serde(with = "serde_bytes")]
    contents: Vec<u8>,
}

impl Server {
    fn nameless(&self) -> Vec<u64> {
        let holds = lock(&self.holds);
        let tables = self.requests.session.tables();
        let is_nameless = |node: &u64| !tables.nodes.has_place(*node);
        holds.keys().copied().filter(is_nameless).collect()
    }

    /// Asks for a survey if a snapshot would need one. Says whether it is still to come.
    pub fn await_survey(&self) -> bool {
        let (has_any, mut survey) = (!self.nameless().is_empty(), lock(&self.survey));
        if has_any && matches!(*survey, Survey::Outdated) {
            *survey = Survey::Wanted;
        }
        matches!(*survey, Survey::Wanted)
    }

    pub(super) fn is_survey_wanted(&self) -> bool {
        matches!(*lock(&self.survey), Survey::Wanted)
    }

    pub(super) fn survey(&self) {
        let session = &self.requests.session;
        let open = |node| {
            let inode = session.resolve(node).ok()?;
            // A copy of one that has another name would part from it.
            let attr = inode.attr().ok().filter(|attr| attr.nlink == 0)?;
            Some((node, session.host.open(&inode, OFlags::RDONLY).ok()?, attr))
        };
        let found = self.nameless().into_iter().filter_map(open).collect();
        *lock(&self.survey) = Survey::Done(found);
    }

    pub(super) fn save_deleted(&self) -> Result<Vec<DeletedFile>, StateError> {
        let Survey::Done(files) = &*lock(&self.survey) else {
            return Ok(Vec::new());
        };
        // Well within what the whole state may take.
        let limit = (2 << 20) + memory::size(&self.coherence.page.memory) / 128;
        let sizes = files.iter().map(|(.., attr)| attr.size);
        if sizes.fold(0, u64::saturating_add) > limit {
            return Err(StateError::Unavailable(format!(
                "the guest has deleted files open that are larger than the {} MiB which its \
                 snapshot can hold; put such files in a tmpfs",
                limit >> 20
            )));
        }
        let save = |(node, file, attr): &(u64, Descriptor, Attr)| {
            let mut contents = vec![0; attr.size as usize];
            file.read_exact_at(&mut contents, 0)?;
            let directory = self.requests.session.tables().nodes.last_directory(*node);
            io::Result::Ok(DeletedFile {
                node: *node,
                directory: directory.ok_or_else(stale)?,
                mode: attr.mode,
                owner: (attr.uid.into_inner(), attr.gid.into_inner()),
                modified: (attr.mtime, attr.mtimensec),
                contents,
            })
        };
        let saved = files.iter().map(save).collect::<Result<_, _>>();
        saved.map_err(|error| {
            StateError::Unavailable(format!("cannot read a deleted file of the guest: {error}"))
        })
    }

    pub(super) fn restore_deleted(&self, saved: &DeletedFile) -> Result<Pinned<'_>, StateError> {
        let session = &self.requests.session;
        let copy = || {
            let (directory, host) = (session.resolve(saved.directory)?, &session.host);
            let file = host.create(&directory, None, OFlags::RDWR, Mode::RUSR | Mode::WUSR)?;
            (&*file).write_all(&saved.contents)?;
            let (inode, attr) = host.hold(&file)?;
            let to = SetattrIn {
                mode: saved.mode,
                uid: saved.owner.0.into(),
                gid: saved.owner.1.into(),
                mtime: saved.modified.0,
                mtimensec: saved.modified.1,
                ..SetattrIn::default()
            };
            host.change(&inode, Some(&file), &to, Valid::MODE | Valid::MTIME)?;
            host.change(&inode, Some(&file), &to, Valid::UID | Valid::GID)?;
            let mut tables = session.tables();
            tables.nodes.revive(saved.node, inode, &attr)?;
            tables.nodes.get(saved.node)?.last_parent = saved.directory;
            session.pin(&mut tables.nodes, saved.node)
        };
        copy().map_err(|error| {
            let path = session
                .tables()
                .nodes
                .path(saved.directory)
                .unwrap_or_default();
            StateError::Unavailable(format!(
                "cannot make the guest's deleted file in {path:?} again: {error}"
            ))
        })
    }
}
