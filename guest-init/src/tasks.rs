//! Carries out the host's tasks, and tells it how they go.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Result;
use runxc_protocol::{Features, Progress, Task, send};

use crate::files::{self, MappedFiles, OnProgress};
use crate::{agent, clock, container, host_sockets, identity, page_cache, sys};

const REPORT_PERIOD: Duration = Duration::from_millis(250);

pub fn answer(task: Task, connection: &mut File) {
    let kept = match task {
        Task::Agent { id } => return agent::answer(&id, connection),
        Task::OfferSocket { id } => host_sockets::accept(id, connection, container::id_of_process),
        Task::CallSocket { listener, caller } => host_sockets::call(listener, caller, connection),
        _ => return report_on(task, connection),
    };
    if let Err(error) = kept {
        sys::reply(connection, &Progress::Failed(sys::failure(&error)));
    }
}

fn report_on(task: Task, connection: &mut File) {
    let mut reported = Instant::now();
    let mut on_progress = |left| {
        if reported.elapsed() > REPORT_PERIOD {
            reported = Instant::now();
            send(connection, &Progress::Left(left))?;
        }
        Ok(())
    };
    let outcome = carry_out(task, &mut on_progress);
    let outcome = outcome.unwrap_or_else(|error| Progress::Failed(sys::failure(&error)));
    sys::reply(connection, &outcome);
}

fn carry_out(task: Task, on_progress: OnProgress) -> Result<Progress> {
    match task {
        Task::Hello { .. } => {
            let features = Features::all().bits();
            return Ok(Progress::Hello { features });
        }
        Task::WriteBack {} => files::write_back_with_progress(on_progress),
        Task::NoteMappedFiles { id } => {
            let container = container::find(&id)?;
            let noted = MappedFiles::note(&container.cgroup().pids()?, on_progress)?;
            *sys::lock(&container.mapped_files) = noted;
            files::close_kept()
        }
        Task::RefreshFiles { id } => {
            let container = container::find(&id)?;
            let noted = std::mem::take(&mut *sys::lock(&container.mapped_files));
            noted.check(on_progress)?;
            files::close_kept()?;
            files::drop_cached(&container.cgroup().pids()?)
        }
        Task::Renew { seed, clock_lag_us } => {
            identity::reseed(&seed)?;
            clock::step(clock_lag_us)
        }
        Task::Reclaim {} => page_cache::free_all(),
        Task::FitLimit { excess } => files::fit_limit(excess),
        Task::Inherit {
            id,
            number,
            address,
            is_blocking,
        } => host_sockets::inherit((id, number), address, is_blocking),
        _ => return Ok(Progress::Unsupported),
    }
    .map(|()| Progress::Done)
}
