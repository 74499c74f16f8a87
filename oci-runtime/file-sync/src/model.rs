//! What the source knows of the target. Each change of it is sent there too.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use crate::messages::{Attributes, Change, Inode, Item, Kind, Piece};

pub type Send<'a> = &'a mut dyn FnMut(Change) -> io::Result<()>;
pub type NodeId = usize;

#[derive(Default)]
pub struct Model {
    names: BTreeMap<PathBuf, NodeId>,
    pub nodes: Vec<Node>,
    /// By the target's own numbers, while it lists them.
    listed: HashMap<Inode, NodeId>,
    /// Changing a file of an overlay's image parts it from its other names, so they are linked again.
    pub changed: BTreeSet<NodeId>,
    /// The directories whose times the target has changed.
    pub disturbed: BTreeSet<PathBuf>,
}

pub struct Node {
    pub kind: Kind,
    /// Changes go to the first.
    pub names: Vec<PathBuf>,
    pub size: u64,
    pub pieces: BTreeMap<u64, Piece>,
    pub attributes: Option<Attributes>,
    /// The source's file that it stands for.
    pub original: Option<Inode>,
    /// When that was last changed, if a later change is sure to show in its time.
    pub stamp: Option<(i64, i64)>,
}

impl Model {
    pub fn learn(&mut self, item: Item) {
        match item {
            Item::Entry {
                path,
                inode,
                kind,
                size,
                attributes,
            } => {
                let known = self
                    .listed
                    .get(&inode)
                    .copied()
                    .filter(|_| kind != Kind::Directory);
                let id = known.unwrap_or_else(|| self.add(kind, size, Some(attributes)));
                self.listed.insert(inode, id);
                self.bind(path.as_ref(), id);
            }
            Item::Piece(offset, piece) => {
                self.nodes
                    .last_mut()
                    .map(|node| node.pieces.insert(offset, piece));
            }
        }
    }

    fn add(&mut self, kind: Kind, size: u64, attributes: Option<Attributes>) -> NodeId {
        let (names, pieces) = Default::default();
        self.nodes.push(Node {
            kind,
            names,
            size,
            pieces,
            attributes,
            original: None,
            stamp: None,
        });
        self.nodes.len() - 1
    }

    fn bind(&mut self, path: &Path, id: NodeId) {
        self.names.insert(path.into(), id);
        self.nodes[id].names.push(path.into());
    }

    pub fn at(&self, path: &Path) -> Option<NodeId> {
        self.names.get(path).copied()
    }

    /// The path itself comes first.
    pub fn below<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        let later = self
            .names
            .range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        later
            .map(|(name, _)| name)
            .take_while(move |name| name.starts_with(path))
    }

    fn disturb_parent_of(&mut self, path: &Path) {
        if let Some((parent, id)) = path
            .parent()
            .and_then(|parent| Some((parent, self.at(parent)?)))
        {
            self.nodes[id].attributes = None;
            self.disturbed.insert(parent.into());
        }
    }

    pub fn remove(&mut self, path: &Path, send: Send) -> io::Result<()> {
        let doomed = Vec::from_iter(self.below(path).cloned());
        if doomed.is_empty() {
            return Ok(());
        }
        let ids = BTreeSet::from_iter(doomed.iter().flat_map(|name| self.names.remove(name)));
        for id in ids {
            if self.nodes[id]
                .names
                .first()
                .is_some_and(|first| first.starts_with(path))
            {
                self.rejoin(id, send)?;
            }
            let node = &mut self.nodes[id];
            node.names.retain(|name| !name.starts_with(path));
            if node.names.is_empty() {
                node.pieces.clear();
            }
        }
        self.disturb_parent_of(path);
        send(Change::Remove(path.into()))
    }

    pub fn make(&mut self, path: &Path, kind: Kind, send: Send) -> io::Result<NodeId> {
        self.remove(path, send)?;
        let id = self.add(kind.clone(), 0, None);
        self.bind(path, id);
        self.disturb_parent_of(path);
        send(Change::Make(path.into(), kind)).map(|()| id)
    }

    /// The node must have a name outside `path`.
    pub fn link(&mut self, path: &Path, id: NodeId, send: Send) -> io::Result<()> {
        self.remove(path, send)?;
        self.bind(path, id);
        self.disturb_parent_of(path);
        self.changed.insert(id);
        send(Change::Link {
            path: path.into(),
            to: self.nodes[id].names[0].clone().into(),
        })
    }

    pub fn rejoin(&mut self, id: NodeId, send: Send) -> io::Result<()> {
        if !self.changed.remove(&id) {
            return Ok(());
        }
        let names = self.nodes[id].names.clone();
        names.iter().skip(1).try_for_each(|path| {
            self.disturb_parent_of(path);
            send(Change::Link {
                path: path.into(),
                to: names[0].clone().into(),
            })
        })
    }
}
