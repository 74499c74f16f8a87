//! What systemd passes to a service: listening sockets, and a socket to notify.

use std::env;

use anyhow::{Context, Result};
use runxc_lifecycle::Container;

/// How many sockets come before those of `--preserve-fds`, and the variables that name them.
pub fn activation() -> Result<(u32, Vec<String>)> {
    let is_ours = env::var("LISTEN_PID").is_ok_and(|pid| pid == std::process::id().to_string());
    let Some(count) = env::var("LISTEN_FDS").ok().filter(|_| is_ours) else {
        return Ok(Default::default());
    };
    let mut variables = vec![format!("LISTEN_FDS={count}"), "LISTEN_PID=1".into()];
    variables.extend(env::var("LISTEN_FDNAMES").map(|names| format!("LISTEN_FDNAMES={names}")));
    let number = count
        .parse()
        .with_context(|| format!("LISTEN_FDS is {count:?}"))?;
    Ok((number, variables))
}

pub fn manager() -> Option<std::ffi::OsString> {
    env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty())
}

/// Under a service manager, a detached start returns only when the container is ready.
pub fn start(container: &mut Container, is_detached: bool) -> Result<()> {
    let notifier = manager()
        .map(|name| container.notifier(&name))
        .transpose()?;
    container.start()?;
    match notifier.flatten() {
        Some(notifier) if is_detached => notifier.pass_on(container.proxy_pid())?,
        Some(notifier) => {
            let pass_on = || {
                notifier
                    .pass_on(std::process::id() as i32)
                    .inspect_err(|error| log::warn!("{error}"))
            };
            std::thread::Builder::new().spawn(pass_on)?;
        }
        None => {}
    }
    Ok(())
}
