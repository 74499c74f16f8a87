//! The shim's life: it serves the task API until its last container is deleted.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use containerd_shim::Flags;
use containerd_shim::protos::shim_async::create_task;
use containerd_shim::protos::ttrpc::asynchronous::Server;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use crate::bootstrap::{EVENTS_VARIABLE, socket_path};
use crate::events::Events;
use crate::reaper::Reaper;
use crate::service::{Api, Service};
use crate::task::Surroundings;

/// The messages of the two are the same.
const API_NAMES: [&str; 2] = ["containerd.task.v2.Task", "containerd.task.v3.Task"];
const FAREWELL_LIMIT: Duration = Duration::from_secs(5);

pub async fn serve(flags: &Flags) -> Result<()> {
    // `start` passes on what arrives here, until it is closed.
    rustix::stdio::dup2_stderr(std::io::stdout())?;
    // Signals to containerd are not meant for the pods.
    rustix::process::setsid()?;
    let _ignored = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    containerd_shim::logger::init(flags.debug, "warn", &flags.namespace, &flags.id)?;

    let namespace = flags.namespace.clone();
    let events = Events::start(&std::env::var(EVENTS_VARIABLE)?, namespace.clone());
    let service = Arc::new(Service::new(Surroundings {
        namespace,
        events: events.clone(),
        reaper: Reaper::start()?,
    }));
    let socket = socket_path(&flags.socket);
    let listener =
        bind(socket).with_context(|| format!("cannot listen at {}", socket.display()))?;
    let mut server = Server::new().add_listener(listener.try_into()?);
    for name in API_NAMES {
        let methods = create_task(Arc::new(Api(service.clone()))).into_values();
        server = server.register_service(methods.map(|all| (name.to_owned(), all)).collect());
    }
    server.start().await?;
    let null = File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;

    service.shutdown.notified().await;
    let _ = fs::remove_file(socket);
    if timeout(FAREWELL_LIMIT, events.flush()).await.is_err() {
        log::warn!("containerd has not taken the last events");
    }
    let _ = timeout(FAREWELL_LIMIT, server.shutdown()).await;
    Ok(())
}

/// `start` has found that nobody listens there.
fn bind(socket: &Path) -> std::io::Result<UnixListener> {
    let mut dirs = DirBuilder::new();
    (dirs.recursive(true).mode(0o700)).create(socket.with_file_name(""))?;
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)?;
    fs::set_permissions(socket, fs::Permissions::from_mode(0o600))?;
    Ok(listener)
}
