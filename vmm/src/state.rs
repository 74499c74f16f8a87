//! Saved state. Each device has a plain struct with a version of its own, so a
//! change to one device leaves the others' state readable.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The encoding is positional: raise the version with any change to the struct.
pub trait State: Serialize + DeserializeOwned {
    const KIND: &str;
    const VERSION: u16;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub kind: String,
    pub version: u16,
    pub payload: Vec<u8>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum StateError {
    #[error("the saved state is for {found:?} version {version}, and cannot be read as {wanted}")]
    Mismatch {
        wanted: &'static str,
        found: String,
        version: u16,
    },
    #[error("the state of {0} is damaged")]
    Damaged(&'static str),
    #[error("the state cannot be saved or restored: {0}")]
    Unavailable(&'static str),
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
