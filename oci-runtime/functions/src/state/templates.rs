//! The templates on disk. One counts from when its record is written.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use runxc_image::{Image, Reference, Store};
use runxc_lifecycle::{Template, TemplateOptions};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Records, make_private_directory};
use crate::support::{lock, random_name, say};

pub struct Templates {
    records: Records,
    dir: PathBuf,
    all: Mutex<Vec<Arc<Stored>>>,
}

/// It is not collected while it is held.
pub struct Stored {
    pub id: String,
    pub dir: PathBuf,
    pub origin: Origin,
    image: Option<Arc<Image>>,
    is_whole: AtomicBool,
}

/// What a template is made from.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    /// A config.json.
    pub spec: Value,
    pub bundle: PathBuf,
    pub scratch: u64,
    /// With its ID.
    pub image: Option<(Reference, String)>,
    /// Equal for two templates that are interchangeable. `None` if that cannot be told.
    pub fingerprint: Option<String>,
}

impl Templates {
    pub fn open(state: &Path, images: &Store) -> Result<Self> {
        let (records, dir) = (
            Records::open(state.join("templates"))?,
            state.join("snapshots"),
        );
        make_private_directory(&dir)?;
        let load = |(id, origin): (String, Origin)| {
            let image = origin.image.as_ref().map(|(_, id)| images.find(id));
            let report = |error: &anyhow::Error| say(format_args!("{error:#}"));
            Arc::new(Stored {
                image: image.and_then(|found| found.inspect_err(report).ok()),
                dir: dir.join(&id),
                is_whole: true.into(),
                origin,
                id,
            })
        };
        let all = Vec::from_iter(records.read_all()?.into_iter().map(load));
        for entry in fs::read_dir(&dir)? {
            let path = entry?.path();
            if !all.iter().any(|stored| stored.dir == path) {
                fs::remove_dir_all(path)?;
            }
        }
        let all = Mutex::new(all);
        Ok(Self { records, dir, all })
    }

    pub fn find(&self, is_it: impl Fn(&Stored) -> bool) -> Option<Arc<Stored>> {
        let all = lock(&self.all);
        let found = all.iter().find(|it| it.is_whole.load(Relaxed) && is_it(it));
        found.cloned()
    }

    pub fn like(&self, origin: &Origin) -> Option<Arc<Stored>> {
        origin.fingerprint.as_ref()?;
        self.find(|stored| stored.origin.fingerprint == origin.fingerprint)
    }

    /// The image that a reference named when it was last used.
    pub fn image_of(&self, reference: &Reference) -> Option<Arc<Image>> {
        let names = |it: &Stored| (it.origin.image.as_ref()).is_some_and(|it| it.0 == *reference);
        self.find(names)?.image.clone()
    }

    /// An empty directory, for [`finish`](Self::finish).
    pub fn begin(&self, origin: Origin, image: Option<Arc<Image>>) -> Result<Arc<Stored>> {
        let id = random_name::<8>()?;
        let stored = Arc::new(Stored {
            dir: self.dir.join(&id),
            is_whole: false.into(),
            id,
            origin,
            image,
        });
        make_private_directory(&stored.dir)?;
        lock(&self.all).push(stored.clone());
        Ok(stored)
    }

    pub fn finish(&self, stored: &Stored) -> Result<()> {
        for dir in [&stored.dir, &self.dir] {
            fs::File::open(dir)?.sync_all()?;
        }
        self.records.write(&stored.id, &stored.origin)?;
        stored.is_whole.store(true, Relaxed);
        Ok(())
    }

    pub fn collect(&self) -> Result<()> {
        let is_unused = |stored: &mut Arc<Stored>| Arc::strong_count(stored) == 1;
        let unused = Vec::from_iter(lock(&self.all).extract_if(.., is_unused));
        unused.iter().try_for_each(|stored| {
            self.records.remove(&stored.id)?;
            fs::remove_dir_all(&stored.dir).context("cannot remove an unused template")
        })
    }
}

impl Origin {
    pub fn start(&self, options: TemplateOptions) -> Result<Arc<Template>> {
        let (spec, options) = self.arguments(options)?;
        Ok(Template::start_with(&spec, &self.bundle, options)?)
    }

    fn arguments(&self, mut options: TemplateOptions) -> Result<(Vec<u8>, TemplateOptions)> {
        options.scratch = self.scratch;
        Ok((serde_json::to_vec(&self.spec)?, options))
    }
}

impl Stored {
    pub fn restore(&self, options: TemplateOptions) -> Result<Arc<Template>> {
        let (spec, options) = self.origin.arguments(options)?;
        let restored = Template::restore(&spec, &self.origin.bundle, options, &self.dir);
        restored.with_context(|| format!("cannot use the template in {}", self.dir.display()))
    }

    /// For a caller that can make another template. This one is then not offered again.
    pub fn restore_or_warn(&self, options: TemplateOptions) -> Option<Arc<Template>> {
        let restored = self.restore(options).inspect_err(|error| {
            self.is_whole.store(false, Relaxed);
            say(format_args!("{error:#}; it is made again"));
        });
        restored.ok()
    }
}
