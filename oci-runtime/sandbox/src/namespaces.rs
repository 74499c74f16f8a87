//! The host's namespaces that helpers make and join.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;

use oci_spec::runtime::LinuxIdMapping;
use runxc_error::{Context, Error, Result};
use runxc_ipc::parcel::{fd, optional_fd};
use runxc_spec::{Namespaces, UserNamespace};
use runxc_sys::process::Process;
use runxc_sys::{FileId, privileges};
use rustix::io::Errno;
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};

/// The existing namespaces that a container joins.
#[derive(Default, Serialize, Deserialize)]
pub struct Joined {
    #[serde(with = "optional_fd")]
    pub network: Option<File>,
    #[serde(with = "optional_fd")]
    pub pid: Option<File>,
    #[serde(with = "optional_fd")]
    pub ipc: Option<File>,
    #[serde(with = "optional_fd")]
    pub uts: Option<File>,
    #[serde(with = "optional_fd")]
    pub user: Option<File>,
}

impl Joined {
    pub fn open(namespaces: &Namespaces) -> Result<Self> {
        let open = |path: Option<&Path>| path.map(open_namespace).transpose();
        Ok(Self {
            network: open(namespaces.network.as_deref())?,
            pid: open(namespaces.pid.as_deref())?,
            ipc: open(namespaces.ipc.as_deref())?,
            uts: open(namespaces.uts.as_deref())?,
            user: match &namespaces.user {
                UserNamespace::Existing(path) => other_user_namespace(open_namespace(path)?)?,
                _ => None,
            },
        })
    }

    fn others(&self) -> [(&Option<File>, LinkNameSpaceType, UnshareFlags); 4] {
        [
            (
                &self.network,
                LinkNameSpaceType::Network,
                UnshareFlags::NEWNET,
            ),
            (
                &self.ipc,
                LinkNameSpaceType::InterProcessCommunication,
                UnshareFlags::NEWIPC,
            ),
            (
                &self.uts,
                LinkNameSpaceType::HostNameAndNISDomainName,
                UnshareFlags::NEWUTS,
            ),
            (
                &self.pid,
                LinkNameSpaceType::ProcessID,
                UnshareFlags::NEWPID,
            ),
        ]
    }

    pub fn try_clone(&self) -> Result<Self> {
        let copy = |file: &Option<File>| {
            let copy = file.as_ref().map(File::try_clone).transpose();
            copy.context("cannot copy a descriptor")
        };
        Ok(Self {
            network: copy(&self.network)?,
            pid: copy(&self.pid)?,
            ipc: copy(&self.ipc)?,
            uts: copy(&self.uts)?,
            user: copy(&self.user)?,
        })
    }

    /// Returns the kinds that are left to be made.
    pub(crate) fn enter(&self) -> Result<UnshareFlags> {
        let (mut new, mut denied) = (UnshareFlags::NEWNS, Vec::new());
        let join = |file: &File, kind| move_into_link_name_space(file.as_fd(), Some(kind));
        for (file, kind, flag) in self.others() {
            match file.as_ref().map(|file| (file, join(file, kind))) {
                None => new |= flag,
                // The user namespace may give the right, or take it away: try on both sides.
                Some((file, Err(Errno::PERM))) => denied.push((file, kind)),
                Some((_, joined)) => {
                    joined.context(format_args!("cannot join the {kind:?} namespace"))?
                }
            }
        }
        let user = self.user.iter().map(|file| (file, LinkNameSpaceType::User));
        for (file, kind) in user.chain(denied) {
            join(file, kind).context(format_args!("cannot join the {kind:?} namespace"))?;
        }
        Ok(new)
    }
}

/// Namespaces of a running proxy or monitor, for a helper to join.
#[derive(Serialize, Deserialize)]
pub struct ProcessNamespaces(Vec<Namespace>);

#[derive(Serialize, Deserialize)]
struct Namespace(#[serde(with = "fd")] File);

impl ProcessNamespaces {
    /// All but its PID namespace.
    pub fn of_proxy(proxy: Process) -> Result<Self> {
        Self::open(
            proxy,
            &["net", "ipc", "uts", "mnt"],
            "cannot open the container's namespaces",
        )
    }

    /// The process's user namespace, and then those named, in the order in which to join them.
    pub(crate) fn open(process: Process, names: &[&str], what: &str) -> Result<Self> {
        let mut all = Vec::from_iter(other_user_namespace(
            process.namespace("user").context(what)?,
        )?);
        for name in names {
            all.push(process.namespace(name).context(what)?);
        }
        Ok(Self(all.into_iter().map(Namespace).collect()))
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = std::os::fd::BorrowedFd<'_>> {
        self.0.iter().map(|namespace| namespace.0.as_fd())
    }

    /// The calling process must have one thread. It becomes root of the user namespace.
    pub(crate) fn enter(self) -> io::Result<()> {
        for Namespace(file) in self.0 {
            move_into_link_name_space(file.as_fd(), None)?;
        }
        privileges::become_root()
    }
}

fn open_namespace(path: &Path) -> Result<File> {
    let what = format!("cannot open the namespace {}", path.display());
    // Opening a FIFO would block.
    if rustix::fs::statfs(path).context(&what)?.f_type != libc::NSFS_MAGIC {
        return Err(Error::invalid(
            "linux.namespaces",
            format!("{} is not a namespace", path.display()),
        ));
    }
    File::open(path).context(what)
}

/// Linux does not let a process join the user namespace that it is in.
fn other_user_namespace(namespace: File) -> Result<Option<File>> {
    let own = File::open("/proc/self/ns/user").and_then(|own| FileId::of(&own));
    let same = own.and_then(|own| Ok(own == FileId::of(&namespace)?));
    Ok((!same.context("cannot compare user namespaces")?).then_some(namespace))
}

pub fn unshare(kinds: UnshareFlags) -> Result<()> {
    // SAFETY: only unsharing the descriptor table is unsafe, and these are namespaces.
    unsafe { unshare_unsafe(kinds) }.context("cannot make namespaces")
}

/// As /proc/PID/uid_map takes it.
pub fn map_text(ranges: &[LinuxIdMapping]) -> String {
    let line =
        |it: &LinuxIdMapping| format!("{} {} {}\n", it.container_id(), it.host_id(), it.size());
    ranges.iter().map(line).collect()
}

/// Maps the IDs of the launcher's new user namespace.
pub fn map_ids(pid: i32, uids: &[LinuxIdMapping], gids: &[LinuxIdMapping]) -> Result<()> {
    let privileged = rustix::process::geteuid().is_root();
    for (kind, ranges) in [("uid", uids), ("gid", gids)] {
        let text = map_text(ranges);
        let what = format!("cannot apply linux.{kind}Mappings");
        if privileged || matches!(ranges, [only] if only.size() == 1) {
            if !privileged && kind == "gid" {
                fs::write(format!("/proc/{pid}/setgroups"), "deny").context(&what)?;
            }
            fs::write(format!("/proc/{pid}/{kind}_map"), text).context(what)?;
            continue;
        }
        let mut tool = Command::new(format!("new{kind}map"));
        let output = tool
            .arg(pid.to_string())
            .args(text.split_whitespace())
            .output();
        let output = output.context(format_args!("{what} with new{kind}map"))?;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr);
            return Err(Error::Failed(format!("{what}: {}", message.trim())));
        }
    }
    Ok(())
}
