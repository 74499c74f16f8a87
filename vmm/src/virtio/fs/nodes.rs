//! The files that the guest knows of.
//!
//! A guest remembers as many as fit its memory, which is more than the server can have descriptors.
//! So only the nodes used lately are *live*, and hold one. Any other is found again by its parent
//! and name.

use std::collections::VecDeque;
use std::ffi::{CStr, CString};
use std::hash::BuildHasher;
use std::ops::Range;
use std::sync::Arc;
use std::{io, mem};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};
use virtiofsd::filesystem::ROOT_ID;
use virtiofsd::fuse::Attr;

use super::coherence::Watches;
use super::errno;
use super::freshness::Freshness;
use super::host::{Identity, Inode};

/// Renames on the host can tie parents into a ring, so walks must be bounded.
const MAX_DEPTH: usize = 1 << 16;
/// The guest numbers the files that it makes without waiting.
const GUEST_NUMBERS: Range<u64> = 1 << 61..1 << 62;

/// Who else may change a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    /// Other machines, so no watch would hear of it.
    Remote,
    Local,
    /// Only the container's engine, which does not compete with it for names.
    Private,
}

/// What holds for every file of a mount.
#[derive(Clone, Copy)]
pub struct FileSystem {
    pub sharing: Sharing,
    /// As tmpfs does before Linux 6.6.
    pub refuses_user_xattrs: bool,
}

pub struct Nodes {
    nodes: HashMap<u64, Box<Node>>,
    next_id: u64,
    max_nodes: usize,
    live: HashMap<Identity, u64>,
    max_live: usize,
    /// Holds every live node that is not open, and some that no longer are. The oldest comes first.
    idle: VecDeque<u64>,
    /// By parent and hash of the name.
    named: HashMap<(u64, u64), u64>,
    hasher: RandomState,
    watches: Arc<Watches>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Node {
    /// Parent and name. None once the file has lost the name we knew it by.
    place: Option<(u64, CString)>,
    /// How often the guest has been given it, less what it has forgotten.
    lookups: u64,
    host_inode: u64,
    /// As the guest was last told.
    pub mode: u32,
    /// Restored, and not yet seen here. The files may be a copy, with other inode numbers.
    #[serde(skip)]
    unseen: bool,
    /// The directory that it was last seen in, which tells the file system of a deleted file.
    #[serde(skip)]
    pub last_parent: u64,
    #[serde(skip)]
    children: u32,
    #[serde(skip)]
    opens: u32,
    /// While it is live.
    #[serde(skip)]
    inode: Option<Arc<Inode>>,
    #[serde(skip)]
    is_in_idle: bool,
    /// A sweep would have closed it, had it not been open.
    #[serde(skip)]
    is_suspect: bool,
    /// Since it joined the idle ones, or last came to their front.
    #[serde(skip)]
    was_used: bool,
    /// How often the guest has been told of it without a watch, since it was last live.
    #[serde(skip)]
    glances: u8,
    #[serde(skip)]
    pub freshness: Freshness,
    #[serde(skip)]
    pub file_system: Option<FileSystem>,
}

impl Node {
    fn is(&self, attr: &Attr) -> bool {
        (self.unseen || self.host_inode == attr.ino) && (self.mode ^ attr.mode) & libc::S_IFMT == 0
    }

    pub fn parent(&self) -> Option<u64> {
        self.place.as_ref().map(|place| place.0)
    }

    pub fn count_lookup(&mut self) {
        self.lookups = self.lookups.saturating_add(1);
    }

    /// Notes attributes that were read by its name. None if they are another file's.
    pub fn glance(&mut self, attr: &Attr) -> Option<()> {
        self.is(attr).then(|| self.tell_by_glance(attr))
    }

    fn tell_by_glance(&mut self, attr: &Attr) {
        self.tell(attr);
        self.glances = self.glances.saturating_add(1);
    }

    /// Notes attributes on their way to the guest.
    pub fn tell(&mut self, attr: &Attr) {
        (self.host_inode, self.mode, self.unseen) = (attr.ino, attr.mode, false);
        self.freshness.tell(attr);
    }
}

impl Nodes {
    pub fn new(max_nodes: usize, max_live: usize, watches: Arc<Watches>) -> Self {
        Self {
            nodes: HashMap::default(),
            next_id: ROOT_ID + 1,
            max_nodes,
            live: HashMap::default(),
            max_live,
            idle: VecDeque::new(),
            named: HashMap::default(),
            hasher: RandomState::default(),
            watches,
        }
    }

    /// Leaves only the root. Without its inode, the share is not mounted.
    pub fn clear(&mut self, root: Option<Arc<Inode>>) {
        self.nodes.clear();
        self.live.clear();
        self.idle.clear();
        self.named.clear();
        self.live
            .extend(root.iter().map(|root| (root.identity, ROOT_ID)));
        // Open for ever, so that it is neither evicted nor forgotten.
        let root = Node {
            inode: root,
            opens: 1,
            mode: libc::S_IFDIR,
            ..Node::default()
        };
        self.nodes.insert(ROOT_ID, Box::new(root));
    }

    pub fn get(&mut self, id: u64) -> io::Result<&mut Node> {
        self.nodes.get_mut(&id).map(Box::as_mut).ok_or_else(stale)
    }

    /// The nearest live node at or above this one, and the nodes below that, deepest first.
    pub fn way_to(&mut self, id: u64) -> io::Result<(u64, Vec<u64>)> {
        let (mut below, mut at) = (Vec::new(), id);
        while self.get(at)?.inode.is_none() {
            below.push(at);
            let parent = self.get(at)?.parent().filter(|_| below.len() < MAX_DEPTH);
            at = parent.ok_or_else(stale)?;
        }
        Ok((at, below))
    }

    pub fn place_of(&self, id: u64) -> Option<(u64, CString)> {
        self.nodes.get(&id)?.place.clone()
    }

    pub fn has_place(&self, id: u64) -> bool {
        self.nodes.get(&id).is_some_and(|node| node.place.is_some())
    }

    pub fn live_child(&self, parent: u64, name: &CStr) -> Option<u64> {
        let is_live = |id: &u64| self.nodes.get(id).is_some_and(|node| node.inode.is_some());
        self.named(parent, name).filter(is_live)
    }

    /// The directory of the share's root that the node is in.
    pub fn top_of(&self, id: u64) -> Option<u64> {
        let parent = |id: &u64| self.nodes.get(id)?.parent();
        let mut chain = std::iter::successors(Some(id), parent).take(MAX_DEPTH);
        chain.find(|id| parent(id) == Some(ROOT_ID))
    }

    /// If that is known of a live node, or of its directory in the same mount.
    pub fn file_system_of(&mut self, id: u64) -> Option<FileSystem> {
        let node = self.nodes.get(&id)?;
        if node.file_system.is_some() {
            return node.file_system;
        }
        let parent = self.nodes.get(&node.last_parent)?;
        let (own, other) = (node.inode.as_ref()?, parent.inode.as_ref()?);
        let found = parent
            .file_system
            .filter(|_| own.identity.is_beside(&other.identity));
        self.get(id).ok()?.file_system = found;
        found
    }

    /// Whether it is on a local file system, and so is each directory by which it would be found.
    pub fn is_local(&mut self, mut id: u64) -> bool {
        for _ in 0..MAX_DEPTH {
            let is_local = |known: FileSystem| known.sharing != Sharing::Remote;
            let is_local = self.file_system_of(id).is_some_and(is_local);
            match self.nodes.get(&id).map(|node| (&node.inode, node.parent())) {
                Some((Some(_), _)) => return is_local,
                Some((None, Some(parent))) if is_local => id = parent,
                _ => break,
            }
        }
        false
    }

    /// None for a live node.
    pub fn glances_at(&self, id: u64) -> Option<u8> {
        let node = self.nodes.get(&id)?;
        node.inode.is_none().then_some(node.glances)
    }

    /// Makes a node live, with what its name leads to.
    pub fn revive(&mut self, id: u64, inode: Inode, attr: &Attr) -> io::Result<()> {
        let holder = self.live.get(&inode.identity).copied();
        match self.get(id) {
            Ok(node) if holder.is_none() && node.inode.is_none() && node.is(attr) => {
                (node.host_inode, node.unseen) = (attr.ino, false);
                self.make_live(id, inode)?;
                // While its directory is sure to be live.
                self.file_system_of(id);
                Ok(())
            }
            // Another thread may have been first. Or the file is live under the number of another of
            // its hard links; the guest then looks the name up again, and gets that one.
            _ => (holder == Some(id)).then_some(()).ok_or_else(stale),
        }
    }

    fn make_live(&mut self, id: u64, inode: Inode) -> io::Result<()> {
        let node = self.get(id)?;
        // Its name may lead into another mount by now.
        (node.file_system, node.glances) = (None, 0);
        let identity = node.inode.insert(inode.into()).identity;
        self.live.insert(identity, id);
        self.touch(id);
        Ok(())
    }

    fn touch(&mut self, id: u64) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.was_used = true;
            if node.opens == 0 && node.inode.is_some() && !mem::replace(&mut node.is_in_idle, true)
            {
                self.idle.push_back(id);
            }
        }
    }

    pub fn evict(&mut self, id: u64) -> Option<Arc<Inode>> {
        let inode = self.nodes.get_mut(&id)?.inode.take()?;
        self.live.remove(&inode.identity);
        Some(inode)
    }

    pub fn is_live_file(&self, id: u64) -> bool {
        let inode = self.nodes.get(&id).and_then(|node| node.inode.as_ref());
        inode.is_some_and(|inode| inode.kind.is_file())
    }

    /// Says whether it is open. Its last close then makes it a [suspect](Watches::suspect) again.
    pub fn suspect_if_open(&mut self, id: u64) -> bool {
        self.get(id).is_ok_and(|node| {
            node.is_suspect = node.opens > 0;
            node.is_suspect
        })
    }

    /// Gives up descriptors that have not been used lately.
    pub fn trim(&mut self) {
        while self.idle.len() > self.max_live
            && let Some(id) = self.idle.pop_front()
        {
            let Some(node) = self.nodes.get_mut(&id) else {
                continue;
            };
            if node.opens == 0 && mem::take(&mut node.was_used) {
                self.idle.push_back(id);
                continue;
            }
            node.is_in_idle = false;
            if node.opens == 0 {
                self.evict(id);
            }
        }
    }

    /// Returns the number under which the guest is to know a file of `parent`. It may have chosen it.
    pub fn enter(
        &mut self,
        number: Option<u64>,
        parent: u64,
        name: Option<&CStr>,
        inode: Inode,
        attr: &Attr,
    ) -> io::Result<u64> {
        let live = self.live.get(&inode.identity).copied();
        let is_free = |id: u64| GUEST_NUMBERS.contains(&id) && !self.nodes.contains_key(&id);
        if number.is_some_and(|id| live.is_some() || !is_free(id)) {
            return Err(stale());
        }
        let id = if let Some(id) = live {
            self.touch(id);
            id
        } else {
            let known = name.filter(|_| number.is_none());
            let known = known.and_then(|name| self.evicted(parent, name, attr));
            let id = known.map_or_else(|| self.add(number, inode.kind), Ok)?;
            self.make_live(id, inode)?;
            id
        };
        let node = self.get(id)?;
        node.count_lookup();
        node.tell(attr);
        match name {
            Some(name) => self.place(id, parent, name),
            None => node.last_parent = parent,
        }
        Ok(id)
    }

    /// The same for a regular file that gets no descriptor. None if it has one.
    pub fn enter_unopened(
        &mut self,
        parent: u64,
        name: &CStr,
        identity: Identity,
        attr: &Attr,
    ) -> Option<u64> {
        let file_system = self.file_system_of(parent);
        (!self.live.contains_key(&identity)).then_some(())?;
        let known = self.evicted(parent, name, attr);
        let id = known.or_else(|| self.add(None, FileType::RegularFile).ok())?;
        let node = self.get(id).ok()?;
        node.count_lookup();
        node.tell_by_glance(attr);
        node.file_system = file_system;
        self.place(id, parent, name);
        Some(id)
    }

    fn evicted(&self, parent: u64, name: &CStr, attr: &Attr) -> Option<u64> {
        self.named(parent, name).filter(|id| {
            let node = self.nodes.get(id);
            node.is_some_and(|node| node.inode.is_none() && node.is(attr))
        })
    }

    fn add(&mut self, number: Option<u64>, kind: FileType) -> io::Result<u64> {
        if self.nodes.len() >= self.max_nodes {
            return Err(errno(libc::ENFILE));
        }
        let id = number.unwrap_or_else(|| self.new_number(kind));
        self.nodes.insert(id, Box::default());
        Ok(id)
    }

    /// Directories get even ones, and so slots of their own in the guest's page. What happens to a
    /// file then costs no name its lease.
    fn new_number(&mut self, kind: FileType) -> u64 {
        let fits = (self.next_id + 1).is_multiple_of(2) == kind.is_dir();
        self.next_id += if fits { 1 } else { 2 };
        self.next_id
    }

    pub fn named(&self, parent: u64, name: &CStr) -> Option<u64> {
        self.named
            .get(&(parent, self.hasher.hash_one(name)))
            .copied()
    }

    fn place(&mut self, id: u64, parent: u64, name: &CStr) {
        if self.named(parent, name) == Some(id) {
            return;
        }
        let Ok(directory) = self.get(parent) else {
            return;
        };
        directory.children += 1;
        self.unlink(parent, name);
        let old = self.get(id).ok().and_then(|node| {
            node.last_parent = parent;
            node.place.replace((parent, name.into()))
        });
        self.named.insert((parent, self.hasher.hash_one(name)), id);
        if let Some(old_parent) = self.vacate(old) {
            self.collect(old_parent);
        }
    }

    /// Returns the parent, which may now be unused.
    fn vacate(&mut self, place: Option<(u64, CString)>) -> Option<u64> {
        let (parent, name) = place?;
        self.named
            .remove(&(parent, self.hasher.hash_one(name.as_c_str())));
        self.get(parent).ok()?.children -= 1;
        Some(parent)
    }

    fn unplace(&mut self, id: u64) -> Option<u64> {
        let place = self.get(id).ok()?.place.take();
        self.vacate(place)
    }

    /// Notes that a name has gone.
    pub fn unlink(&mut self, parent: u64, name: &CStr) {
        if let Some(id) = self.named(parent, name) {
            self.lose_name(id);
        }
    }

    pub fn rename(&mut self, from: (u64, &CStr), to: (u64, &CStr), exchange: bool) {
        let (moved, replaced) = (self.named(from.0, from.1), self.named(to.0, to.1));
        match moved {
            Some(id) => self.place(id, to.0, to.1),
            None => self.unlink(to.0, to.1),
        }
        if let Some(id) = replaced.filter(|id| exchange && self.nodes.contains_key(id)) {
            self.place(id, from.0, from.1);
        }
    }

    pub fn lose_name(&mut self, id: u64) {
        if let Some(parent) = self.unplace(id) {
            self.collect(parent);
        }
    }

    /// Keeps a live node so until [`unpin`](Self::unpin).
    pub fn pin(&mut self, id: u64) -> io::Result<Arc<Inode>> {
        let node = self.get(id)?;
        let inode = node.inode.clone().ok_or_else(stale)?;
        // The root is the one node that outlasts `clear`, and a request may too.
        node.opens += u32::from(id != ROOT_ID);
        Ok(inode)
    }

    pub fn unpin(&mut self, id: u64) {
        if let Some(node) = self.nodes.get_mut(&id).filter(|_| id != ROOT_ID) {
            // A request may outlast a mount, and the next may choose the same number.
            node.opens = node.opens.saturating_sub(1);
            let is_known = node.lookups > 0;
            if node.opens == 0 && mem::take(&mut node.is_suspect) {
                self.watches.suspect(id);
            }
            self.touch(id);
            if !is_known {
                self.collect(id);
            }
        }
    }

    pub fn forget(&mut self, id: u64, count: u64) {
        if let Ok(node) = self.get(id) {
            node.lookups = node.lookups.saturating_sub(count);
            self.collect(id);
        }
    }

    /// Drops a node that nothing refers to, and then its parent if that is so too.
    fn collect(&mut self, mut id: u64) {
        while self
            .get(id)
            .is_ok_and(|node| (node.lookups, node.children, node.opens) == (0, 0, 0))
        {
            self.watches.remove(id);
            self.evict(id);
            let parent = self.unplace(id);
            self.nodes.remove(&id);
            id = parent.unwrap_or(ROOT_ID);
        }
    }

    /// For messages. None if the node or a directory above it has lost its name.
    pub fn path(&self, mut id: u64) -> Option<String> {
        let mut names = Vec::new();
        while id != ROOT_ID && names.len() < MAX_DEPTH {
            let (parent, name) = self.nodes.get(&id)?.place.as_ref()?;
            names.push(name.to_string_lossy());
            id = *parent;
        }
        names.reverse();
        Some(names.join("/"))
    }

    /// The nearest directory that a deleted file was in, and that is still there.
    pub fn last_directory(&self, id: u64) -> Option<u64> {
        let above = |id: &u64| Some(self.nodes.get(id)?.last_parent);
        let mut chain = std::iter::successors(above(&id), above).take(MAX_DEPTH);
        chain.find(|&id| self.path(id).is_some())
    }

    /// The node's path or, if it has been deleted, that of the directory which it was in.
    pub fn whereabouts(&self, id: u64) -> Option<String> {
        self.path(id)
            .or_else(|| self.path(self.nodes.get(&id)?.last_parent))
    }

    /// The last number given out, and every node but the root.
    pub fn save(&self) -> (u64, Vec<(u64, Node)>) {
        let others = self.nodes.iter().filter(|(id, _)| **id != ROOT_ID);
        let mut nodes = Vec::from_iter(others.map(|(&id, node)| (id, Node::clone(node))));
        nodes.sort_unstable_by_key(|(id, _)| *id);
        (self.next_id, nodes)
    }

    /// Each node comes back evicted, to be found by name when it is next used.
    pub fn restore(&mut self, (next_id, nodes): (u64, Vec<(u64, Node)>)) -> Option<()> {
        let root = self.get(ROOT_ID).ok()?.inode.take();
        self.clear(root);
        self.next_id =
            Some(next_id).filter(|&id| (ROOT_ID..GUEST_NUMBERS.start / 2).contains(&id))?;
        let mut places = Vec::new();
        for (id, mut node) in nodes {
            node.unseen = true;
            places.extend(node.place.take().map(|place| (id, place)));
            let fits =
                (id <= next_id || GUEST_NUMBERS.contains(&id)) && self.nodes.len() < self.max_nodes;
            (fits && !self.nodes.contains_key(&id))
                .then(|| self.nodes.insert(id, Box::new(node)))?;
        }
        for (id, (parent, name)) in places {
            let is_free = self.named(parent, &name).is_none() && super::component(&name).is_ok();
            is_free.then(|| self.place(id, parent, &name))?;
        }
        Some(())
    }
}

/// On this error the guest's kernel walks the path again.
pub fn stale() -> io::Error {
    errno(libc::ESTALE)
}
