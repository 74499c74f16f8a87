//! The clones of one function. They are made when requests need them, and dropped when idle.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use runxc_lifecycle::{Bridge, Sandbox, Standby, Template};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::{AbortHandle, spawn_blocking};

use super::metrics::{Counted, Counters};
use super::refusal::Refusal;
use crate::config::Function;
use crate::http::upstream::Connection;
use crate::support::{Log, lock};

/// Raised when a template can never start a clone again.
pub static LOST: Notify = Notify::const_new();

pub struct Pool {
    pub name: String,
    pub function: Function,
    pub template: Arc<Template>,
    pub bridge: Option<Arc<Bridge>>,
    pub counters: Counters,
    pub log: Arc<Log>,
    /// One for each request that may be in a clone.
    places: Arc<Semaphore>,
    /// One for each clone that may exist, from before its start until its VM has gone.
    slots: Arc<Semaphore>,
    /// Those that take further requests.
    members: Mutex<Vec<Member>>,
    /// It takes no slot until it runs.
    standby: Mutex<Option<Standby>>,
    is_closed: AtomicBool,
}

struct Member {
    worker: Arc<Worker>,
    requests: u16,
    /// The task that ends it, while it has no request.
    expiry: Option<AbortHandle>,
}

/// A clone, which is killed with the last reference.
struct Worker {
    started: watch::Sender<Option<Result<Arc<Sandbox>, String>>>,
    idle_connections: Mutex<Vec<Connection>>,
    slot: OnceLock<Arc<Slot>>,
}

/// A clone's part of `max_instances`.
struct Slot {
    _permit: OwnedSemaphorePermit,
    _counted: Counted,
}

/// One request's use of a clone. Unless it is [finished](Self::finish), the clone is in an unknown
/// state, and gets no further request.
pub struct Lease {
    pool: Arc<Pool>,
    worker: Arc<Worker>,
    is_finished: bool,
    _place: Arc<OwnedSemaphorePermit>,
}

impl Pool {
    pub fn new(
        name: String,
        function: Function,
        template: Arc<Template>,
        bridge: Option<Arc<Bridge>>,
        counters: Counters,
        log: Arc<Log>,
    ) -> Arc<Self> {
        let [each, most] = [function.concurrency, function.max_instances].map(|n| n.get());
        let pool = Arc::new(Self {
            standby: Mutex::default(),
            places: Arc::new(Semaphore::new(usize::from(each) * usize::from(most))),
            slots: Arc::new(Semaphore::new(most.into())),
            members: Mutex::default(),
            is_closed: false.into(),
            name,
            function,
            template,
            bridge,
            counters,
            log,
        });
        let new = pool.clone();
        spawn_blocking(move || new.prepare_standby());
        pool
    }

    /// When a clone ends, and not when it starts, so that this holds no request up. One that comes
    /// meanwhile waits at the lock, for a clone that is nearer to ready than a new one.
    fn prepare_standby(&self) {
        let mut standby = lock(&self.standby);
        if self.function.standby && standby.is_none() && !self.is_closed.load(Relaxed) {
            // The next request meets the same failure, and reports it.
            *standby = self.template.prepare().ok();
        }
    }

    /// Waits in the queue, if that has room.
    pub async fn admit(&self) -> Result<Arc<OwnedSemaphorePermit>, Refusal> {
        if let Ok(place) = self.places.clone().try_acquire_owned() {
            return Ok(place.into());
        }
        let (_waiting, ahead) = Counted::new(&self.counters.queued);
        if ahead >= self.function.queue.into() {
            return Err(Refusal::Busy);
        }
        let place = self.places.clone().acquire_owned().await;
        place.map(Arc::new).map_err(Refusal::failed)
    }

    /// Picks the busiest clone that has room, so that the others can expire.
    pub fn lease(self: &Arc<Self>, place: Arc<OwnedSemaphorePermit>) -> Lease {
        let mut members = lock(&self.members);
        let roomy = members.iter_mut().rev();
        let roomy = roomy.filter(|member| member.requests < self.function.concurrency.get());
        let member = match roomy.max_by_key(|member| member.requests) {
            Some(member) => member,
            None => members.push_mut(Member {
                worker: self.start_worker(),
                requests: 0,
                expiry: None,
            }),
        };
        member.requests += 1;
        member.expiry.take().inspect(AbortHandle::abort);
        Lease {
            pool: self.clone(),
            worker: member.worker.clone(),
            is_finished: false,
            _place: place,
        }
    }

    fn start_worker(self: &Arc<Self>) -> Arc<Worker> {
        let worker = Arc::new(Worker {
            started: watch::Sender::new(None),
            idle_connections: Mutex::default(),
            slot: OnceLock::new(),
        });
        let (pool, weak) = (self.clone(), Arc::downgrade(&worker));
        let started = worker.started.subscribe();
        tokio::spawn(async move {
            if let Some(slot) = pool.take_slot(started).await {
                spawn_blocking(move || pool.start(&weak, slot));
            }
        });
        worker
    }

    /// Waits for an abandoned clone to go, if need be. `None` if the worker is dropped meanwhile.
    async fn take_slot<T>(&self, mut started: watch::Receiver<T>) -> Option<Arc<Slot>> {
        tokio::select! {
            biased;
            _ = started.changed() => None,
            permit = self.slots.clone().acquire_owned() => Some(Arc::new(Slot {
                _permit: permit.ok()?,
                _counted: Counted::new(&self.counters.instances).0,
            })),
        }
    }

    fn start(self: &Arc<Self>, worker: &Weak<Worker>, slot: Arc<Slot>) {
        let started = self.spawn(worker.clone(), slot.clone());
        if let Some(worker) = worker.upgrade() {
            worker.slot.get_or_init(|| slot);
            worker.started.send_replace(Some(started));
        }
    }

    fn spawn(
        self: &Arc<Self>,
        worker: Weak<Worker>,
        slot: Arc<Slot>,
    ) -> Result<Arc<Sandbox>, String> {
        let (pool, start) = (self.clone(), Instant::now());
        let on_end = move |reason| {
            drop(slot);
            // Without a worker, it was killed on purpose.
            if let Some(worker) = worker.upgrade().filter(|_| !pool.is_closed.load(Relaxed)) {
                pool.counters.crashes.inc();
                pool.retire(&worker);
                pool.log
                    .say(format_args!("{}: a clone is lost: {reason}", pool.name));
            }
            pool.prepare_standby();
        };
        let standby = lock(&self.standby).take().filter(Standby::is_alive);
        let clone = standby.map_or_else(|| self.template.prepare(), Ok);
        let spawned = clone.and_then(|it| self.template.wake(it, self.bridge.as_ref(), on_end));
        match spawned {
            Ok(_) => (self.counters.start_time).observe(start.elapsed().as_secs_f64()),
            Err(_) if self.template.is_lost() => LOST.notify_one(),
            Err(_) => {}
        }
        spawned.map(Arc::new).map_err(|error| error.to_string())
    }

    /// For a pool without requests. Returns once its clones have written their files back and gone.
    pub async fn drain(&self) {
        lock(&self.members).clear();
        let all = self.function.max_instances.get().into();
        // The semaphore is never closed.
        let _ = self.slots.acquire_many(all).await;
    }

    /// Ends its clones now, which then do not count as crashes.
    pub fn close(&self) -> runxc_lifecycle::Result<()> {
        self.is_closed.store(true, Relaxed);
        self.template.close()
    }

    fn retire(&self, worker: &Arc<Worker>) {
        lock(&self.members).retain(|member| !Arc::ptr_eq(&member.worker, worker));
    }

    fn give_back(self: &Arc<Self>, worker: &Arc<Worker>) {
        let mut members = lock(&self.members);
        let mut all = members.iter_mut();
        let Some(member) = all.find(|member| Arc::ptr_eq(&member.worker, worker)) else {
            return;
        };
        member.requests -= 1;
        if member.requests == 0 {
            let (pool, worker) = (Arc::downgrade(self), Arc::downgrade(worker));
            let idle = self.function.idle.0;
            let expire = async move {
                tokio::time::sleep(idle).await;
                let Some(pool) = pool.upgrade() else { return };
                lock(&pool.members).retain(|member| {
                    member.requests > 0 || Arc::as_ptr(&member.worker) != worker.as_ptr()
                });
            };
            member.expiry = Some(tokio::spawn(expire).abort_handle());
        }
    }
}

impl Lease {
    /// Waits until the clone has started.
    pub async fn instance(&self) -> Result<Arc<Sandbox>, Refusal> {
        let mut started = self.worker.started.subscribe();
        let started = started.wait_for(Option::is_some).await;
        let started = started.ok().and_then(|started| started.clone());
        let started = started.unwrap_or_else(|| Err("it was given up".into()));
        started.map_err(Refusal::NotStarted)
    }

    pub fn idle_connection(&self) -> Option<Connection> {
        lock(&self.worker.idle_connections).pop()
    }

    pub fn finish(mut self, connection: Connection) {
        self.is_finished = true;
        if !connection.is_closed() {
            lock(&self.worker.idle_connections).push(connection);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match self.is_finished && !self.pool.function.fresh {
            true => self.pool.give_back(&self.worker),
            false => self.pool.retire(&self.worker),
        }
    }
}
