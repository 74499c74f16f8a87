//! The processes that this program starts by executing itself again, and their entry point. One may
//! be [forked early](fork_helper) instead.
//!
//! A helper takes over before `main`, as runc's does. So a program that links this library needs no
//! call to it at its start.

mod clones;
mod early;
mod launcher;
mod overlay;
mod spare_jail;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use runxc_error::{Context, Result};
use runxc_ipc::reexec;
use runxc_monitor::jail;
use runxc_sys::{fork, report};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

pub use self::clones::{CLONE_NAME, CloneSpec};
pub use self::early::fork_helper;
pub use self::launcher::{LauncherSpec, Placement};
pub use self::overlay::TEMPLATE_FILES;
use crate::namespaces::ProcessNamespaces;
use crate::proxy::ExecProxy;
use crate::setup::SetupPeer;

#[derive(Serialize, Deserialize)]
pub enum Job {
    Launcher(Box<LauncherSpec>),
    Exec(Box<ExecProxy>, SetupPeer),
    /// Takes a container's files out of a monitor's jail. Exits with an errno.
    RemoveFromJail {
        jail: ProcessNamespaces,
        name: String,
    },
}

impl Job {
    /// `label` is for `ps`.
    pub fn spawn(self, label: &str) -> Result<Pid> {
        // The linker keeps the entry point of a library only if something refers to it.
        std::hint::black_box(&ENTRY);
        let started = early::give(&self).unwrap_or_else(|| reexec::spawn(label, &self));
        started.context("cannot start a helper process")
    }

    fn run(self) -> u8 {
        match self {
            Self::Launcher(spec) => spec.run(),
            Self::Exec(proxy, setup) => proxy.run(&setup),
            Self::RemoveFromJail { jail, name } => {
                let removed = jail.enter().and_then(|()| jail::detach(&name));
                removed.map_or_else(
                    |error| error.raw_os_error().unwrap_or(libc::EIO) as u8,
                    |()| 0,
                )
            }
        }
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = enter;

extern "C" fn enter() {
    // SAFETY: getauxval has no preconditions.
    let is_set_id = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    if !reexec::is_helper() {
        return;
    }
    if is_set_id {
        report::complain("a set-user-ID program cannot run containers: anyone could give it a job");
        fork::exit(fork::FAILED);
    }
    // SAFETY: nothing owns a descriptor yet.
    let closed = unsafe { fork::close_range(3, u32::MAX) };
    fork::exit(serve(|| closed.and_then(|()| reexec::take_job())))
}

/// Returns the helper's exit status.
fn serve(take_job: impl FnOnce() -> io::Result<Job>) -> u8 {
    // Only `ps` would notice a failure.
    let _ = rustix::thread::set_name(c"runxc:helper");
    // SAFETY: ignoring a signal runs no code, and the allocator may be tuned at any time.
    unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        // An arena for each thread would cost a proxy more than its threads ever allocate.
        #[cfg(target_env = "gnu")]
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    match take_job() {
        Ok(job) => catch_unwind(AssertUnwindSafe(|| job.run())).unwrap_or(fork::FAILED),
        Err(error) => {
            report::complain(format_args!("a helper did not get its job: {error}"));
            fork::FAILED
        }
    }
}
