//! `kubectl port-forward`. containerd connects to 127.0.0.1 in the pod's network namespace on the
//! host, and means the guest's.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::task::Task;

/// After an error such as a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A quarter of a VM's connections: the rest are for the containers' streams and for requests.
/// Further clients wait in the listener's queue.
const MAX_CONNECTIONS: usize = 256;

/// Lasts as long as the sandbox. A pod is of use without it.
pub async fn start(sandbox: Arc<Task>) {
    if let Err(error) = listen(sandbox).await {
        log::warn!("ports cannot be forwarded: {error}");
    }
}

async fn listen(sandbox: Arc<Task>) -> Result<()> {
    let caught = sandbox.with_container(|container| container.catch_localhost());
    let (listener, forwarder) = caught.await?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    tokio::spawn(async move {
        let _forwarder = forwarder;
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let accept = async || {
            let place = places.clone().acquire_owned().await?;
            anyhow::Ok((listener.accept().await?.0, place))
        };
        loop {
            tokio::select! {
                _ = sandbox.first.wait() => return,
                accepted = accept() => match accepted {
                    Ok((client, place)) => drop(tokio::spawn(relay(sandbox.clone(), client, place))),
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                },
            }
        }
    });
    Ok(())
}

async fn relay(sandbox: Arc<Task>, mut client: TcpStream, _: OwnedSemaphorePermit) -> Result<()> {
    let port = client.local_addr()?.port();
    let dialled = sandbox.with_container(move |container| container.dial(port));
    // A reset is the nearest thing to a refusal.
    let server = dialled
        .await
        .inspect_err(|_| drop(client.set_zero_linger()))?;
    server.set_nonblocking(true)?;
    client.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut client, &mut UnixStream::from_std(server)?).await?;
    Ok(())
}
