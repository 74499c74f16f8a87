//! Has a guest put its files in order, before it is ended or saved and after it is restored.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use runxc_error::{Error, Result};
use runxc_protocol::{self as protocol, Features, Progress, Request, Task};

use super::guest::{Hurried, guest_failure};
use super::{Client, TIME_LIMIT, call, nonsense, too_old};

/// How long a task may go on without progress, and how long in all.
#[derive(Clone, Copy)]
pub struct Patience {
    pub idle: Duration,
    pub total: Duration,
}

impl Patience {
    /// For a container that is being killed.
    pub const BRIEF: Self = Self {
        idle: Duration::from_secs(5),
        total: Duration::from_secs(60),
    };
    pub const AMPLE: Self = Self {
        idle: TIME_LIMIT,
        total: Duration::from_secs(3600),
    };
}

impl Client {
    /// Has the guest carry out a task. False if its guest-init is too old for that.
    pub fn perform(&self, task: &Task, patience: Patience) -> Result<bool> {
        let is_known = self.guest_features(patience)?.contains(task.feature());
        if is_known {
            self.follow(task, patience)?;
        }
        Ok(is_known)
    }

    fn guest_features(&self, patience: Patience) -> Result<Features> {
        if let Some(features) = self.guest_features.get() {
            return Ok(*features);
        }
        let (stream, start) = (&self.guest(patience.idle)?, Instant::now());
        let deadline = start + patience.idle;
        let features = protocol::hello(&mut Hurried { stream, deadline });
        let features = features.map_err(|error| failure(error, start))?;
        Ok(*self.guest_features.get_or_init(|| features))
    }

    fn follow(&self, task: &Task, patience: Patience) -> Result<()> {
        let (stream, start) = (&self.guest(patience.idle)?, Instant::now());
        let deadline = start + patience.idle;
        let (mut connection, mut least) = (Hurried { stream, deadline }, u64::MAX);
        let mut answer = protocol::send(&mut connection, task).map(|()| Progress::Left(least));
        loop {
            match answer {
                Ok(Progress::Left(left)) if left < least => {
                    least = left;
                    let extended = Instant::now() + patience.idle;
                    connection.deadline = extended.min(start + patience.total);
                }
                Ok(Progress::Left(_)) => {}
                Ok(Progress::Done) => return Ok(()),
                Ok(Progress::Failed(failure)) => return Err(Error::flatten(failure)),
                Ok(Progress::Unsupported) => return Err(too_old("guest-init", task)),
                Ok(_) => return Err(nonsense()),
                Err(error) => return Err(failure(error, start)),
            }
            answer = protocol::receive(&mut connection);
        }
    }

    /// Kills a container in the guest, and waits until the host has what it stored through shared
    /// mappings. `ends_within` tells whether its proxy has ended, which shows the same.
    pub fn kill_container(&self, id: String, ends_within: impl Fn(Duration) -> bool) -> Result<()> {
        let (signal, all) = (libc::SIGKILL, true);
        let request = Request::Signal { id, signal, all };
        call(&mut self.guest(Patience::BRIEF.idle)?, &request)?;
        // Most end at once, and are spared the request.
        let is_safe = ends_within(Duration::from_millis(200))
            || self.perform(&Task::WriteBack {}, Patience::BRIEF)?
            || ends_within(Patience::BRIEF.idle);
        match is_safe {
            true => Ok(()),
            false => Err(Error::Failed("the guest did not end it in time".into())),
        }
    }
}

fn failure(error: protocol::Error, start: Instant) -> Error {
    match error {
        protocol::Error::Io(error) if error.kind() == ErrorKind::WouldBlock => {
            let time = start.elapsed().as_secs();
            Error::Failed(format!(
                "the guest has not finished with its files after {time} s"
            ))
        }
        other => guest_failure(other),
    }
}

/// For when [`Client::kill_container`] has failed, and the container is killed from outside.
pub fn loss_warning(id: &str, error: &Error) -> String {
    format!("data that container {id} stored through shared mappings may be lost: {error}")
}
