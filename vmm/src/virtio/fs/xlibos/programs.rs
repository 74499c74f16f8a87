//! Requests that put a program or a library into the DAX window, and take it out.

use std::io;

use rustix::fs::OFlags;

use super::{Call, Server};
use crate::dax::{DaxWindow, Extent};
use crate::state::StateError;
use crate::virtio::fs::errno;

impl Server {
    fn dax(&self) -> Option<&DaxWindow> {
        self.coherence.watches.dax.as_deref()
    }

    pub(super) fn unmap(&self, node: u64) {
        if let Some(dax) = self.dax() {
            dax.unmap(node);
        }
    }

    pub(super) fn mapped(&self) -> Vec<(u64, Extent)> {
        self.dax().map_or(Vec::new(), DaxWindow::extents)
    }

    pub(super) fn restore_mapped(&self, extents: Vec<(u64, Extent)>) -> Result<(), StateError> {
        match self.dax() {
            Some(dax) => (dax.restore(extents)).ok_or(StateError::Damaged("the DAX window")),
            None if extents.is_empty() => Ok(()),
            None => Err(StateError::Unfit(
                "the saved guest has a DAX window, and this VM has none".into(),
            )),
        }
    }
}

impl Call<'_, '_> {
    pub(super) fn map(&mut self) -> io::Result<()> {
        let dax = self.server.dax().filter(|dax| dax.takes_files());
        let (dax, node) = (dax.ok_or(errno(libc::EOPNOTSUPP))?, self.request.node);
        // On an overlay, an older descriptor would map the file as it was before a copy-up.
        let inode = self.session.resolve(node)?;
        let file = self.session.host.open(&inode, OFlags::RDONLY)?;
        let size = file.metadata()?.len();
        let extent = dax.map(node, &file, size)?;
        // From here on, the watch tells of a truncation.
        let is_watched = self.server.coherence.watches.status(node).is_some();
        if !is_watched || !file.metadata().is_ok_and(|now| now.len() == size) {
            self.server.unmap(node);
            return Err(errno(libc::ESTALE));
        }
        (self.reply.value, self.reply.extra) = (extent.offset, extent.len);
        Ok(())
    }
}
