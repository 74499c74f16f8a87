//! Answers for a file's attributes with one `statx`, and neither a descriptor nor a watch.
//!
//! A walk of more files than the VM has watches would end each before its next use. So once they are
//! short, the guest asks each time, which the request port makes cheap.

use std::ffi::CStr;
use std::io;

use super::describe::{flag, is_recent};
use super::wire::{self, ask, is};
use super::{Call, Route};
use crate::virtio::fs::component;
use crate::virtio::fs::host::PlainFile;

/// A watch costs about as much as these. A file gets one after them, if there is room by then.
const GLANCES_PER_WATCH: u8 = 3;

impl Call<'_, '_> {
    fn may_glance(&self) -> bool {
        self.route == Route::Port && self.request.has(ask::MAY_GLANCE)
    }

    /// Whether the guest should not look ahead.
    pub(super) fn is_crowded(&self) -> bool {
        self.may_glance() && self.session.watches.is_crowded()
    }

    fn wants_glance(&self, node: Option<u64>) -> bool {
        let Some(node) = node else {
            return self.is_crowded();
        };
        let glances = self.session.tables().nodes.glances_at(node);
        let is_early = |count| (1..GLANCES_PER_WATCH).contains(&count);
        glances.is_some_and(|count| is_early(count) || self.is_crowded())
            && self.session.watches.status(node).is_none()
    }

    /// None if the name must be looked up as usual.
    pub(super) fn glance_at_name(&self, name: &CStr) -> io::Result<Option<wire::Attr>> {
        let (session, parent) = (self.session, self.request.node);
        let known = || session.tables().nodes.named(parent, name);
        if !self.may_glance() || !self.wants_glance(known()) {
            return Ok(None);
        }
        component(name)?;
        let (number, directory) = (session.watches.begin_glance(), session.resolve(parent)?);
        let Some(file) = directory.plain_file(name)? else {
            return Ok(None);
        };
        if file.attr.size == 0 && session.host.stands_for_device(&directory, name) {
            return Ok(None);
        }
        let node = (session.tables().nodes).enter_unopened(parent, name, file.identity, &file.attr);
        Ok(node.map(|node| self.describe_glance(node, &file, number)))
    }

    /// The guest asks this only of a node that it knows as a regular file.
    pub(super) fn glance_at_node(&self) -> Option<wire::Attr> {
        let (session, node) = (self.session, self.request.node);
        (self.may_glance() && self.wants_glance(Some(node))).then_some(())?;
        let (parent, name) = session.tables().nodes.place_of(node)?;
        let number = session.watches.begin_glance();
        let file = session.resolve(parent).ok()?.plain_file(&name).ok()??;
        session.tables().nodes.get(node).ok()?.glance(&file.attr)?;
        Some(self.describe_glance(node, &file, number))
    }

    fn describe_glance(&self, node: u64, file: &PlainFile, number: u64) -> wire::Attr {
        wire::Attr {
            quiet_since: number,
            flags: is::GLANCED | is::LOCAL | flag(is::RECENT, is_recent(&file.attr)),
            ..self.plain_description(node, &file.attr, file.birth)
        }
    }
}
