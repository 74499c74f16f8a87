//! What the two sides tell each other. A path starts from the top of the tree, whose own is empty.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// A device and an inode number.
pub type Inode = (u64, u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Directory,
    File,
    Symlink(OsString),
    Fifo,
    Socket,
    /// It is never made. A container's own devices are plain files on the host.
    Device,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub owner: (u32, u32),
    pub modified: (i64, i64),
    pub extended: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// Its length and its hash.
pub type Piece = (u32, u128);

/// A part of the target's list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Item {
    Entry {
        path: OsString,
        inode: Inode,
        kind: Kind,
        size: u64,
        attributes: Attributes,
    },
    /// Of the file before, at this offset.
    Piece(u64, Piece),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change {
    /// With all that is in it.
    Remove(OsString),
    Make(OsString, Kind),
    /// It replaces any other file of that name.
    Link {
        path: OsString,
        to: OsString,
    },
    /// Chooses the file for the next three kinds of change.
    Open(OsString),
    Resize(u64),
    Write(u64, #[serde(with = "serde_bytes")] Vec<u8>),
    MakeHole {
        start: u64,
        end: u64,
    },
    Describe(OsString, Attributes),
    /// Only shows that the source is still reading.
    Nothing,
    /// Ends a pass, whose changes are then on disk.
    Flush,
}
