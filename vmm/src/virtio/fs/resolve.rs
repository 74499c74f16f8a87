//! Finds a node's file on the host. No table is locked while the host is asked.

use std::io;

use virtiofsd::filesystem::FileSystem;
use virtiofsd::fuse::Attr;

use super::nobody;
use super::nodes::{Nodes, stale};
use super::session::Session;

/// A node that keeps its descriptor while this lasts. Drop it with the tables unlocked.
pub struct Pinned<'a> {
    session: &'a Session,
    id: u64,
    /// virtiofsd's number.
    pub inode: u64,
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        self.session.tables().nodes.unpin(self.id);
    }
}

impl Session {
    pub fn resolve(&self, id: u64) -> io::Result<Pinned<'_>> {
        let mut tables = self.tables();
        let (anchor, mut below) = tables.nodes.way_to(id)?;
        let mut at = self.pin(&mut tables.nodes, anchor)?;
        drop(tables);
        while let Some(child) = below.pop() {
            let (_, name) = self.tables().nodes.place_of(child).ok_or_else(stale)?;
            let entry = match self.backend.lookup(nobody(), at.inode, &name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(stale()),
                entry => entry?,
            };
            let mut tables = self.tables();
            let next = (tables.nodes.revive(child, &entry))
                .and_then(|()| self.pin(&mut tables.nodes, child));
            drop(tables);
            at = next?;
        }
        Ok(at)
    }

    fn pin(&self, nodes: &mut Nodes, id: u64) -> io::Result<Pinned<'_>> {
        nodes.pin(id).map(|inode| Pinned {
            session: self,
            id,
            inode,
        })
    }

    /// A node's attributes, or `None` if its name on the host has just been found to lead elsewhere.
    pub fn verify(&self, node: &Pinned) -> io::Result<Option<Attr>> {
        let place = self.tables().nodes.place_of(node.id);
        let Some((Ok(directory), name)) = place.map(|(parent, name)| (self.resolve(parent), name))
        else {
            return Ok(Some(self.backend.getattr(nobody(), node.inode, None)?.0));
        };
        if let Ok(entry) = self.backend.lookup(nobody(), directory.inode, &name) {
            self.backend.forget(nobody(), entry.inode, 1);
            if entry.inode == node.inode {
                return Ok(Some(entry.attr));
            }
        }
        self.tables().nodes.lose_name(node.id);
        Ok(None)
    }
}
