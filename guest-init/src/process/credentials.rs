//! Who a process is, and what it may do. All of this runs in the forked child.

use anyhow::{Context, Result};
use runxc_protocol::{Capabilities, Process, Scheduler, Seccomp};
use rustix::fs::{Gid, Uid};
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::Launch;
use crate::sys::check;

/// Applies the settings that take privileges.
pub fn tune(launch: &Launch) -> Result<()> {
    let process = launch.process;
    for limit in &process.rlimits {
        let value = libc::rlimit {
            rlim_cur: limit.soft,
            rlim_max: limit.hard,
        };
        // SAFETY: the pointer is to a live rlimit.
        check(unsafe { libc::setrlimit(limit.resource, &value) })
            .with_context(|| format!("error setting rlimit type {}", limit.resource))?;
    }
    if let Some(scheduler) = &process.scheduler {
        schedule(scheduler).context("error setting scheduler")?;
    }
    if let Some(personality) = launch.personality {
        // SAFETY: personality takes no pointer.
        check(unsafe { libc::personality(personality.into()) }).context("set the personality")?;
    }
    if process.no_new_privileges {
        thread::set_no_new_privs(true)?;
    }
    Ok(())
}

fn schedule(scheduler: &Scheduler) -> std::io::Result<i64> {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: scheduler.policy,
        sched_flags: scheduler.flags,
        sched_nice: scheduler.nice,
        sched_priority: scheduler.priority,
        sched_runtime: scheduler.runtime,
        sched_deadline: scheduler.deadline,
        sched_period: scheduler.period,
    };
    // SAFETY: the pointer is to a live sched_attr that states its own size.
    check(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) })
}

/// Takes on the user, groups and capabilities.
pub fn assume(process: &Process) -> Result<()> {
    let known = limit_bounding_set(process.capabilities.bounding)?;
    thread::set_keep_capabilities(true)?;
    let groups = process.additional_gids.iter().copied().map(Gid::from_raw);
    thread::set_thread_groups(&groups.collect::<Vec<_>>()).context("setgroups")?;
    thread::set_thread_gid(Gid::from_raw(process.gid)).context("setgid")?;
    thread::set_thread_uid(Uid::from_raw(process.uid)).context("setuid")?;
    thread::set_keep_capabilities(false)?;
    grant(&process.capabilities, known).context("unable to apply caps")
}

/// Returns the capabilities that this kernel knows.
fn limit_bounding_set(bounding: u64) -> Result<u64> {
    let mut known = 0;
    for capability in each(u64::MAX) {
        let result = match bounding & capability.bits() {
            0 => thread::remove_capability_from_bounding_set(capability),
            _ => thread::capability_is_in_bounding_set(capability).map(drop),
        };
        match result {
            Err(Errno::INVAL) => break,
            other => other.context("unable to apply bounding set")?,
        }
        known |= capability.bits();
    }
    Ok(known)
}

fn grant(wanted: &Capabilities, known: u64) -> rustix::io::Result<()> {
    let set = |bits| CapabilitySet::from_bits_retain(bits & known);
    let sets = CapabilitySets {
        effective: set(wanted.effective),
        permitted: set(wanted.permitted),
        inheritable: set(wanted.inheritable),
    };
    thread::set_capabilities(None, sets)?;
    // The kernel refuses the rest, which runc lets pass.
    let ambient = wanted.ambient & wanted.permitted & wanted.inheritable & known;
    each(ambient).try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))
}

fn each(bits: u64) -> impl Iterator<Item = CapabilitySet> {
    let singles = (0..u64::BITS).map(move |n| bits & (1 << n));
    singles
        .filter(|bit| *bit != 0)
        .map(CapabilitySet::from_bits_retain)
}

pub fn filter_system_calls(seccomp: Option<&Seccomp>) -> Result<()> {
    let Some(Seccomp { program, flags }) = seccomp else {
        return Ok(());
    };
    let len = program.len() / size_of::<libc::sock_filter>();
    let filter = libc::sock_fprog {
        len: len.try_into().context("the seccomp filter is too long")?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel only copies `len` instructions from `program`, at any alignment.
    check(unsafe { libc::syscall(libc::SYS_seccomp, mode, *flags, &raw const filter) })
        .context("unable to init seccomp")?;
    Ok(())
}
