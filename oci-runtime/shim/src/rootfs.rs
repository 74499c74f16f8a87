//! Mounts a container's root, as its snapshotter describes it.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use containerd_shim::protos::api;
use runxc_sys::IdMap;
use runxc_sys::mount::{self, Depth};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

pub struct Mount {
    kind: String,
    source: String,
    target: String,
    options: Vec<String>,
}

impl From<&api::Mount> for Mount {
    fn from(mount: &api::Mount) -> Self {
        Self {
            kind: mount.type_.clone(),
            source: mount.source.clone(),
            target: mount.target.clone(),
            options: mount.options.clone(),
        }
    }
}

pub fn mount_root(bundle: &Path, mounts: &[Mount]) -> Result<()> {
    for mount in mounts {
        // The path would lead through links that the image controls.
        anyhow::ensure!(
            mount.target.trim_matches('/').is_empty(),
            "a snapshotter's mount below the root is not supported"
        );
        let mounted = match mount.option("uidmap=").zip(mount.option("gidmap=")) {
            Some((uids, gids)) => {
                mount.attach_mapped(bundle, &IdMap::new(&map_text(uids), &map_text(gids))?)
            }
            None => mount.attach(bundle, &mount.options),
        };
        mounted.context("cannot mount the container's root")?;
    }
    Ok(())
}

/// containerd writes `CONTAINER:HOST:SIZE,...`.
fn map_text(ranges: &str) -> String {
    ranges.replace(':', " ").replace(',', "\n")
}

impl Mount {
    fn option(&self, start: &str) -> Option<&str> {
        self.options
            .iter()
            .find_map(|option| option.strip_prefix(start))
    }

    fn attach(&self, bundle: &Path, options: &[String]) -> Result<()> {
        let (kind, source) = (Some(&*self.kind), Some(&*self.source));
        Ok(containerd_shim::mount::mount_rootfs(
            kind,
            source,
            options,
            bundle.join("rootfs"),
        )?)
    }

    /// For a pod with a user namespace. An overlay cannot be mapped, but its layers can.
    fn attach_mapped(&self, bundle: &Path, ids: &IdMap) -> Result<()> {
        let attach_copy = |source: &str, place: &Path| {
            let copy = mount::clone(source, Depth::Top)?;
            ids.apply(&copy, Depth::Top)?;
            mount::attach(copy, File::open(place)?)
        };
        let Some(layers) = self.option("lowerdir=") else {
            return Ok(attach_copy(&self.source, &bundle.join("rootfs"))?);
        };
        let layers: Vec<_> = layers.split(':').collect();
        let places: Vec<_> = (0..layers.len())
            .map(|number| bundle.join(format!("layer{number}")))
            .collect();
        let attach_all = || {
            for (layer, place) in layers.iter().zip(&places) {
                fs::create_dir_all(place).and_then(|()| attach_copy(layer, place))?;
            }
            let is_replaced = |option: &&String| {
                ["uidmap=", "gidmap=", "lowerdir="]
                    .iter()
                    .any(|it| option.starts_with(it))
            };
            let mut options: Vec<_> = self
                .options
                .iter()
                .filter(|it| !is_replaced(it))
                .cloned()
                .collect();
            let names: Vec<_> = places.iter().map(|place| place.to_string_lossy()).collect();
            options.push(format!("lowerdir={}", names.join(":")));
            self.attach(bundle, &options)
        };
        let attached = attach_all();
        // The overlay has its own references.
        unmount_layers(bundle).and(attached)
    }
}

/// containerd removes a bundle with all that is in it, which must not be an image's layer.
fn unmount_layers(bundle: &Path) -> Result<()> {
    let places = (0..).map(|number| bundle.join(format!("layer{number}")));
    for place in places
        .take_while(|place| place.exists())
        .collect::<Vec<_>>()
        .iter()
        .rev()
    {
        unmount_all(place)?;
        fs::remove_dir(place)?;
    }
    Ok(())
}

pub fn unmount_root(bundle: &Path) -> Result<()> {
    unmount_layers(bundle).and(unmount_all(&bundle.join("rootfs")))
}

fn unmount_all(place: &Path) -> Result<()> {
    let flags = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
    loop {
        match unmount(place, flags) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error).context("cannot unmount the container's root"),
        }
    }
}
