//! Makes a file as the guest's user, so that the host's kernel gives it its owner, group and mode.

use std::cell::Cell;
use std::io;

use rustix::fs::Mode;
use virtiofsd::filesystem::{Context, Extensions};
use virtiofsd::soft_idmap::Id;

use crate::error::os_result;

/// Leaves an ID as it is.
const SAME: u32 = u32::MAX;

/// The server's own identity.
#[derive(Clone, Copy)]
pub struct Server {
    uid: u32,
    gid: u32,
    /// One that may not has its user's groups already.
    sets_groups: bool,
}

/// Who makes a file.
pub struct Creator {
    uid: u32,
    gid: u32,
    /// The supplementary groups by which it may write to the directory.
    groups: Vec<u32>,
    umask: u32,
}

impl Creator {
    pub fn new(context: Context, umask: u32, more: Extensions) -> Self {
        Self {
            uid: context.uid.into_inner(),
            gid: context.gid.into_inner(),
            groups: more.sup_gids.into_iter().map(Id::into_inner).collect(),
            umask,
        }
    }
}

/// Puts back what it holds of the server's identity.
struct Restore {
    uid: Option<u32>,
    gid: Option<u32>,
    groups: bool,
}

impl Server {
    pub fn current() -> Self {
        let uid = rustix::process::geteuid();
        // SAFETY: changes nothing. The kernel checks for the right, then faults on the list.
        let probe = os_result(unsafe { libc::syscall(libc::SYS_setgroups, 1, 0) });
        let may_set = probe.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT));
        Self {
            uid: uid.as_raw(),
            gid: rustix::process::getegid().as_raw(),
            sets_groups: uid.is_root() && may_set,
        }
    }

    /// Only the calling thread changes. The guest's root stands for the server's own user and group.
    pub fn act_as<T>(
        self,
        creator: &Creator,
        make: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let differs = |id: u32, own: u32| id != 0 && id != own;
        let mut restore = Restore {
            uid: None,
            gid: None,
            groups: false,
        };
        if self.sets_groups && creator.uid != 0 && !creator.groups.is_empty() {
            set_groups(&creator.groups)?;
            restore.groups = true;
        }
        if differs(creator.gid, self.gid) {
            set_effective(libc::SYS_setresgid, creator.gid)?;
            restore.gid = Some(self.gid);
        }
        // Last, because the capabilities go with it.
        if differs(creator.uid, self.uid) {
            set_effective(libc::SYS_setresuid, creator.uid)?;
            restore.uid = Some(self.uid);
        }
        // The host's kernel applies it unless the directory has a default ACL.
        set_umask(creator.umask);
        make()
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        let ids = [
            (libc::SYS_setresuid, self.uid),
            (libc::SYS_setresgid, self.gid),
        ];
        let set = |(call, id): (i64, Option<u32>)| id.map_or(Ok(()), |id| set_effective(call, id));
        let groups = || if self.groups { set_groups(&[]) } else { Ok(()) };
        let restored = ids.into_iter().try_for_each(set).and_then(|()| groups());
        // The thread would otherwise serve every later request as this user.
        restored.expect("a thread can take back its real IDs");
    }
}

/// It is the thread's own, and nothing else there changes it.
fn set_umask(mask: u32) {
    thread_local!(static LAST: Cell<Option<u32>> = const { Cell::new(None) });
    if LAST.replace(Some(mask)) != Some(mask) {
        rustix::process::umask(Mode::from_raw_mode(mask));
    }
}

/// libc's functions would change every thread.
fn set_effective(call: i64, id: u32) -> io::Result<()> {
    // SAFETY: both calls take three numbers.
    os_result(unsafe { libc::syscall(call, SAME, id, SAME) }).map(drop)
}

fn set_groups(groups: &[u32]) -> io::Result<()> {
    // SAFETY: the length is that of the list.
    os_result(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })?;
    Ok(())
}
