//! Changes of identity and privilege. They apply to the calling thread, so make them before
//! starting another.

use std::io;

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// Becomes root of the current user namespace, with no supplementary group.
pub fn become_root() -> io::Result<()> {
    set_ids(0, 0, &[])
}

/// Gives up for good every capability but `keep`, and any gain through exec.
pub fn restrict_to(keep: CapabilitySet) -> io::Result<()> {
    restrict_as(0, 0, &[], keep)
}

/// Like [`restrict_to`], as the given user.
pub fn restrict_as(uid: u32, gid: u32, groups: &[u32], keep: CapabilitySet) -> io::Result<()> {
    for bit in 0..u64::BITS {
        let capability = CapabilitySet::from_bits_retain(1 << bit);
        if !keep.contains(capability) {
            match thread::remove_capability_from_bounding_set(capability) {
                Ok(()) => {}
                Err(Errno::INVAL) => break,
                Err(error) => return Err(error.into()),
            }
        }
    }
    thread::set_keep_capabilities(true)?;
    set_ids(uid, gid, groups)?;
    keep_only(keep)
}

/// Has one thread of a process of root act as a user, and gives up every capability but `keep`.
/// Its real IDs stay root's, so that user cannot trace it and reach the other threads.
pub fn act_as((uid, gid): (u32, u32), groups: &[u32], keep: CapabilitySet) -> io::Result<()> {
    set_groups(uid, gid, groups)?;
    thread::set_thread_res_gid(None, Gid::from_raw(gid), None)?;
    thread::set_thread_res_uid(None, Uid::from_raw(uid), None)?;
    set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    keep_only(keep)
}

fn keep_only(keep: CapabilitySet) -> io::Result<()> {
    let keep = keep & thread::capabilities(None)?.permitted;
    let sets = CapabilitySets {
        effective: keep,
        permitted: keep,
        inheritable: CapabilitySet::empty(),
    };
    thread::set_capabilities(None, sets)?;
    Ok(thread::set_no_new_privs(true)?)
}

fn set_groups(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    // To the kernel, -1 means "leave it as it is", which would leave root.
    if [uid, gid].iter().chain(groups).any(|&id| id == u32::MAX) {
        return Err(Errno::INVAL.into());
    }
    let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
    match thread::set_thread_groups(&groups) {
        // A namespace that an unprivileged user mapped forbids the call.
        Ok(()) | Err(Errno::PERM) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn set_ids(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    set_groups(uid, gid, groups)?;
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    // Engines and later commands open this process's namespaces through /proc.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// Whether this process is root of the whole machine, not only of a user namespace.
pub fn is_host_root() -> bool {
    let identity = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    rustix::process::geteuid().is_root()
        && std::fs::read_to_string("/proc/self/uid_map").map_or(true, identity)
}
