//! The directory that outlives the program. docs/functions.md has its layout.

mod records;
mod templates;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use runxc_image::Store;
use serde_json::{Map, Value};

pub use self::records::Records;
pub use self::templates::{Origin, Stored, Templates};
use crate::support::say;

pub const HOSTS: &str = "127.0.0.1 localhost\n::1 localhost\n";

pub struct State {
    pub dir: PathBuf,
    pub images: Store,
    pub max_image: u64,
    pub templates: Templates,
    /// The APIs' key files, which no guest should see.
    pub keys: Vec<PathBuf>,
    _lock: File,
}

impl State {
    pub fn open(dir: &Path, max_image: u64, keys: Vec<PathBuf>) -> Result<Self> {
        let open = || {
            make_private_directory(dir)?;
            let (dir, lock) = (dir.canonicalize()?, File::open(dir)?);
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => bail!("another runxc-fn is using it"),
                locked => locked?,
            }
            // Its one record has the version of the whole layout.
            let layout = Records::open(dir.join("layout"))?;
            if layout.read_all::<Map<String, Value>>()?.is_empty() {
                fs::write(dir.join("hosts"), HOSTS)?;
                layout.write("state", &Map::new())?;
            }
            let images = Store::open(&dir.join("images"))?;
            Ok(Self {
                templates: Templates::open(&dir, &images)?,
                images,
                max_image,
                keys,
                dir,
                _lock: lock,
            })
        };
        open().with_context(|| format!("cannot use the state in {}", dir.display()))
    }

    /// Removes the templates and the images that nothing uses.
    pub fn collect(&self) {
        if let Err(error) = (self.templates.collect()).and_then(|()| self.images.collect()) {
            say(format_args!("{error:#}"));
        }
    }
}

/// Snapshots hold their guests' secrets.
pub fn make_private_directory(dir: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.with_context(|| format!("cannot make {}", dir.display()))
}
