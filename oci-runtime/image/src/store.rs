//! The images on disk. Each layer and each root gets its name only once it is whole and checked.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use anyhow::{Context, Result};
use runxc_protocol::{Account, Accounts};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2, syncfs};
use serde::{Deserialize, Serialize};

use crate::digest::{Digest, Hashing};
use crate::local::Local;
use crate::manifest::{Blob, Config, Contents, RunConfig, Source, parse};
use crate::merge::{make_directory, merge};
use crate::reference::Reference;
use crate::registry::Registry;
use crate::unpack::{Allowance, unpack};

const LAYERS: &str = "layers";
const ROOTS: &str = "roots";
const SCRATCH: &str = "tmp";
const CONFIG: &str = "config.json";
const TREE: &str = "tree";

/// One process may have it open at a time.
pub struct Store {
    dir: PathBuf,
    in_use: Mutex<BTreeMap<Digest, Weak<Image>>>,
    /// Read by each pull, and written by a collection.
    turn: RwLock<()>,
}

/// It is not collected while this exists.
pub struct Image {
    id: Digest,
    pub root: PathBuf,
    pub config: RunConfig,
    layers: Vec<Digest>,
}

/// In bytes, of the layers that the store lacked.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self> {
        let prepare = || {
            // An image's set-user-ID programs must be out of the reach of the host's users.
            let mut builder = DirBuilder::new();
            builder.recursive(true).mode(0o700);
            ([LAYERS, ROOTS, SCRATCH].iter()).try_for_each(|name| builder.create(dir.join(name)))
        };
        prepare().with_context(|| format!("cannot make {}", dir.display()))?;
        Ok(Self {
            dir: dir.into(),
            in_use: Mutex::default(),
            turn: RwLock::default(),
        })
    }

    /// Its new layers may take `limit` bytes.
    pub fn pull(
        &self,
        reference: &Reference,
        limit: u64,
        on_progress: &dyn Fn(Progress),
    ) -> Result<Arc<Image>> {
        let _turn = self.turn.read().unwrap_or_else(PoisonError::into_inner);
        let pull = || match reference {
            Reference::Registry(name) => {
                let registry = Registry::of(name)?;
                self.add(&registry.find()?, &registry, limit, on_progress)
            }
            Reference::Local(path, name) => {
                let local = Local::at(path, &self.dir.join(SCRATCH), limit)?;
                self.add(&local.find(name.as_deref())?, &local, limit, on_progress)
            }
        };
        pull().with_context(|| format!("cannot pull {reference}"))
    }

    /// One that was pulled before, by its [ID](Image::id).
    pub fn find(&self, id: &str) -> Result<Arc<Image>> {
        let _turn = self.turn.read().unwrap_or_else(PoisonError::into_inner);
        let id = Digest::try_from(id.to_owned()).map_err(anyhow::Error::msg)?;
        (self.load(&id)).with_context(|| format!("cannot use the stored image {id}"))
    }

    fn place(&self, kind: &str, digest: &Digest) -> PathBuf {
        self.dir.join(kind).join(digest.digits())
    }

    fn load(&self, id: &Digest) -> Result<Arc<Image>> {
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(image) = in_use.get(id).and_then(Weak::upgrade) {
            return Ok(image);
        }
        let place = self.place(ROOTS, id);
        let config: Config = parse(&fs::read(place.join(CONFIG))?, "configuration")?;
        let image = Arc::new(Image {
            id: id.clone(),
            root: place.join(TREE),
            config: config.config.unwrap_or_default(),
            layers: config.rootfs.diff_ids,
        });
        in_use.insert(id.clone(), Arc::downgrade(&image));
        Ok(image)
    }

    fn add(
        &self,
        contents: &Contents,
        source: &dyn Source,
        limit: u64,
        on_progress: &dyn Fn(Progress),
    ) -> Result<Arc<Image>> {
        let (config, text) = contents.read_config(source)?;
        let (id, ids) = (Digest::of(&text), &config.rootfs.diff_ids);
        let (mut missing, mut seen) = (
            Vec::from_iter(contents.layers.iter().zip(ids)),
            BTreeSet::new(),
        );
        missing.retain(|(_, id)| !self.place(LAYERS, id).exists() && seen.insert(*id));
        let sizes = missing.iter().map(|((_, size), _)| *size);
        let (total, done) = (sizes.fold(0, u64::saturating_add), Cell::new(0));
        let (download, disk) = (Allowance::new(limit), Allowance::new(limit));
        for ((blob, size), id) in missing {
            let fill = |dir: &Path| {
                let counted = Counted(source.open(blob)?.take(*size), |len| {
                    done.set(done.get() + len as u64);
                    let done = done.get();
                    on_progress(Progress { done, total });
                });
                let mut raw = Hashing::new(download.charge(counted));
                let unpacked = unpack(BufReader::with_capacity(64 << 10, &mut raw), dir, &disk);
                // Damage is the better explanation of any other failure.
                if let (Blob::Digest(digest), Ok(found)) = (blob, raw.finish()) {
                    digest.check(&found)?;
                }
                id.check(&unpacked?)
            };
            (self.make(&self.place(LAYERS, id), fill)).with_context(|| format!("layer {id}"))?;
        }
        self.make(&self.place(ROOTS, &id), |dir| {
            fs::write(dir.join(CONFIG), &text)?;
            make_directory(&dir.join(TREE))?;
            (ids.iter()).try_for_each(|id| merge(&self.place(LAYERS, id), &dir.join(TREE)))
        })?;
        self.load(&id)
    }

    /// Does nothing if the directory exists.
    fn make(&self, place: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if place.exists() {
            return Ok(());
        }
        let scratch = tempfile::tempdir_in(self.dir.join(SCRATCH))?;
        let dir = scratch.path().join("new");
        make_directory(&dir)?;
        fill(&dir)?;
        syncfs(File::open(&dir)?)?;
        match fs::rename(dir, place) {
            // Another pull was quicker.
            Err(_) if place.exists() => Ok(()),
            renamed => Ok(renamed?),
        }
    }

    /// Removes the images that are not in use, and the layers of no other. During a pull it does
    /// nothing, so call it after each.
    pub fn collect(&self) -> Result<()> {
        let Ok(_turn) = self.turn.try_write() else {
            return Ok(());
        };
        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|_, image| image.strong_count() > 0);
        let mut kept = BTreeSet::new();
        for image in in_use.values().filter_map(Weak::upgrade) {
            kept.insert(self.place(ROOTS, &image.id));
            kept.extend(image.layers.iter().map(|id| self.place(LAYERS, id)));
        }
        let remove = || {
            let scratch = self.dir.join(SCRATCH);
            fs::read_dir(&scratch)?.try_for_each(|left| fs::remove_dir_all(left?.path()))?;
            for kind in [ROOTS, LAYERS] {
                for entry in fs::read_dir(self.dir.join(kind))? {
                    let (path, doomed) = (entry?.path(), scratch.join("old"));
                    if !kept.contains(&path) {
                        // What is half removed must not keep its name.
                        fs::rename(path, &doomed).and_then(|()| fs::remove_dir_all(doomed))?;
                    }
                }
            }
            io::Result::Ok(())
        };
        remove().context("cannot remove unused images")
    }
}

impl Image {
    /// The digest of its configuration, as engines show it.
    pub fn id(&self) -> String {
        self.id.to_string()
    }

    /// The user that it names, if any.
    pub fn account(&self) -> Result<Option<Account>> {
        let Some(user) = self.config.user.as_deref().filter(|user| !user.is_empty()) else {
            return Ok(None);
        };
        let root = File::open(&self.root)?;
        let open = |path| {
            openat2(
                &root,
                path,
                OFlags::CLOEXEC,
                Mode::empty(),
                ResolveFlags::IN_ROOT,
            )
        };
        let found = Accounts::read(|path| open(path).ok().map(File::from)).find(user);
        (found.map(Some)).with_context(|| format!("the image has no user {user:.80?}"))
    }
}

struct Counted<R, F>(R, F);

impl<R: Read, F: Fn(usize)> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| self.1(len))
    }
}
