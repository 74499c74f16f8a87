use std::fs::File;
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

/// The identity of a file or a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileId(u64, u64);

impl FileId {
    pub fn of(file: &File) -> std::io::Result<Self> {
        file.metadata()
            .map(|metadata| Self(metadata.dev(), metadata.ino()))
    }
}
