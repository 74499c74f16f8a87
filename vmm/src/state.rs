//! Saved state. Each part of a VM has a plain struct with a version of its own,
//! so a change to one leaves the others' state readable.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The encoding is positional: raise the version with any change to the struct, and go on
/// reading the old one, which users have in their snapshots.
pub trait State: Serialize + DeserializeOwned {
    const KIND: &str;
    const VERSION: u16;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub kind: String,
    pub version: u16,
    #[serde(with = "serde_bytes")]
    pub payload: Vec<u8>,
}

/// Why a VM's state cannot be saved, or restored here.
#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum StateError {
    #[error("the saved state is for {found:?} version {version}, and cannot be read as {wanted}")]
    Mismatch {
        wanted: &'static str,
        found: String,
        version: u16,
    },
    #[error("the saved state lacks its section {0:?}")]
    Missing(String),
    #[error("the saved state needs {0:?}, which only a newer runxc has")]
    Unknown(String),
    #[error("the state of {0} is damaged")]
    Damaged(&'static str),
    #[error("{0}")]
    Unavailable(String),
    /// The host lacks what the guest has been using.
    #[error("{0}")]
    Unfit(String),
    #[error("the file is not a snapshot of runxc")]
    Foreign,
    #[error("the snapshot has format version {found}, and this runxc reads up to {known}")]
    Newer { found: u32, known: u32 },
    #[error("the snapshot is cut short: it has {len} bytes of at least {needed}")]
    CutShort { len: u64, needed: u64 },
    #[error("the snapshot's {0} is corrupt")]
    Corrupt(&'static str),
}

impl Saved {
    pub fn of<S: State>(state: &S) -> Result<Self, StateError> {
        Ok(Self {
            kind: S::KIND.into(),
            version: S::VERSION,
            payload: postcard::to_stdvec(state).map_err(|_| StateError::Damaged(S::KIND))?,
        })
    }

    pub fn open<S: State>(&self) -> Result<S, StateError> {
        if self.kind != S::KIND || self.version != S::VERSION {
            return Err(StateError::Mismatch {
                wanted: S::KIND,
                found: self.kind.clone(),
                version: self.version,
            });
        }
        match postcard::take_from_bytes(&self.payload) {
            Ok((state, [])) => Ok(state),
            _ => Err(StateError::Damaged(S::KIND)),
        }
    }
}
