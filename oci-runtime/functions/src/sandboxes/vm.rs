//! A sandbox's VM, while it is awake.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use runxc_lifecycle::SavedLayer;
use runxc_protocol::FromProcess;
use tokio::net::UnixStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::agent::frames;
use super::base::Base;
use super::layers::{Layers, Stack, how_many_to_keep};
use crate::http::ApiResult;

/// A parent maps a layer that is larger than this, to share it with its forks. It then pays for a
/// fault on each page that it uses again.
const WORTH_SHARING: u64 = 16 << 20;
/// A guest that floods the host with them is made to wait.
const BETWEEN_NEWS: Duration = Duration::from_millis(1);

/// It is killed when dropped.
pub struct Vm {
    pub guest: Arc<runxc_lifecycle::Sandbox>,
    pub ended: CancellationToken,
    pub has_tunnel: AtomicBool,
}

/// A VM's state, as it was saved.
pub struct Snapshot {
    pub stack: Stack,
    /// Whether the VM has this stack now, in place of its own.
    pub is_adopted: bool,
    pub pause: Duration,
}

impl Vm {
    /// It blocks. `slot` is given back when the VM has ended.
    pub fn start(
        base: &Base,
        stack: &Stack,
        hostname: &str,
        slot: OwnedSemaphorePermit,
    ) -> Result<Arc<Self>> {
        let files: Vec<_> = stack
            .iter()
            .map(|layer| layer.open())
            .collect::<Result<_>>()?;
        let (guest, hold) = base.template()?.spawn_from(&files, hostname)?;
        hold.set_nonblocking(true)?;
        let (hold, guest) = (UnixStream::from_std(hold)?, Arc::new(guest));
        let ended = CancellationToken::new();
        let (weak, on_end) = (Arc::downgrade(&guest), ended.clone().drop_guard());
        tokio::spawn(async move {
            let mut news = frames(hold);
            while let Some(Ok(FromProcess::OutOfMemory)) = news.next().await {
                sleep(BETWEEN_NEWS).await;
            }
            weak.upgrade().inspect(|guest| guest.kill());
            drop((slot, on_end));
        });
        Ok(Arc::new(Self {
            guest,
            ended,
            has_tunnel: false.into(),
        }))
    }

    pub async fn kill(&self) {
        self.guest.kill();
        self.ended.cancelled().await;
    }

    /// It blocks. The VM runs on, unless `keep` succeeds.
    pub fn save_and_stop(
        &self,
        own: &Stack,
        layers: &Layers,
        keep: impl FnOnce(Stack) -> Result<()>,
    ) -> ApiResult<()> {
        let (stack, saved) = self.save(own, layers)?;
        keep(stack)?;
        saved.leave_paused();
        Ok(())
    }

    /// It blocks.
    pub fn save_for_forks(&self, own: &Stack, layers: &Layers) -> ApiResult<Snapshot> {
        let start = Instant::now();
        let (stack, saved) = self.save(own, layers)?;
        let large = stack.last().filter(|layer| layer.size() > WORTH_SHARING);
        if let Some(layer) = large {
            // It may have some of the new layer mapped.
            (saved
                .adopt(&layer.open()?)
                .inspect_err(|_| self.guest.kill()))
            .context("cannot fork")?;
        }
        drop(saved);
        Ok(Snapshot {
            is_adopted: large.is_some(),
            pause: start.elapsed(),
            stack,
        })
    }

    fn save(&self, own: &Stack, layers: &Layers) -> ApiResult<(Stack, SavedLayer)> {
        let sizes = Vec::from_iter(own.iter().map(|layer| layer.size()));
        let (changed, ram) = (self.private_memory(), self.guest.resources().ram);
        let kept = how_many_to_keep(&sizes, changed, ram);
        let (layer, file) = layers.begin(
            sizes[kept..]
                .iter()
                .fold(changed, |most, size| most.max(*size)),
        )?;
        let saved = self
            .guest
            .save_layer(&file, kept)
            .context("cannot save the sandbox")?;
        layers.finish(&layer, &file)?;
        Ok(([&own[..kept], &[layer]].concat(), saved))
    }

    /// The numbers after the program's name in one of its monitor's files.
    fn numbers(&self, file: &str) -> Vec<u64> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.guest.monitor().pid));
        let text = text.unwrap_or_default();
        let words = text
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace();
        words.map(|word| word.parse().unwrap_or(0)).collect()
    }

    fn private_memory(&self) -> u64 {
        match self.numbers("statm")[..] {
            [_, resident, shared, ..] => {
                resident.saturating_sub(shared) * rustix::param::page_size() as u64
            }
            _ => 0,
        }
    }

    pub fn cpu_time(&self) -> Duration {
        let user_and_system: u64 = self.numbers("stat").iter().skip(11).take(2).sum();
        Duration::from_millis(user_and_system * 1000 / rustix::param::clock_ticks_per_second())
    }
}
