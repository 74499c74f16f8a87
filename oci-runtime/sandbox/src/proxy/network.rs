//! The proxy that started a VM keeps the guest's network a copy of its own namespace.

use std::path::Path;
use std::sync::Arc;

use runxc_error::{Context, Error, Result};
use runxc_ipc::channel::{Channel, Listener};
use runxc_ipc::messages::network::{SyncReply, SyncRequest};
use runxc_monitor::{Client, TIME_LIMIT};
use runxc_network::{self as network, Mirror, Options, Watcher};
use runxc_sys::BACK_OFF;
use runxc_sys::report::complain;

pub struct Network {
    mirror: Mirror,
    socket: Listener,
}

impl Network {
    /// Call this while the host's /dev is in sight.
    pub fn open(socket: Listener, options: Options) -> Result<Self> {
        let mirror = Mirror::open(options).map_err(Error::flatten)?;
        Ok(Self { mirror, socket })
    }

    /// Copies the network now, at each change, and whenever [`sync_network`] asks.
    pub fn start(self, monitor: &Arc<Client>) -> Result<Arc<Watcher>> {
        let on_error = |error| complain(Error::flatten(error));
        let watcher =
            Watcher::spawn(self.mirror, monitor.clone(), on_error).map_err(Error::flatten)?;
        watcher.sync().map_err(|error| {
            let lost = matches!(error, network::Error::Guest(_)).then(|| monitor.exit());
            lost.flatten()
                .map_or_else(|| Error::flatten(error), Error::from)
        })?;
        let watcher = Arc::new(watcher);
        let kept = watcher.clone();
        let serve = move || {
            loop {
                // A caller that says nothing must not hold up the next.
                let limited = |caller: Channel| caller.set_time_limit(TIME_LIMIT).map(|()| caller);
                let Ok(caller) = self.socket.accept().and_then(limited) else {
                    std::thread::sleep(BACK_OFF);
                    continue;
                };
                if caller
                    .receive()
                    .is_ok_and(|request: SyncRequest| request.allow_spoofing)
                {
                    watcher.change(|options| options.allow_spoofing = true);
                }
                // It may have stopped waiting.
                let _ = caller.send(
                    &watcher
                        .sync()
                        .map_err(|error| Error::flatten(error).to_string()),
                );
            }
        };
        std::thread::Builder::new()
            .spawn(serve)
            .map(|_| kept)
            .context("cannot start a thread")
    }
}

/// Returns once the guest has every change made so far. A pod's later members have no socket.
pub fn sync_network(socket: &Path, allow_spoofing: bool) -> Result<()> {
    if !socket.exists() {
        return Ok(());
    }
    let answer = Channel::connect(socket, TIME_LIMIT).and_then(|channel| {
        channel.send(&SyncRequest { allow_spoofing })?;
        channel.receive()
    });
    let answer: SyncReply = answer.context("cannot reach the container's proxy")?;
    answer.map_err(Error::Failed)
}
