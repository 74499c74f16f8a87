//! One sandbox, which is awake, asleep or paused. Only one that is awake has a VM.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::Sandboxes;
use super::base::Base;
use super::egress::{Gate, Learned};
use super::layers::Stack;
use super::record::{Record, Saved};
use super::vm::Vm;
use crate::config::Template;
use crate::http::{ApiError, ApiResult};
use crate::support::{blocking, lock, say, uninterrupted};

/// Of each kind, so that visitors to its ports cannot lock its owner out.
const MAX_REQUESTS: usize = 128;

pub struct Sandbox {
    pub id: String,
    pub record: Mutex<Record>,
    pub gate: Arc<Gate>,
    pub host: Arc<Sandboxes>,
    /// Held for each change of state.
    storage: tokio::sync::Mutex<Storage>,
    vm: Mutex<Option<Arc<Vm>>>,
    requests: [Arc<Semaphore>; 2],
    last_request: Mutex<Instant>,
    /// Tells its supervisor to look again.
    pub changed: Notify,
    /// Its time cannot run out before this.
    pub started: CancellationToken,
    pub killed: CancellationToken,
}

/// It is emptied when the sandbox is killed.
#[derive(Default)]
struct Storage {
    base: Option<Arc<Base>>,
    /// What its VM has loaded, or is going to.
    stack: Stack,
    /// What its record on disk names, if it has one.
    saved: Option<Stack>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rest {
    Pause,
    /// It sleeps, unless a request has come meanwhile.
    Idle,
    /// It sleeps, because the program is ending.
    Exit,
}

#[derive(Clone, Copy)]
pub enum Visitor {
    Owner,
    Port,
}

/// A request, which keeps the sandbox awake.
pub struct Visit {
    pub sandbox: Arc<Sandbox>,
    pub vm: Arc<Vm>,
    _permit: OwnedSemaphorePermit,
}

/// The SDKs look for the last three words.
pub fn gone(id: &str) -> ApiError {
    ApiError::not_found(format_args!("sandbox {id:?} was not found"))
}

impl Sandbox {
    pub fn new(
        host: &Arc<Sandboxes>,
        id: String,
        base: Arc<Base>,
        record: Record,
        learned: Learned,
        stack: Stack,
        is_saved: bool,
    ) -> Arc<Self> {
        let (base, saved) = (Some(base), is_saved.then(|| stack.clone()));
        let ceiling = host.templates.keys_of(&record.template).egress.clone();
        let started = CancellationToken::new();
        if is_saved {
            started.cancel();
        }
        Arc::new(Self {
            gate: Gate::new(ceiling, record.rules.clone(), learned),
            record: Mutex::new(record),
            host: host.clone(),
            storage: Storage { base, stack, saved }.into(),
            vm: Mutex::default(),
            requests: [(); 2].map(|()| Arc::new(Semaphore::new(MAX_REQUESTS))),
            last_request: Mutex::new(Instant::now()),
            changed: Notify::new(),
            started,
            killed: CancellationToken::new(),
            id,
        })
    }

    pub fn keys(&self) -> Arc<Template> {
        let name = lock(&self.record).template.clone();
        self.host.templates.keys_of(&name)
    }

    pub fn vm(&self) -> Option<Arc<Vm>> {
        lock(&self.vm).clone()
    }

    /// How long it has had neither a request nor a connection.
    pub fn idle_time(&self) -> Duration {
        let is_used = self
            .requests
            .iter()
            .any(|it| it.available_permits() < MAX_REQUESTS);
        match is_used {
            true => Duration::ZERO,
            false => lock(&self.last_request)
                .elapsed()
                .min(self.gate.idle_time()),
        }
    }

    /// Carries a change of state out to its end, whether or not the client waits for it.
    async fn change<T: Send + 'static, F>(self: &Arc<Self>, work: F) -> ApiResult<T>
    where
        F: FnOnce(&Self, &mut Storage) -> ApiResult<T> + Send + 'static,
    {
        let sandbox = self.clone();
        blocking(move || {
            let mut storage = sandbox.storage.blocking_lock();
            let is_whole = storage.base.is_some();
            let is_there = || {
                (is_whole && !sandbox.killed.is_cancelled())
                    .then_some(())
                    .ok_or_else(|| gone(&sandbox.id))
            };
            let result = is_there().and_then(|()| work(&sandbox, &mut storage));
            drop(storage);
            sandbox.changed.notify_one();
            sandbox.host.layers.collect();
            // A kill explains a failure. It does not undo a change, which may be what led to it.
            result.or_else(|error| is_there().and(Err(error)))
        })
        .await
    }

    /// One that has never run is removed if it cannot start.
    pub async fn start(self: &Arc<Self>) -> ApiResult<()> {
        let sandbox = self.clone();
        uninterrupted(async move {
            let start = |it: &Self, storage: &mut Storage| match storage.saved {
                Some(_) => Ok(()),
                None => it.wake(storage).map(drop),
            };
            let started = sandbox.change(start).await;
            sandbox.started.cancel();
            if started.is_err() {
                // The first failure is the one to report.
                let _ = sandbox.kill().await;
            }
            started
        })
        .await
    }

    pub async fn visit(self: &Arc<Self>, visitor: Visitor) -> ApiResult<Visit> {
        let busy = |_| {
            ApiError::too_many(format_args!(
                "the sandbox has {MAX_REQUESTS} requests already"
            ))
        };
        let permit = self.requests[visitor as usize]
            .clone()
            .try_acquire_owned()
            .map_err(busy)?;
        let wake = |it: &Self, storage: &mut Storage| {
            let record = lock(&it.record).clone();
            match (record.is_paused, record.resumes_on_request) {
                (false, _) => it.wake(storage),
                (true, true) => it.resume_for(storage, record.timeout),
                (true, false) => Err(ApiError::not_found(format_args!(
                    "sandbox {} was not found among those that run, because it is paused",
                    it.id
                ))),
            }
        };
        let awake = self.storage.try_lock().ok().and_then(|_| self.vm());
        let vm = match awake {
            Some(vm) => vm,
            None => self.change(wake).await?,
        };
        let sandbox = self.clone();
        Ok(Visit {
            sandbox,
            vm,
            _permit: permit,
        })
    }

    /// It lasts for at least `timeout` from now. True if it was paused.
    pub async fn resume(self: &Arc<Self>, timeout: Duration) -> ApiResult<bool> {
        self.change(move |it, storage| {
            let was_paused = lock(&it.record).is_paused;
            match was_paused {
                true => it.resume_for(storage, timeout).map(drop)?,
                false => it.edit(storage, |record| {
                    record.end = record.end.max(SystemTime::now() + timeout)
                })?,
            }
            Ok(was_paused)
        })
        .await
    }

    fn resume_for(&self, storage: &mut Storage, timeout: Duration) -> ApiResult<Arc<Vm>> {
        let vm = self.wake(storage)?;
        let mut record = lock(&self.record);
        (record.is_paused, record.end) = (false, SystemTime::now() + timeout);
        Ok(vm)
    }

    fn wake(&self, storage: &mut Storage) -> ApiResult<Arc<Vm>> {
        if let Some(vm) = self.vm() {
            return Ok(vm);
        }
        let (base, slot) = (
            storage.base.clone().ok_or_else(|| gone(&self.id))?,
            self.host.admit()?,
        );
        let vm =
            Vm::start(&base, &storage.stack, &self.id, slot).context("cannot start the sandbox")?;
        *lock(&self.vm) = Some(vm.clone());
        *lock(&self.last_request) = Instant::now();
        let mut begin = || {
            self.gate.open(&vm)?;
            // After a crash it must not pass for one that has only slept.
            let record = lock(&self.record).clone();
            match storage.saved {
                Some(_) if record.is_paused => {}
                Some(_) if record.is_persistent() => self.write(record, storage.saved.as_ref())?,
                Some(_) => self.forget(storage)?,
                None => {}
            }
            Ok(())
        };
        begin().inspect_err(|_| self.end_vm()).map(|()| vm)
    }

    fn end_vm(&self) {
        let vm = lock(&self.vm).take();
        vm.inspect(|vm| tokio::runtime::Handle::current().block_on(vm.kill()));
    }

    /// The record of one that is awake is for after a crash, when it counts as paused.
    fn write(&self, mut record: Record, stack: Option<&Stack>) -> Result<()> {
        if self.vm().is_some() {
            record.mark_paused();
        }
        stack.map_or(Ok(()), |stack| self.write_as_it_is(record, stack))
    }

    fn write_as_it_is(&self, record: Record, stack: &Stack) -> Result<()> {
        let layers = stack.iter().map(|layer| layer.name.clone()).collect();
        let learned = self.gate.learned();
        self.host.records.write(
            &self.id,
            &Saved {
                record,
                layers,
                learned,
            },
        )
    }

    fn forget(&self, storage: &mut Storage) -> Result<()> {
        if storage.saved.is_some() {
            self.host.records.remove(&self.id)?;
        }
        storage.saved = None;
        Ok(())
    }

    fn edit(&self, storage: &Storage, edit: impl FnOnce(&mut Record)) -> ApiResult<()> {
        let mut record = lock(&self.record).clone();
        edit(&mut record);
        self.write(record.clone(), storage.saved.as_ref())?;
        self.gate.set_rules(record.rules.clone());
        *lock(&self.record) = record;
        self.vm().map_or(Ok(()), |vm| self.gate.open(&vm))
    }

    pub async fn update(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut Record) + Send + 'static,
    ) -> ApiResult<()> {
        self.change(|it, storage| it.edit(storage, edit)).await
    }

    /// Follows a change of its template's `egress`.
    pub async fn refresh_egress(self: &Arc<Self>) -> ApiResult<()> {
        self.gate.set_ceiling(self.keys().egress.clone());
        self.change(|it, _| it.vm().map_or(Ok(()), |vm| it.gate.open(&vm)))
            .await
    }

    /// Saves it, and ends its VM. After a failure it runs on.
    pub async fn stop(self: &Arc<Self>, why: Rest) -> ApiResult<()> {
        self.change(move |it, storage| {
            let (mut record, vm) = (lock(&it.record).clone(), it.vm());
            match why {
                Rest::Pause if record.is_paused => {
                    return Err(ApiError::conflict("the sandbox is paused already"));
                }
                Rest::Pause => record.mark_paused(),
                _ if vm.is_none() => return Ok(()),
                Rest::Idle if it.idle_time() < it.keys().idle.0 => return Ok(()),
                Rest::Idle | Rest::Exit => {}
            }
            let own = storage.stack.clone();
            let keep = |stack: Stack| {
                it.host.layers.sync(&stack)?;
                it.write_as_it_is(record.clone(), &stack)?;
                (storage.stack, storage.saved) = (stack.clone(), Some(stack));
                *lock(&it.record) = record;
                Ok(())
            };
            match vm {
                Some(vm) => vm.save_and_stop(&own, &it.host.layers, keep)?,
                None => keep(own)?,
            }
            it.end_vm();
            Ok(())
        })
        .await
    }

    /// What its forks start from, and how long it stood still for that.
    pub async fn snapshot(self: &Arc<Self>) -> ApiResult<(Arc<Base>, Stack, Duration)> {
        self.change(|it, storage| {
            let base = storage.base.clone().ok_or_else(|| gone(&it.id))?;
            let Some(vm) = it.vm() else {
                return Ok((base, storage.stack.clone(), Duration::ZERO));
            };
            let snapshot = vm.save_for_forks(&storage.stack, &it.host.layers)?;
            if snapshot.is_adopted {
                storage.stack = snapshot.stack.clone();
            }
            Ok((base, snapshot.stack, snapshot.pause))
        })
        .await
    }

    /// For a VM that has ended. If nobody meant that, the sandbox goes back to its last pause.
    /// False if it has none.
    pub async fn recover(self: &Arc<Self>) -> ApiResult<bool> {
        self.change(|it, storage| {
            if lock(&it.vm).take_if(|vm| vm.ended.is_cancelled()).is_none() {
                return Ok(true);
            }
            say(format_args!("sandbox {}: its VM has ended", it.id));
            let Some(saved) = storage.saved.clone() else {
                // Until it is removed, no request may start it afresh.
                storage.base = None;
                return Ok(false);
            };
            storage.stack = saved;
            lock(&it.record).mark_paused();
            Ok(true)
        })
        .await
    }

    /// Nothing is left of it when this returns.
    pub async fn kill(self: &Arc<Self>) -> ApiResult<()> {
        self.killed.cancel();
        // A change of state may be waiting for the guest.
        self.vm().inspect(|vm| vm.guest.kill());
        let sandbox = self.clone();
        uninterrupted(async move {
            let it = sandbox.clone();
            blocking(move || {
                let mut storage = it.storage.blocking_lock();
                it.end_vm();
                it.forget(&mut storage)
                    .map(|()| *storage = Storage::default())
            })
            .await?;
            lock(&sandbox.host.all).remove(&sandbox.id);
            sandbox.host.collect().await;
            Ok(())
        })
        .await
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        *lock(&self.sandbox.last_request) = Instant::now();
    }
}
