//! Tells containerd what happens, in order, and also across its restart.

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use containerd_shim::event::Event;
use containerd_shim::protos::shim::events::ForwardRequest;
use containerd_shim::protos::shim_async::{Client, EventsClient};
use containerd_shim::protos::ttrpc::context;
use containerd_shim::util::convert_to_any;
use tokio::sync::{mpsc, oneshot};

use crate::bootstrap::socket_path;

const QUEUE: usize = 1024;
const CALL_LIMIT: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(1);
/// A containerd that was away for longer asks for the state of each task anyway.
const PATIENCE: Duration = Duration::from_secs(60);

enum Item {
    Event(ForwardRequest, Instant),
    Mark(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Events {
    queue: mpsc::Sender<Item>,
    namespace: String,
}

impl Events {
    pub fn start(address: &str, namespace: String) -> Self {
        let (queue, items) = mpsc::channel(QUEUE);
        let address = format!("unix://{}", socket_path(address).display());
        tokio::spawn(deliver(address, items));
        Self { queue, namespace }
    }

    pub fn publish(&self, event: impl Event) {
        let mut request = ForwardRequest::new();
        let envelope = request.envelope.mut_or_insert_default();
        (envelope.topic, envelope.namespace) = (event.topic(), self.namespace.clone());
        envelope.timestamp = Some(SystemTime::now().into()).into();
        envelope.event = convert_to_any(Box::new(event)).ok().into();
        let item = Item::Event(request, Instant::now());
        if self.queue.try_send(item).is_err() {
            log::warn!("an event is lost: containerd is not taking them");
        }
    }

    /// Waits for all earlier events to leave.
    pub async fn flush(&self) {
        let (mark, reached) = oneshot::channel();
        let _ = self.queue.send(Item::Mark(mark)).await;
        let _ = reached.await;
    }
}

async fn deliver(address: String, mut items: mpsc::Receiver<Item>) {
    let mut client = None;
    while let Some(item) = items.recv().await {
        match item {
            Item::Mark(mark) => drop(mark.send(())),
            Item::Event(request, made) => {
                while let Err(error) = forward(&mut client, &address, &request).await {
                    if made.elapsed() > PATIENCE {
                        log::warn!("an event is lost: {error}");
                        break;
                    }
                    tokio::time::sleep(RETRY_PERIOD).await;
                }
            }
        }
    }
}

/// Keeps the connection only if it works.
async fn forward(
    kept: &mut Option<EventsClient>,
    address: &str,
    request: &ForwardRequest,
) -> Result<()> {
    let client = match kept.take() {
        Some(client) => client,
        None => EventsClient::new(Client::connect(address).await?),
    };
    let limit = context::with_duration(CALL_LIMIT);
    client.forward(limit, request).await?;
    *kept = Some(client);
    Ok(())
}
