//! containerd's shim for runxc. One runs for each Kubernetes pod, or for each other container.

mod bootstrap;
mod bundle;
mod events;
mod failure;
mod job;
mod metrics;
mod port_forward;
mod process;
mod reaper;
mod rootfs;
mod server;
mod service;
mod streams;
mod task;

use std::process::ExitCode;

use anyhow::{Result, bail};

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}: {error:#}", env!("CARGO_PKG_NAME"));
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let flags = containerd_shim::parse(&arguments)?;
    // The reaper counts on running on the main thread.
    let threads = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_all().build()
    };
    match flags.action.as_str() {
        _ if flags.version => {
            println!("{} {}", env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        _ if flags.info => bootstrap::describe(),
        "start" => threads()?.block_on(bootstrap::start(&flags)),
        "delete" => bootstrap::clean_up(&flags),
        "" if !flags.socket.is_empty() => {
            let threads = threads()?;
            let served = threads.block_on(server::serve(&flags));
            threads.shutdown_background();
            served
        }
        _ => bail!(
            "only containerd runs this program, for the runtime {}",
            bootstrap::RUNTIME
        ),
    }
}
