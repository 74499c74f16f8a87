//! A container's first process, or one of `exec`, as containerd sees it.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard, PoisonError};

use containerd_shim::api::Status;
use containerd_shim::protos::events::task::TaskIO;
use tokio::sync::watch;

use crate::job::Job;
use crate::reaper::Exit;
use crate::streams::Streams;

pub struct Process {
    /// Empty for the first.
    pub exec_id: String,
    pub names: TaskIO,
    pub state: watch::Sender<State>,
    /// What is to make its proxy, until that is done. Holding the lock also holds back the news
    /// of its exit, which must not overtake that of its start.
    pub launch: tokio::sync::Mutex<Option<Launch>>,
    streams: Mutex<Streams>,
}

pub struct Launch {
    pub job: Job,
    pub stdio: [OwnedFd; 3],
}

#[derive(Clone, Copy)]
pub struct State {
    /// Of the proxy, or 0 before there is one.
    pub pid: u32,
    pub status: Status,
    pub exit: Option<Exit>,
}

impl Process {
    pub fn new(exec_id: String, names: TaskIO, streams: Streams, launch: Launch) -> Self {
        Self {
            exec_id,
            names,
            state: watch::Sender::new(State {
                pid: 0,
                status: Status::CREATED,
                exit: None,
            }),
            launch: Some(launch).into(),
            streams: streams.into(),
        }
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub fn streams(&self) -> MutexGuard<'_, Streams> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Nothing follows an exit.
    pub fn set_status(&self, status: Status) {
        self.state.send_modify(|state| {
            state.status = state.exit.map_or(status, |_| Status::STOPPED);
        });
    }

    pub fn end(&self, exit: Exit) {
        self.state.send_modify(|state| {
            (state.status, state.exit) = (Status::STOPPED, state.exit.or(Some(exit)));
        });
    }

    pub async fn wait(&self) -> Exit {
        let mut changes = self.state.subscribe();
        let ended = changes.wait_for(|state| state.exit.is_some()).await;
        let exit = ended.ok().and_then(|state| state.exit);
        exit.unwrap_or_else(Exit::killed)
    }
}
