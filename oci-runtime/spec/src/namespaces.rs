//! `linux.namespaces`: which ones the proxy makes, and which it joins.

use std::collections::HashSet;
use std::path::PathBuf;

use oci_spec::runtime::{Linux, LinuxIdMapping, LinuxNamespaceType as Kind};
use runxc_error::{Error, Result};

use crate::items;

/// `None` is a new namespace.
#[derive(Debug, Default)]
pub struct Namespaces {
    pub network: Option<PathBuf>,
    pub pid: Option<PathBuf>,
    pub ipc: Option<PathBuf>,
    pub uts: Option<PathBuf>,
    pub user: UserNamespace,
}

#[derive(Debug, Default)]
pub enum UserNamespace {
    #[default]
    Inherited,
    Existing(PathBuf),
    New {
        uids: Vec<LinuxIdMapping>,
        gids: Vec<LinuxIdMapping>,
    },
}

impl Namespaces {
    pub fn parse(linux: &Linux) -> Result<Self> {
        let (uids, gids) = (items(linux.uid_mappings()), items(linux.gid_mappings()));
        let (mut parsed, mut seen) = (Self::default(), HashSet::new());
        for (index, namespace) in items(linux.namespaces()).iter().enumerate() {
            let field = format!("linux.namespaces[{index}]");
            let path = namespace
                .path()
                .clone()
                .filter(|path| !path.as_os_str().is_empty());
            if !seen.insert(namespace.typ() as u32) {
                return Err(Error::invalid(field, "its type appears twice"));
            }
            if path.as_ref().is_some_and(|path| path.is_relative()) {
                return Err(Error::invalid(field, "its path must be absolute"));
            }
            match (namespace.typ(), path) {
                (Kind::Network, path) => parsed.network = path,
                (Kind::Pid, path) => parsed.pid = path,
                (Kind::Ipc, path) => parsed.ipc = path,
                (Kind::Uts, path) => parsed.uts = path,
                (Kind::User, Some(path)) => parsed.user = UserNamespace::Existing(path),
                (Kind::User, None) => parsed.user = new_user_namespace(uids, gids)?,
                (Kind::Mount | Kind::Time, Some(_)) => {
                    return Err(Error::refused(
                        field,
                        "a VM cannot join this namespace of the host",
                    ));
                }
                // The guest gives each container its own.
                (Kind::Mount | Kind::Time | Kind::Cgroup, _) => {}
            }
        }
        let required = [
            (Kind::Network, "network", "--network host"),
            (Kind::Pid, "pid", "--pid host"),
            (Kind::Ipc, "ipc", "--ipc host"),
            (Kind::Uts, "uts", "--uts host"),
        ];
        for (kind, name, flag) in required {
            if !seen.contains(&(kind as u32)) {
                return Err(Error::refused(
                    format!("linux.namespaces without {name:?} ({flag})"),
                    format!(
                        "a VM has its own kernel, and cannot share the host's {name} namespace"
                    ),
                ));
            }
        }
        if matches!(parsed.user, UserNamespace::Inherited) && uids.len() + gids.len() > 0 {
            return Err(Error::invalid(
                "linux.uidMappings",
                "there is no user namespace",
            ));
        }
        Ok(parsed)
    }
}

fn new_user_namespace(uids: &[LinuxIdMapping], gids: &[LinuxIdMapping]) -> Result<UserNamespace> {
    for (field, mappings) in [("linux.uidMappings", uids), ("linux.gidMappings", gids)] {
        if !mappings
            .iter()
            .any(|range| range.container_id() == 0 && range.size() > 0)
        {
            return Err(Error::invalid(field, "a user namespace must map ID 0"));
        }
    }
    Ok(UserNamespace::New {
        uids: uids.to_vec(),
        gids: gids.to_vec(),
    })
}
