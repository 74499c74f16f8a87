//! What happens to a sandbox without a request: it falls asleep, times out, or loses its VM.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::time::sleep;

use super::sandbox::{Rest, Sandbox};
use super::vm::Vm;
use crate::http::ApiResult;
use crate::support::{lock, say};

/// One that uses less than this part of a CPU is doing no work.
const IDLE_SHARE: u32 = 20;
/// After a failure to save it, such as a full disk.
const RETRY: Duration = Duration::from_secs(10);

pub async fn run(sandbox: Arc<Sandbox>) {
    let mut keys = sandbox.host.templates.keys.subscribe();
    let watch = async {
        sandbox.started.cancelled().await;
        loop {
            let deadline = lock(&sandbox.record).deadline();
            let vm = sandbox.vm();
            let event = tokio::select! {
                () = sandbox.changed.notified() => continue,
                _ = keys.changed() => Event::Reload,
                () = reach(deadline) => Event::Deadline,
                event = watch_vm(&sandbox, vm) => event,
            };
            match handle(&sandbox, event).await {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => {
                    say(format_args!("sandbox {} is not saved: {error}", sandbox.id));
                    sleep(RETRY).await;
                }
            }
        }
    };
    let is_over = sandbox.killed.run_until_cancelled(watch).await.is_some();
    // When the program ends, what is on disk stays there.
    if is_over
        && !sandbox.host.slots.is_closed()
        && let Err(error) = sandbox.kill().await
    {
        say(format_args!("sandbox {}: {error}", sandbox.id));
    }
}

enum Event {
    Reload,
    Deadline,
    Ended,
    Idle,
}

/// False if the sandbox is to be removed.
async fn handle(sandbox: &Arc<Sandbox>, event: Event) -> ApiResult<bool> {
    let record = lock(&sandbox.record).clone();
    match event {
        Event::Reload => sandbox.refresh_egress().await?,
        Event::Ended => return sandbox.recover().await,
        Event::Idle => sandbox.stop(Rest::Idle).await?,
        // It may have been moved meanwhile.
        Event::Deadline if record.deadline().is_none_or(|end| end > SystemTime::now()) => {}
        Event::Deadline if record.pauses_at_end && !record.is_paused => {
            sandbox.stop(Rest::Pause).await?
        }
        Event::Deadline => return Ok(false),
    }
    Ok(true)
}

async fn reach(deadline: Option<SystemTime>) {
    match deadline {
        Some(end) => sleep(end.duration_since(SystemTime::now()).unwrap_or_default()).await,
        None => pending().await,
    }
}

async fn watch_vm(sandbox: &Sandbox, vm: Option<Arc<Vm>>) -> Event {
    let Some(vm) = vm else {
        return pending().await;
    };
    let idle = vm.ended.run_until_cancelled(fall_idle(sandbox, &vm)).await;
    idle.map_or(Event::Ended, |()| Event::Idle)
}

/// The CPU is watched for the second half of the time, so a quiet sandbox costs few wake-ups.
async fn fall_idle(sandbox: &Sandbox, vm: &Vm) {
    let limit = sandbox.keys().idle.0;
    loop {
        sleep((limit / 2).saturating_sub(sandbox.idle_time())).await;
        let (start, before) = (Instant::now(), vm.cpu_time());
        sleep(limit / 2).await;
        let used = vm.cpu_time().saturating_sub(before);
        if sandbox.idle_time() >= limit && used < start.elapsed() / IDLE_SHARE {
            return;
        }
    }
}
