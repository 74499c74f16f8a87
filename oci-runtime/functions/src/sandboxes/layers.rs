//! The files that hold what sandboxes have changed. A fork shares its parent's.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use runxc_lifecycle::Template;

use crate::http::{ApiError, ApiResult};
use crate::state::make_private_directory;
use crate::support::{lock, random_name, say};

/// Each makes a start slower.
const MAX_DEPTH: usize = 3;

pub struct Layers {
    dir: PathBuf,
    limit: u64,
    all: Mutex<Vec<Arc<Layer>>>,
}

/// It is not collected while it is held.
pub struct Layer {
    pub name: String,
    path: PathBuf,
    /// An estimate, while it is being written.
    size: AtomicU64,
    is_checked: AtomicBool,
}

/// From the lowest.
pub type Stack = Vec<Arc<Layer>>;

impl Layers {
    pub fn open(dir: PathBuf, limit: u64) -> Result<Self> {
        make_private_directory(&dir)?;
        let all = Mutex::default();
        let layers = Self { dir, limit, all };
        for entry in fs::read_dir(&layers.dir)? {
            layers.find(&entry?.file_name().to_string_lossy());
        }
        Ok(layers)
    }

    fn describe(&self, name: &str, size: u64, is_checked: bool) -> Arc<Layer> {
        Arc::new(Layer {
            name: name.into(),
            path: self.dir.join(name),
            size: size.into(),
            is_checked: is_checked.into(),
        })
    }

    /// One that is missing fails when it is opened.
    pub fn find(&self, name: &str) -> Arc<Layer> {
        let mut all = lock(&self.all);
        all.iter()
            .find(|layer| layer.name == name)
            .cloned()
            .unwrap_or_else(|| {
                let size = self.dir.join(name).metadata().map_or(0, |file| file.len());
                all.push_mut(self.describe(name, size, false)).clone()
            })
    }

    /// An empty layer, with room for `size` bytes.
    pub fn begin(&self, size: u64) -> ApiResult<(Arc<Layer>, File)> {
        let layer = self.describe(&random_name::<8>()?, size, true);
        lock(&self.all).push(layer.clone());
        self.check_room()
            .inspect_err(|_| layer.size.store(0, Relaxed))?;
        let mut options = File::options();
        let file = options
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&layer.path);
        Ok((layer, file.context("cannot make a layer")?))
    }

    /// The guest may have changed more than was estimated.
    pub fn finish(&self, layer: &Layer, file: &File) -> ApiResult<()> {
        layer.size.store(
            file.metadata().context("cannot write a layer")?.len(),
            Relaxed,
        );
        self.check_room()
    }

    fn check_room(&self) -> ApiResult<()> {
        let used: u64 = lock(&self.all).iter().map(|layer| layer.size()).sum();
        let full = || ApiError::too_many("paused and forked sandboxes have filled `max_disk`");
        (used <= self.limit).then_some(()).ok_or_else(full)
    }

    /// They are on disk when this returns.
    pub fn sync(&self, stack: &Stack) -> Result<()> {
        let mut paths = stack.iter().map(|layer| &layer.path).chain([&self.dir]);
        paths
            .try_for_each(|path| File::open(path)?.sync_all())
            .context("cannot write a layer")
    }

    pub fn collect(&self) {
        let is_unused = |layer: &mut Arc<Layer>| Arc::strong_count(layer) == 1;
        let unused = Vec::from_iter(lock(&self.all).extract_if(.., is_unused));
        for layer in unused.iter().filter(|layer| layer.path.exists()) {
            if let Err(error) = fs::remove_file(&layer.path) {
                say(format_args!(
                    "cannot remove {}: {error}",
                    layer.path.display()
                ));
            }
        }
    }
}

impl Layer {
    pub fn size(&self) -> u64 {
        self.size.load(Relaxed)
    }

    /// One from before this program's start is read whole the first time, to find any damage.
    pub fn open(&self) -> Result<File> {
        let open = || {
            if !self.is_checked.load(Relaxed) {
                Template::check_layer(File::open(&self.path)?)?;
                self.is_checked.store(true, Relaxed);
            }
            anyhow::Ok(File::open(&self.path)?)
        };
        open().with_context(|| format!("cannot use {}", self.path.display()))
    }
}

/// How many layers stay beneath a new one. That takes in those which are no larger than itself, so a
/// page is rewritten only a few times, and all of them if most of what they hold must be dead.
pub fn how_many_to_keep(sizes: &[u64], changed: u64, ram: u64) -> usize {
    let (mut kept, mut new) = (sizes.len(), changed);
    while kept >= MAX_DEPTH || kept > 0 && sizes[kept - 1] <= new {
        kept -= 1;
        new += sizes[kept];
    }
    if changed + sizes.iter().sum::<u64>() > ram {
        0
    } else {
        kept
    }
}

#[test]
fn a_large_layer_is_kept_and_the_stack_stays_low() {
    assert_eq!(how_many_to_keep(&[], 5, 1000), 0);
    assert_eq!(how_many_to_keep(&[400], 5, 1000), 1);
    assert_eq!(how_many_to_keep(&[400, 5], 5, 1000), 1);
    assert_eq!(how_many_to_keep(&[400, 100, 20], 5, 1000), 2);
    assert_eq!(how_many_to_keep(&[400, 300], 200, 1000), 2);
    assert_eq!(how_many_to_keep(&[600, 300], 200, 1000), 0);
}

#[test]
fn layers_count_until_they_are_collected() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("left"), [0; 60]).unwrap();
    let layers = Layers::open(dir.path().into(), 100).unwrap();
    assert_eq!(layers.begin(50).err().unwrap().status, 429);
    let (held, file) = layers.begin(40).unwrap();
    file.set_len(50).unwrap();
    assert!(layers.finish(&held, &file).is_err());
    layers.collect();
    assert!(layers.finish(&held, &file).is_ok());
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}
