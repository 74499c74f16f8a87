//! containerd's task API.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use containerd_shim::TtrpcContext as Context;
use containerd_shim::api::*;
use containerd_shim::protos::api::ProcessInfo;
use containerd_shim::protos::events::task::*;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::shim::oci::{CheckpointOptions, ProcessDetails};
use containerd_shim::protos::ttrpc::Code;
use containerd_shim::util::convert_to_any;
use runxc_lifecycle::read_resources;
use tokio::sync::{Notify, RwLock};

use crate::bundle::Bundle;
use crate::failure::{Result, failed, not_found, too_early_or_late, with_code};
use crate::job::Job;
use crate::process::{Launch, Process};
use crate::rootfs::Mount;
use crate::streams::Streams;
use crate::task::{Surroundings, Task};
use crate::{metrics, port_forward};

/// A message with these fields, and defaults for the rest.
macro_rules! message {
    ($kind:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        $kind { $($field $(: $value)?,)* ..$kind::default() }
    };
}

pub struct Service {
    shim: Surroundings,
    tasks: Mutex<BTreeMap<String, Arc<Task>>>,
    /// Read-locked by each creation, so that the shim does not end during one.
    creating: RwLock<()>,
    pub shutdown: Notify,
}

impl Service {
    pub fn new(shim: Surroundings) -> Self {
        Self {
            shim,
            tasks: Mutex::default(),
            creating: RwLock::default(),
            shutdown: Notify::new(),
        }
    }

    fn tasks(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Task>>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn task(&self, id: &str) -> Result<Arc<Task>> {
        let found = self.tasks().get(id).cloned();
        found.ok_or_else(|| not_found(format_args!("container {id} does not exist")))
    }

    fn process(&self, id: &str, exec_id: &str) -> Result<Arc<Process>> {
        self.task(id)?.process(exec_id)
    }

    async fn prepare(&self, id: &str, exec_id: &str, names: TaskIO, job: Job) -> Result<Process> {
        let opened = Streams::open(&names, &self.shim.namespace, id).await;
        let (streams, stdio) = opened.map_err(failed)?;
        let launch = Launch { job, stdio };
        Ok(Process::new(exec_id.into(), names, streams, launch))
    }

    async fn make(&self, request: CreateTaskRequest) -> Result<u32> {
        let _creating = self.creating.read().await;
        let CreateTaskRequest {
            id,
            bundle,
            rootfs,
            checkpoint,
            ..
        } = request;
        let CreateTaskRequest {
            stdin,
            stdout,
            stderr,
            terminal,
            ..
        } = request;
        if self.task(&id).is_ok() {
            return Err(exists(&id));
        }
        let is_sandbox = Bundle::read(Path::new(&bundle))
            .map_err(failed)?
            .is_sandbox();
        let names = message!(TaskIO {
            stdin,
            stdout,
            stderr,
            terminal
        });
        let job = Job::Create {
            root: rootfs.iter().map(Mount::from).collect(),
            snapshot: (!checkpoint.is_empty()).then(|| PathBuf::from(&checkpoint)),
        };
        let task = Arc::new(Task {
            first: Arc::new(self.prepare(&id, "", names.clone(), job).await?),
            id: id.clone(),
            bundle: bundle.clone().into(),
            execs: Mutex::default(),
            overdue: 0.into(),
            killing: Arc::default(),
            shim: self.shim.clone(),
        });
        let mut turn = task.first.launch.lock().await;
        // A restored container runs at once, so that waits for `start`.
        if let Some(launch) = turn.take_if(|_| checkpoint.is_empty()) {
            task.launch(&task.first, launch).await?;
        }
        self.tasks().insert(id.clone(), task.clone());
        if is_sandbox {
            port_forward::start(task.clone()).await;
        }
        let (pid, io) = (task.first.state().pid, Some(names).into());
        let event = message!(TaskCreate {
            container_id: id,
            bundle,
            rootfs,
            io,
            checkpoint,
            pid
        });
        self.shim.events.publish(event);
        Ok(pid)
    }
}

fn exists(id: &str) -> containerd_shim::protos::ttrpc::Error {
    with_code(Code::ALREADY_EXISTS, format_args!("{id} exists already"))
}

/// A request is dropped at its deadline. Work that changes something must go on to its end.
async fn to_the_end<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.map_err(failed)?
}

pub struct Api(pub Arc<Service>);

#[async_trait]
impl containerd_shim::Task for Api {
    async fn create(&self, _: &Context, request: CreateTaskRequest) -> Result<CreateTaskResponse> {
        let service = self.0.clone();
        let pid = to_the_end(async move { service.make(request).await }).await?;
        Ok(message!(CreateTaskResponse { pid }))
    }

    async fn start(&self, _: &Context, request: StartRequest) -> Result<StartResponse> {
        let task = self.0.task(&request.id)?;
        let process = task.process(&request.exec_id)?;
        let pid = to_the_end(async move { task.start(&process).await }).await?;
        Ok(message!(StartResponse { pid }))
    }

    async fn exec(&self, _: &Context, request: ExecProcessRequest) -> Result<Empty> {
        let ExecProcessRequest {
            id, exec_id, spec, ..
        } = request;
        let ExecProcessRequest {
            stdin,
            stdout,
            stderr,
            terminal,
            ..
        } = request;
        let task = self.0.task(&id)?;
        if task.process(&exec_id).is_ok() {
            return Err(exists(&exec_id));
        }
        if task.first.state().exit.is_some() {
            return Err(too_early_or_late(
                "cannot exec in a container that is stopped",
            ));
        }
        let names = message!(TaskIO {
            stdin,
            stdout,
            stderr,
            terminal
        });
        let job = Job::Exec(spec.value.clone());
        let process = self.0.prepare(&id, &exec_id, names, job).await?;
        task.execs().insert(exec_id.clone(), Arc::new(process));
        let event = message!(TaskExecAdded {
            container_id: id,
            exec_id
        });
        task.shim.events.publish(event);
        Ok(Empty::new())
    }

    async fn state(&self, _: &Context, request: StateRequest) -> Result<StateResponse> {
        let task = self.0.task(&request.id)?;
        let process = task.process(&request.exec_id)?;
        let (state, names) = (process.state(), process.names.clone());
        let status = match (state.status, task.first.state().status) {
            (Status::RUNNING, Status::PAUSED) => Status::PAUSED,
            (own, _) => own,
        };
        Ok(message!(StateResponse {
            id: request.id,
            exec_id: request.exec_id,
            bundle: task.bundle.to_string_lossy().into(),
            pid: state.pid,
            status: status.into(),
            stdin: names.stdin,
            stdout: names.stdout,
            stderr: names.stderr,
            terminal: names.terminal,
            exit_status: state.exit.map_or(0, |exit| exit.status),
            exited_at: state.exit.map(|exit| exit.timestamp()).unwrap_or_default(),
        }))
    }

    async fn wait(&self, _: &Context, request: WaitRequest) -> Result<WaitResponse> {
        let exit = self.0.process(&request.id, &request.exec_id)?.wait().await;
        Ok(message!(WaitResponse {
            exit_status: exit.status,
            exited_at: exit.timestamp()
        }))
    }

    async fn kill(&self, _: &Context, request: KillRequest) -> Result<Empty> {
        let task = self.0.task(&request.id)?;
        let process = task.process(&request.exec_id)?;
        task.kill(&process, request.signal as i32, request.all)
            .await?;
        Ok(Empty::new())
    }

    async fn delete(&self, _: &Context, request: DeleteRequest) -> Result<DeleteResponse> {
        let (service, task) = (self.0.clone(), self.0.task(&request.id)?);
        let process = task.process(&request.exec_id)?;
        to_the_end(async move {
            let exit = task.delete(&process).await?;
            let (pid, exit_status) = (process.state().pid, exit.status);
            if process.exec_id.is_empty() && service.tasks().remove(&task.id).is_some() {
                let (container_id, exited_at) = (request.id, exit.timestamp());
                let event = message!(TaskDelete {
                    container_id,
                    pid,
                    exit_status,
                    exited_at
                });
                task.shim.events.publish(event);
            }
            Ok(message!(DeleteResponse {
                pid,
                exit_status,
                exited_at: exit.timestamp()
            }))
        })
        .await
    }

    /// Those of the proxies: a guest's IDs mean nothing on the host.
    async fn pids(&self, _: &Context, request: PidsRequest) -> Result<PidsResponse> {
        let task = self.0.task(&request.id)?;
        let describe = |process: &Arc<Process>| {
            let (state, exec_id) = (process.state(), process.exec_id.clone());
            let details = (!exec_id.is_empty()).then(|| message!(ProcessDetails { exec_id }));
            let info = details.and_then(|details| convert_to_any(Box::new(details)).ok());
            // At its start, containerd 2 deletes a task that lists no process, and loses its status.
            let is_listed = state.pid != 0 && (state.exit.is_none() || process.exec_id.is_empty());
            is_listed.then(|| {
                message!(ProcessInfo {
                    pid: state.pid,
                    info: info.into()
                })
            })
        };
        let execs = task.execs();
        let all = [&task.first].into_iter().chain(execs.values());
        Ok(message!(PidsResponse {
            processes: all.filter_map(describe).collect()
        }))
    }

    async fn pause(&self, _: &Context, request: PauseRequest) -> Result<Empty> {
        let task = self.0.task(&request.id)?;
        to_the_end(async move {
            task.with_container(|mut container| container.pause())
                .await?;
            task.first.set_status(Status::PAUSED);
            task.shim.events.publish(message!(TaskPaused {
                container_id: request.id
            }));
            Ok(Empty::new())
        })
        .await
    }

    async fn resume(&self, _: &Context, request: ResumeRequest) -> Result<Empty> {
        let task = self.0.task(&request.id)?;
        to_the_end(async move {
            task.with_container(|mut container| container.resume())
                .await?;
            task.first.set_status(Status::RUNNING);
            task.shim.events.publish(message!(TaskResumed {
                container_id: request.id
            }));
            Ok(Empty::new())
        })
        .await
    }

    async fn checkpoint(&self, _: &Context, request: CheckpointTaskRequest) -> Result<Empty> {
        let task = self.0.task(&request.id)?;
        let options = CheckpointOptions::parse_from_bytes(&request.options.value);
        let (dir, exit) = (PathBuf::from(&request.path), options.map_err(failed)?.exit);
        task.perform(move |subject| Ok(subject.open()?.checkpoint(&dir, !exit)?))
            .await?;
        let (container_id, checkpoint) = (request.id, request.path);
        task.shim.events.publish(message!(TaskCheckpointed {
            container_id,
            checkpoint
        }));
        Ok(Empty::new())
    }

    async fn resize_pty(&self, _: &Context, request: ResizePtyRequest) -> Result<Empty> {
        let process = self.0.process(&request.id, &request.exec_id)?;
        let resized = process.streams().resize(request.width, request.height);
        resized.map(|()| Empty::new()).map_err(failed)
    }

    async fn close_io(&self, _: &Context, request: CloseIORequest) -> Result<Empty> {
        let process = self.0.process(&request.id, &request.exec_id)?;
        if request.stdin {
            process.streams().close_input();
        }
        Ok(Empty::new())
    }

    async fn update(&self, _: &Context, request: UpdateTaskRequest) -> Result<Empty> {
        let resources = read_resources(&request.resources.value[..]).map_err(failed)?;
        let task = self.0.task(&request.id)?;
        task.perform(move |subject| Ok(subject.open()?.update(&resources)?))
            .await?;
        Ok(Empty::new())
    }

    async fn stats(&self, _: &Context, request: StatsRequest) -> Result<StatsResponse> {
        let task = self.0.task(&request.id)?;
        let stats = task.stats().await?;
        let stats = convert_to_any(Box::new(metrics::from(&stats))).map_err(failed)?;
        Ok(message!(StatsResponse {
            stats: Some(stats).into()
        }))
    }

    async fn connect(&self, _: &Context, request: ConnectRequest) -> Result<ConnectResponse> {
        let task = self.0.task(&request.id);
        Ok(message!(ConnectResponse {
            shim_pid: std::process::id(),
            task_pid: task.map_or(0, |task| task.first.state().pid),
            version: env!("CARGO_PKG_VERSION").into(),
        }))
    }

    /// containerd asks this after each container of a pod.
    async fn shutdown(&self, _: &Context, _: ShutdownRequest) -> Result<Empty> {
        let _none_in_the_making = self.0.creating.write().await;
        if self.0.tasks().is_empty() {
            self.0.shutdown.notify_one();
        }
        Ok(Empty::new())
    }
}
