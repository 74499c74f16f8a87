//! Changes of identity and privilege. They apply to the calling thread, so make them before
//! starting another.

use std::io;

use rustix::io::Errno;
use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// Becomes root of the current user namespace, with no supplementary group.
pub fn become_root() -> io::Result<()> {
    match thread::set_thread_groups(&[]) {
        // A namespace that an unprivileged user mapped forbids the call.
        Ok(()) | Err(Errno::PERM) => {}
        Err(error) => return Err(error.into()),
    }
    thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    // Engines and later commands open this process's namespaces through /proc.
    Ok(set_dumpable_behavior(DumpableBehavior::Dumpable)?)
}

/// Gives up for good every capability but `keep`, and any gain through exec.
pub fn restrict_to(keep: CapabilitySet) -> io::Result<()> {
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
    let keep = keep & thread::capabilities(None)?.permitted;
    let sets = CapabilitySets {
        effective: keep,
        permitted: keep,
        inheritable: CapabilitySet::empty(),
    };
    thread::set_capabilities(None, sets)?;
    Ok(thread::set_no_new_privs(true)?)
}

/// Whether this process is root of the whole machine, not only of a user namespace.
pub fn is_host_root() -> bool {
    let identity = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    rustix::process::geteuid().is_root()
        && std::fs::read_to_string("/proc/self/uid_map").map_or(true, identity)
}
