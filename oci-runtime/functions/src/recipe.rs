//! Gathers what a template is made from, and tells whether that has changed.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use runxc_image::{Image, Progress};
use runxc_lifecycle::Template;
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::bundle;
use crate::config::Function;
use crate::state::{Origin, State};
use crate::support::say;

/// Looking at more files than this would cost more than a boot.
const MAX_FILES: usize = 2000;

pub struct Recipe {
    /// With the image's port, if it had none.
    pub function: Function,
    pub image: Option<Arc<Image>>,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Function { has_network: bool },
    Sandbox,
}

pub enum Pull {
    Always(Box<dyn Fn(Progress) + Send>),
    /// At a start, when the registry may be down.
    OrUseStored(Box<dyn Fn(Progress) + Send>),
    Never(Option<Arc<Image>>),
}

impl Recipe {
    pub fn new(
        name: &str,
        mut function: Function,
        purpose: Purpose,
        pull: Pull,
        state: Option<&State>,
    ) -> Result<Self> {
        let image = pull.image_of(&function, state)?;
        if let Some((image, state)) = image.as_ref().zip(state)
            && purpose != Purpose::Sandbox
        {
            let config = &image.config;
            let has_command = [&config.entrypoint, &config.cmd, &function.command];
            let has_command = has_command.into_iter().flatten().any(|it| !it.is_empty());
            ensure!(
                has_command,
                "the image has no entrypoint, so it needs a `command`"
            );
            function.port = function.port.or(config.only_port());
            // Images leave this file to their engine.
            (function.volumes.entry("/etc/hosts".into())).or_insert(state.dir.join("hosts"));
        }
        let (mut spec, dir) = bundle::describe(name, &function, image.as_deref())?;
        if purpose == Purpose::Sandbox {
            bundle::make_sandbox(&mut spec, function.scratch.0)?;
        }
        let (vm, mut files) = Template::inputs(&serde_json::to_vec(&spec)?, dir)?;
        state.map_or(Ok(()), |state| check_secrets(name, state, &files))?;
        // An image's ID is in its path.
        files.retain(|path| image.as_ref().is_none_or(|image| image.root != *path));
        let Function {
            command,
            port,
            ready,
            warm_up,
            scratch,
            ..
        } = &function;
        let facts = format!(
            "{spec} {vm} {:?}",
            (purpose, command, port, ready, warm_up, scratch)
        );
        let origin = Origin {
            bundle: dir.into(),
            scratch: scratch.0,
            image: (function.image.clone()).zip(image.as_ref().map(|image| image.id())),
            fingerprint: fingerprint(&facts, &files),
            spec,
        };
        Ok(Self {
            function,
            image,
            origin,
        })
    }
}

impl Pull {
    fn image_of(self, function: &Function, state: Option<&State>) -> Result<Option<Arc<Image>>> {
        let Some(reference) = &function.image else {
            return Ok(None);
        };
        let state = state.context("`image` needs a restart here, to open the state")?;
        let pull = |on_progress| state.images.pull(reference, state.max_image, on_progress);
        Ok(Some(match self {
            Self::Always(on_progress) => pull(&*on_progress)?,
            Self::OrUseStored(on_progress) => pull(&*on_progress).or_else(|error| {
                let stored = state.templates.image_of(reference);
                let warn = format!("{error:#}; the stored image is used");
                stored.inspect(|_| say(warn)).ok_or(error)
            })?,
            Self::Never(image) => {
                image.context("its image is no longer stored; deploy it again")?
            }
        }))
    }
}

fn check_secrets(name: &str, state: &State, trees: &[PathBuf]) -> Result<()> {
    let trees = Vec::from_iter(trees.iter().flat_map(|tree| tree.canonicalize()));
    let is_shown = |path: &Path| trees.iter().any(|tree| path.starts_with(tree));
    ensure!(
        !is_shown(&state.dir),
        "the guest could read the state in {}",
        state.dir.display()
    );
    for key in state
        .keys
        .iter()
        .flat_map(|key| key.canonicalize())
        .filter(|key| is_shown(key))
    {
        say(format_args!(
            "warning: {name} can read the API key in {}; move that file",
            key.display()
        ));
    }
    Ok(())
}

/// `None` if the trees are too large, or cannot be read.
fn fingerprint(facts: &str, trees: &[impl AsRef<Path>]) -> Option<String> {
    let mut hasher = Sha256::new_with_prefix(facts);
    let files = trees
        .iter()
        .flat_map(|top| WalkDir::new(top).sort_by_file_name());
    for (count, file) in files.enumerate() {
        let file = file.ok().filter(|_| count < MAX_FILES)?;
        let about = file.metadata().ok()?;
        let stamp = (
            file.path(),
            about.ino(),
            about.len(),
            about.ctime(),
            about.ctime_nsec(),
        );
        hasher.update(format!("{stamp:?}"));
    }
    Some(hex::encode(hasher.finalize()))
}

#[test]
fn a_fingerprint_follows_every_file_of_a_small_tree() {
    let dir = tempfile::tempdir().unwrap();
    let now = || fingerprint("", &[dir.path()]);
    std::fs::write(dir.path().join("app"), "1").unwrap();
    let before = now();
    assert!(before.is_some() && before == now() && before != fingerprint("new", &[dir.path()]));
    std::fs::write(dir.path().join("app"), "22").unwrap();
    assert_ne!(before, now());
    (0..MAX_FILES).for_each(|n| std::fs::write(dir.path().join(n.to_string()), "").unwrap());
    assert_eq!(now(), None);
}
