//! One container and its processes: their starts, exits and removal.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use containerd_shim::api::Status;
use containerd_shim::protos::events::task::{TaskExecStarted, TaskExit, TaskOOM, TaskStart};
use runxc_lifecycle::{Container, OOM_NOTICE, Stats};
use rustix::process::Signal;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::RwLock;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::bundle;
use crate::events::Events;
use crate::failure::{self, Result, failed, not_found, too_early_or_late};
use crate::job::{self, Subject};
use crate::process::{Launch, Process};
use crate::reaper::{Exit, Reaper};
use crate::rootfs;

const STATS_LIMIT: Duration = Duration::from_secs(5);

/// What all tasks of a shim have in common.
#[derive(Clone)]
pub struct Surroundings {
    pub namespace: String,
    pub events: Events,
    pub reaper: Reaper,
}

pub struct Task {
    pub id: String,
    pub bundle: PathBuf,
    pub first: Arc<Process>,
    pub execs: Mutex<BTreeMap<String, Arc<Process>>>,
    pub shim: Surroundings,
    /// How many requests for statistics have been given up, and still wait for the guest.
    pub overdue: AtomicUsize,
    /// Read-locked by each kill. containerd closes its connection soon after it hears of the exit,
    /// and would take a kill that it had cut short for a failure.
    pub killing: Arc<RwLock<()>>,
}

impl Task {
    pub fn execs(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Process>>> {
        self.execs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn process(&self, exec_id: &str) -> Result<Arc<Process>> {
        if exec_id.is_empty() {
            return Ok(self.first.clone());
        }
        let found = self.execs().get(exec_id).cloned();
        found.ok_or_else(|| not_found(format_args!("process {exec_id} does not exist")))
    }

    /// Calls the library on a thread of its own, which may block and wait for its own children.
    async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Subject) -> T + Send + 'static,
    ) -> Result<T> {
        let subject = Subject {
            runtime: bundle::runtime(&self.shim.namespace),
            id: self.id.clone(),
            bundle: self.bundle.clone(),
        };
        spawn_blocking(move || work(&subject)).await.map_err(failed)
    }

    /// For requests whose errors containerd tells apart.
    pub async fn with_container<T: Send + 'static>(
        &self,
        work: impl FnOnce(Container) -> runxc_lifecycle::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.on_thread(|subject| work(subject.open()?))
            .await?
            .map_err(failure::of_container)
    }

    pub async fn perform<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Subject) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.on_thread(work).await?.map_err(failed)
    }

    /// containerd asks a node's containers in turn, so a hung guest must not keep it waiting.
    pub async fn stats(self: Arc<Self>) -> Result<Stats> {
        if self.overdue.load(Relaxed) == 0 {
            let task = self.clone();
            let ask = async move { task.with_container(|container| container.stats()).await };
            let mut asking = tokio::spawn(ask);
            if let Ok(answer) = timeout(STATS_LIMIT, &mut asking).await {
                return answer.map_err(failed)?;
            }
            self.overdue.fetch_add(1, Relaxed);
            tokio::spawn(async move {
                let _ = asking.await;
                self.overdue.fetch_sub(1, Relaxed);
            });
        }
        Err(failed("the container's VM does not answer"))
    }

    /// Returns the proxy's process ID, and the socket on which its notices come.
    async fn start_proxy(&self, launch: Launch) -> Result<(i32, UnixStream)> {
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let theirs = theirs.into_std().map_err(failed)?;
        theirs.set_nonblocking(false).map_err(failed)?;
        let started = self.perform(|subject| launch.job.run(subject, launch.stdio, theirs));
        Ok((started.await?, ours))
    }

    /// Makes the process's proxy, and follows it to its end.
    pub async fn launch(&self, process: &Arc<Process>, launch: Launch) -> Result<u32> {
        let birth = self.shim.reaper.expect_birth();
        let started = self.start_proxy(launch).await;
        let (pid, notices) = started.inspect_err(|_| process.end(Exit::killed()))?;
        let mut notices = BufReader::new(notices).lines();
        let (exit, pid) = (birth.claim(pid), pid as u32);
        process.state.send_modify(|state| state.pid = pid);
        let (process, id, events) = (process.clone(), self.id.clone(), self.shim.events.clone());
        let killing = self.killing.clone();
        tokio::spawn(async move {
            // To the end, because Kubernetes must hear of an OOM kill before the exit.
            while let Ok(Some(line)) = notices.next_line().await {
                job::log_notice(&id, &line);
                if line == OOM_NOTICE {
                    events.publish(TaskOOM {
                        container_id: id.clone(),
                        ..TaskOOM::default()
                    });
                }
            }
            let exit = exit.await.unwrap_or_else(|_| Exit::killed());
            drop(killing.write().await);
            let _turn = process.launch.lock().await;
            process.end(exit);
            events.publish(TaskExit {
                id: match process.exec_id.as_str() {
                    "" => id.clone(),
                    exec_id => exec_id.to_owned(),
                },
                container_id: id,
                pid,
                exit_status: exit.status,
                exited_at: exit.timestamp(),
                ..TaskExit::default()
            });
        });
        Ok(pid)
    }

    pub async fn start(&self, process: &Arc<Process>) -> Result<u32> {
        let mut turn = process.launch.lock().await;
        if process.state().status != Status::CREATED {
            return Err(too_early_or_late("the process has been started before"));
        }
        match turn.take() {
            Some(launch) => drop(self.launch(process, launch).await?),
            None => self.perform(|subject| Ok(subject.open()?.start()?)).await?,
        }
        process.set_status(Status::RUNNING);
        let (container_id, pid) = (self.id.clone(), process.state().pid);
        match process.exec_id.clone() {
            exec_id if exec_id.is_empty() => self.shim.events.publish(TaskStart {
                container_id,
                pid,
                ..TaskStart::default()
            }),
            exec_id => self.shim.events.publish(TaskExecStarted {
                container_id,
                exec_id,
                pid,
                ..TaskExecStarted::default()
            }),
        }
        Ok(pid)
    }

    pub async fn kill(&self, process: &Process, signal: i32, all: bool) -> Result<()> {
        let state = process.state();
        match (state.pid, state.exit) {
            (_, Some(_)) => Err(failure::finished()),
            (0, _) => Err(too_early_or_late("the process has not started")),
            _ if process.exec_id.is_empty() => {
                let _before_the_exit = self.killing.read().await;
                let kill = move |container: Container| container.kill(signal, all);
                self.with_container(kill).await
            }
            (pid, _) => {
                if !(1..=64).contains(&signal) {
                    return Err(failed(format_args!("{signal} is not a signal")));
                }
                // SAFETY: the number is a signal's, and is only sent to another process.
                let signal = unsafe { Signal::from_raw_unchecked(signal) };
                let sent = self.shim.reaper.signal(pid as i32, signal);
                sent.then_some(()).ok_or_else(failure::finished)
            }
        }
    }

    /// Removes a process that is not running, and with the first one the container.
    pub async fn delete(&self, process: &Process) -> Result<Exit> {
        let mut turn = process.launch.lock().await;
        if matches!(process.state().status, Status::RUNNING | Status::PAUSED) {
            return Err(too_early_or_late("cannot delete a process that is running"));
        }
        if turn.take().is_some() {
            process.end(Exit::killed());
        }
        drop(turn);
        if process.exec_id.is_empty() {
            self.perform(|subject| {
                subject.runtime.delete(&subject.id, true)?;
                rootfs::unmount_root(&subject.bundle)
            })
            .await?;
            let unstarted = |exec: &&Arc<Process>| exec.state().pid == 0;
            let execs = std::mem::take(&mut *self.execs());
            let execs = execs.values().filter(unstarted);
            execs.for_each(|exec| exec.end(Exit::killed()));
        }
        let exit = process.wait().await;
        let streams = std::mem::take(&mut *process.streams());
        streams.close().await;
        self.execs().remove(&process.exec_id);
        Ok(exit)
    }
}
