//! The first process of a runxc VM. It runs containers for the host.
//!
//! Each connection from the host has a thread, which blocks as it likes. Every container has a PID
//! namespace with its own reaper, so a thread waits only for the child that it forked.

mod agent;
mod boot;
mod cgroup;
mod clock;
mod container;
mod dial;
mod disks;
mod files;
mod host_sockets;
mod identity;
mod linger;
mod network;
mod offload;
mod page_cache;
mod process;
mod process_list;
mod resolver;
mod rootfs;
mod server;
mod session;
mod slots;
mod sys;
mod tasks;
mod threads;
mod tunnel;
mod vsock;

use std::fs;

use anyhow::Result;

fn main() {
    if std::process::id() != 1 {
        eprintln!("guest-init is the first process of a runxc VM, and of no use elsewhere");
        std::process::exit(2);
    }
    std::panic::set_hook(Box::new(|panic| die(&panic.to_string())));
    if let Err(error) = run() {
        die(&sys::describe(&error));
    }
}

fn run() -> Result<()> {
    boot::prepare()?;
    network::start()?;
    page_cache::start_ageing()?;
    server::serve()
}

/// Writes to the kernel's log, which the host shows when the VM fails.
fn log(message: &str) {
    // There is nowhere else to say it.
    let _ = fs::write("/dev/kmsg", format!("<2>guest-init: {message}\n"));
}

/// The kernel panics when its first process exits, and the host reports that with the log.
fn die(message: &str) -> ! {
    log(message);
    sys::exit(1)
}
