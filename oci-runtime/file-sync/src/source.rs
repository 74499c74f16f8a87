//! The side that has the files.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::messages::{Change, Inode, Item, Kind};
use crate::model::{Model, NodeId, Send};
use crate::pieces;
use crate::tree::{Found, Tree, at};
use crate::watcher::{Look, Watcher};

/// A file that has changed this lately can change again and keep its time.
const SETTLING: Duration = Duration::from_secs(2);

pub struct Source {
    tree: Tree,
    model: Model,
    watcher: Watcher,
    /// Without directories.
    copies: HashMap<Inode, NodeId>,
    /// Those with several names. A write through one that is gone raises no event for the others.
    linked: BTreeSet<NodeId>,
}

impl Source {
    pub fn open(top: &Path) -> io::Result<Self> {
        Ok(Self {
            tree: Tree::open(top)?,
            model: Model::default(),
            watcher: Watcher::new(),
            copies: HashMap::new(),
            linked: BTreeSet::new(),
        })
    }

    /// Give it the target's whole list before the first pass.
    pub fn learn(&mut self, item: Item) {
        self.model.learn(item);
    }

    /// How many more bytes of data it has than the target.
    pub fn growth(&self, mut on_progress: impl FnMut() -> io::Result<()>) -> io::Result<u64> {
        let (mut seen, mut own) = (HashSet::new(), 0_u64);
        self.tree.walk(|_, found| {
            if found.about.is_file() && seen.insert(found.inode()) {
                own += found.about.len().min(found.about.blocks() * 512);
            }
            on_progress()
        })?;
        let pieces = self
            .model
            .nodes
            .iter()
            .flat_map(|node| node.pieces.values());
        Ok(own.saturating_sub(pieces.map(|piece| u64::from(piece.0)).sum()))
    }

    /// Fails unless the target has each of the files, with the same contents. It ends the source.
    pub fn compare(mut self, mut on_progress: impl FnMut() -> io::Result<()>) -> io::Result<()> {
        self.pass(&mut |change| match change {
            Change::Make(..) | Change::Open(_) => {
                Err(io::Error::other("it is not the same on both hosts"))
            }
            _ => on_progress(),
        })
    }

    /// Sends what has changed since the last pass.
    pub fn pass(&mut self, send: Send) -> io::Result<()> {
        let mut changes = self.watcher.changes();
        for first in self
            .linked
            .iter()
            .flat_map(|&id| self.model.nodes[id].names.first())
        {
            changes.entry(first.clone()).or_insert(Look::Below);
        }
        let mut pending = Vec::from_iter(changes.into_iter().rev());
        // They go last, so that a file which was renamed is linked, and not sent again.
        let mut gone = BTreeSet::new();
        while let Some((path, look)) = pending.pop() {
            match self
                .update(&path, look, &mut pending, send)
                .map_err(at(&path))?
            {
                true => gone.remove(&path),
                false => gone.insert(path),
            };
        }
        gone.iter()
            .try_for_each(|path| self.model.remove(path, send))?;
        while let Some(&id) = self.model.changed.first() {
            self.model.rejoin(id, send)?;
        }
        for path in std::mem::take(&mut self.model.disturbed) {
            let id = self
                .model
                .at(&path)
                .filter(|&id| self.model.nodes[id].kind == Kind::Directory);
            if let Some((id, found)) = id.zip(self.tree.find(&path)?.filter(|it| it.about.is_dir()))
            {
                self.describe(id, &found, send).map_err(at(&path))?;
            }
        }
        send(Change::Flush)
    }

    /// False if the source has no such name.
    fn update(
        &mut self,
        path: &Path,
        look: Look,
        pending: &mut Vec<(PathBuf, Look)>,
        send: Send,
    ) -> io::Result<bool> {
        send(Change::Nothing)?;
        let is_directory = |id: NodeId| self.model.nodes[id].kind == Kind::Directory;
        // A directory that is new is looked at whole, in this pass or the next.
        let has_parent = path
            .parent()
            .is_none_or(|parent| self.model.at(parent).is_some_and(is_directory));
        let Some(found) = self.tree.find(path)?.filter(|_| has_parent) else {
            return Ok(false);
        };
        let kind = found.kind()?;
        if kind == Kind::Device {
            return Ok(self
                .model
                .at(path)
                .is_some_and(|id| self.model.nodes[id].kind == kind));
        }
        let id = self.counterpart(path, &found, kind.clone(), send)?;
        let is_new = self.model.nodes[id].original.replace(found.inode()) != Some(found.inode());
        if kind == Kind::Directory {
            if is_new || look != Look::Itself {
                self.watcher.watch(path, &found);
                let mut inside =
                    BTreeSet::from_iter(found.names()?.iter().map(|name| path.join(name)));
                inside.extend(
                    self.model
                        .below(path)
                        .filter(|name| name.parent() == Some(path))
                        .cloned(),
                );
                pending.extend(inside.into_iter().rev().map(|name| (name, Look::Below)));
            }
            self.model.disturbed.insert(path.into());
            return Ok(true);
        }
        if path.parent().is_none() {
            self.watcher.watch(path, &found);
        }
        self.copies.insert(found.inode(), id);
        self.linked.extend((found.about.nlink() > 1).then_some(id));
        let stamp = (found.about.ctime(), found.about.ctime_nsec());
        if is_new || look != Look::Below || self.model.nodes[id].stamp != Some(stamp) {
            let settled = SystemTime::now()
                .duration_since(UNIX_EPOCH + SETTLING)
                .unwrap_or_default();
            self.model.nodes[id].stamp = Some(stamp).filter(|it| it.0 < settled.as_secs() as i64);
            if kind == Kind::File {
                self.copy(id, &found, send)?;
            }
            self.describe(id, &found, send)?;
        }
        Ok(true)
    }

    /// Gives the target a file of this kind at this path, with as much as it has of the contents.
    fn counterpart(
        &mut self,
        path: &Path,
        found: &Found,
        kind: Kind,
        send: Send,
    ) -> io::Result<NodeId> {
        let (there, nodes) = (self.model.at(path), &self.model.nodes);
        let copy = self.copies.get(&found.inode()).copied().filter(|&id| {
            let (node, survives) = (&nodes[id], |name: &PathBuf| {
                name == path || !name.starts_with(path)
            });
            node.kind == kind
                && node.original == Some(found.inode())
                && node.names.iter().any(survives)
        });
        let is_free = |id: &NodeId| {
            nodes[*id].kind == kind
                && (nodes[*id].original.is_none() || nodes[*id].names.len() == 1)
        };
        match (copy, there.filter(is_free)) {
            (Some(id), _) if there == copy => Ok(id),
            (Some(id), _) => self.model.link(path, id, send).map(|()| id),
            (None, Some(id)) => Ok(id),
            (None, None) => self.model.make(path, kind, send),
        }
    }

    fn copy(&mut self, id: NodeId, found: &Found, send: Send) -> io::Result<()> {
        let (node, size) = (&mut self.model.nodes[id], found.about.len());
        let (old, mut open) = (
            std::mem::take(&mut node.pieces),
            Some(Change::Open(node.names[0].clone().into())),
        );
        let mut change = |change| match change {
            Change::Nothing => send(change),
            _ => open
                .take()
                .into_iter()
                .chain([change])
                .try_for_each(&mut *send),
        };
        if std::mem::replace(&mut node.size, size) != size {
            change(Change::Resize(size))?;
        }
        let hole = |start: u64, end: u64| {
            let last = old.range(..end).next_back();
            let had_data = start < end
                && last
                    .is_some_and(|(offset, piece)| offset.saturating_add(piece.0.into()) > start);
            had_data.then_some(Change::MakeHole { start, end })
        };
        let mut reached = 0;
        pieces::read(found, |offset, piece, bytes| {
            hole(reached, offset).map_or(Ok(()), &mut change)?;
            reached = offset + bytes.len() as u64;
            node.pieces.insert(offset, piece);
            change(match old.get(&offset) == Some(&piece) {
                true => Change::Nothing,
                false => Change::Write(offset, bytes.into()),
            })
        })?;
        hole(reached, size).map_or(Ok(()), change)?;
        if open.is_none() {
            node.attributes = None;
        }
        Ok(())
    }

    fn describe(&mut self, id: NodeId, found: &Found, send: Send) -> io::Result<()> {
        let (node, attributes) = (&mut self.model.nodes[id], found.attributes()?);
        if node.attributes.as_ref() != Some(&attributes) {
            node.attributes = Some(attributes.clone());
            send(Change::Describe(node.names[0].clone().into(), attributes))?;
            self.model
                .changed
                .extend((node.names.len() > 1).then_some(id));
        }
        Ok(())
    }
}
