//! Detached copies of a container's volumes.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use runxc_error::{Context, Result};
use runxc_ipc::parcel::fd;
use runxc_spec::{HostMount, Rootfs};
use runxc_sys::IdMap;
use runxc_sys::mount::{self, Depth};
use serde::{Deserialize, Serialize};

use crate::namespaces::map_text;

pub const INERT: u64 = libc::MOUNT_ATTR_NODEV | libc::MOUNT_ATTR_NOSUID;

/// The volumes whose IDs are mapped, in their order. That takes root of the host, so it is done
/// before the container's user namespace is entered.
#[derive(Default, Serialize, Deserialize)]
pub struct Mapped(VecDeque<Volume>);

#[derive(Serialize, Deserialize)]
struct Volume(#[serde(with = "fd")] OwnedFd);

/// A volume that a VM's containers have in common.
#[derive(Serialize, Deserialize)]
pub struct CommonVolume {
    /// In the jail.
    pub(crate) name: String,
    #[serde(with = "fd")]
    pub(crate) tree: OwnedFd,
}

fn is_mapped(step: &HostMount) -> bool {
    matches!(
        step,
        HostMount::Volume {
            id_map: Some(_),
            ..
        }
    )
}

impl Mapped {
    pub fn open(plan: &Rootfs) -> Result<Self> {
        let all = plan.mounts.iter().filter(|step| is_mapped(step));
        let volumes = all.filter_map(|step| open(step).transpose());
        volumes
            .map(|volume| volume.map(Volume))
            .collect::<Result<_>>()
            .map(Self)
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(|volume| volume.0.as_fd())
    }

    /// `None` for a mount that is no volume.
    pub(crate) fn take_or_open(&mut self, step: &HostMount) -> Result<Option<OwnedFd>> {
        let taken = self.0.pop_front_if(|_| is_mapped(step));
        taken.map_or_else(|| open(step), |volume| Ok(Some(volume.0)))
    }
}

impl CommonVolume {
    /// Without the mounts in it. `source` is that of one of the plan's volumes.
    pub fn open(plan: &Rootfs, source: &Path, name: String) -> Result<Self> {
        let id_map = plan.mounts.iter().find_map(|step| match step {
            HostMount::Volume {
                source: own,
                id_map,
                ..
            } if own == source => id_map.clone(),
            _ => None,
        });
        let step = HostMount::Volume {
            source: source.into(),
            depth: Depth::Top,
            read_only: None,
            follows_host: false,
            id_map,
        };
        let volume = open(&step)?.expect("it is a volume");
        mount::restrict(&volume, INERT, Depth::Top)
            .context(format_args!("cannot mount {}", source.display()))?;
        Ok(Self { name, tree: volume })
    }
}

fn open(step: &HostMount) -> Result<Option<OwnedFd>> {
    let HostMount::Volume {
        source,
        depth,
        read_only,
        follows_host,
        id_map,
    } = step
    else {
        return Ok(None);
    };
    let open = || {
        let volume = mount::clone(source, *depth)?;
        if let Some(depth) = read_only {
            mount::make_read_only(&volume, *depth)?;
        }
        if !follows_host {
            mount::make_private(&volume)?;
        }
        io::Result::Ok(volume)
    };
    let volume = open().context(format_args!("cannot mount {}", source.display()))?;
    if let Some(wanted) = id_map {
        let mapped = IdMap::new(&map_text(&wanted.uids), &map_text(&wanted.gids))
            .and_then(|it| it.apply(&volume, wanted.depth));
        let what = format!(
            "cannot map the IDs of {}, which takes root and a file system that can",
            source.display()
        );
        mapped.context(what)?;
    }
    Ok(Some(volume))
}
