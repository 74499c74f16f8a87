//! Finds a node's file on the host. No table is locked while the host is asked.

use std::io;
use std::ops::Deref;
use std::sync::Arc;

use virtiofsd::fuse::Attr;

use super::host::Inode;
use super::nodes::{Nodes, stale};
use super::session::Session;

/// A node that keeps its descriptor while this lasts. Drop it with the tables unlocked.
pub struct Pinned<'a> {
    session: &'a Session,
    pub id: u64,
    inode: Arc<Inode>,
}

impl Deref for Pinned<'_> {
    type Target = Inode;

    fn deref(&self) -> &Inode {
        &self.inode
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        self.session.tables().nodes.unpin(self.id);
    }
}

impl Session {
    pub fn resolve(&self, id: u64) -> io::Result<Pinned<'_>> {
        let mut tables = self.tables();
        if let Ok(live) = self.pin(&mut tables.nodes, id) {
            return Ok(live);
        }
        let (anchor, mut below) = tables.nodes.way_to(id)?;
        let mut at = self.pin(&mut tables.nodes, anchor)?;
        drop(tables);
        while let Some(child) = below.pop() {
            let (_, name) = self.tables().nodes.place_of(child).ok_or_else(stale)?;
            let (inode, attr) = match self.host.lookup(&at, &name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(stale()),
                found => found?,
            };
            let mut tables = self.tables();
            let next = (tables.nodes.revive(child, inode, &attr))
                .and_then(|()| self.pin(&mut tables.nodes, child));
            drop(tables);
            at = next?;
        }
        Ok(at)
    }

    pub fn pin(&self, nodes: &mut Nodes, id: u64) -> io::Result<Pinned<'_>> {
        nodes.pin(id).map(|inode| Pinned {
            session: self,
            id,
            inode,
        })
    }

    /// Whether the file still has its name in that directory, as far as has been heard.
    pub fn keeps_name(&self, directory: u64, file: &Inode) -> bool {
        !file.is_mount_root && self.watches.is_untouched(directory)
    }

    /// A node's attributes, or `None` if its name on the host has just been found to lead elsewhere.
    pub fn verify(&self, node: &Pinned) -> io::Result<Option<Attr>> {
        let place = self.tables().nodes.place_of(node.id);
        let place = place.filter(|(parent, _)| !self.keeps_name(*parent, node));
        let Some((Ok(directory), name)) = place.map(|(parent, name)| (self.resolve(parent), name))
        else {
            return node.attr().map(Some);
        };
        let attr = directory.attr_of(&name, node);
        if attr.is_none() {
            self.tables().nodes.lose_name(node.id);
        }
        Ok(attr)
    }
}
