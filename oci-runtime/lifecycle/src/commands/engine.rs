//! A migration into containers that an engine makes, and so knows as its own.
//!
//! The receiver leaves a ticket in a directory, and has the engine start a container. The `create`
//! that the engine runs finds the ticket, sets the container up on an empty VM, and hands its proxy
//! to the receiver. `start` then has nothing to do.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use runxc_error::{Context, Error, Result, Status, warn_of};
use runxc_ipc::channel::{Channel, Listener};
use runxc_monitor::TIME_LIMIT;
use runxc_sandbox::{Incoming, Manifest, Offer, Origin};
use runxc_spec::json;
use runxc_sys::process::Process;
use runxc_sys::trace;
use rustix::event::{PollFd, PollFlags, poll};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::arrival::{Arrival, Prepared, RestoreSource};
use crate::builder::ContainerBuilder;
use crate::container::{Container, Runtime};

const TICKET: &str = "ticket.json";
const SOCKET: &str = "socket";

/// The engine at the destination of a migration.
pub trait Engine: Send {
    /// Takes the sender's [description](crate::SendOptions::engine). Returns the directories whose
    /// files must not be overwritten.
    fn accept(&mut self, description: &Value) -> Result<Vec<PathBuf>>;

    /// Makes and starts a container, whose `create` must go through
    /// [`create_for`](ContainerBuilder::create_for) with `arrival`. `member` is its ID at the source,
    /// unless it is the first.
    fn start(&mut self, member: Option<&str>, arrival: &Path) -> Result<()>;

    /// Removes what it has made. None of that has run.
    fn undo(&mut self) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
struct Ticket {
    manifest: Manifest,
    pod: Option<Process>,
}

impl Runtime {
    /// As [`ContainerBuilder::receive`], for containers that were sent with a description for `engine`.
    pub fn receive_for(engine: &mut dyn Engine, link: impl Read + Write) -> Result<()> {
        trace::begin("migrate receive", "for an engine");
        let mut dir = tempfile::Builder::new();
        let dir = dir
            .prefix("runxc-arrival-")
            .tempdir_in(runxc_sys::runtime_dir());
        let (mut dir, mut incoming) =
            (dir.context("cannot make a directory")?, Incoming::new(link));
        let mut first = None;
        let received = incoming.read_offer().and_then(|offer| {
            let missing = || Error::Failed("the sender was not given --podman".into());
            let description = offer.engine.as_ref().ok_or_else(missing)?;
            let (kept, arrival) = incoming.while_busy(|| {
                Ok((
                    engine.accept(description)?,
                    gather(engine, &offer, dir.path())?,
                ))
            })?;
            trace::step("containers made");
            first = Some((
                arrival.first().runtime.clone(),
                arrival.first().record.id.clone(),
            ));
            arrival.receive(&mut incoming, &offer, &kept).map(drop)
        });
        let may_have_run = first
            .is_some_and(|(runtime, id)| runtime.open(&id).is_ok_and(|it| !it.record.is_arriving));
        if received.is_err() && !may_have_run {
            let undone = engine.undo();
            // Without it, the engine could start them afresh.
            dir.disable_cleanup(undone.is_err());
            warn_of(undone);
        }
        drop(dir);
        incoming.answer(&received);
        received
    }
}

fn gather(engine: &mut dyn Engine, offer: &Offer, dir: &Path) -> Result<Arrival> {
    let mut first = Manifest::parse(offer.manifest.to_string().as_bytes())?;
    let members = std::mem::take(&mut first.members)
        .into_iter()
        .map(|(id, manifest)| (Some(id), manifest));
    let listener = Listener::bind(&dir.join(SOCKET)).context("cannot make a socket")?;
    let mut arrival = Arrival {
        all: Vec::new(),
        origin: Origin::Migration,
        must_stay: true,
    };
    for (id, manifest) in [(None, first)].into_iter().chain(members) {
        let ticket = serde_json::to_vec(&Ticket {
            manifest,
            pod: arrival.monitor()?,
        });
        fs::write(dir.join(TICKET), ticket.map_err(Error::flatten)?)
            .context("cannot write a ticket")?;
        engine.start(id.as_deref(), dir)?;
        let take = || match poll(
            &mut [PollFd::new(&listener, PollFlags::IN)],
            Some(&Default::default()),
        )? {
            0 => Err(ErrorKind::NotConnected.into()),
            _ => listener.accept()?.receive_with::<(PathBuf, String)>(),
        };
        let ((root, id), setup) = take().context("the engine has not run this runxc")?;
        let mut container = Runtime { root }.open(&id)?;
        let lock = container.lock_for("fill", &[Status::Running])?;
        arrival.all.push(Prepared {
            container,
            lock,
            setup: setup.ok_or(Error::NotRunning)?.into(),
        });
    }
    Ok(arrival)
}

impl ContainerBuilder<'_> {
    /// Sets the container up for the migration that is arriving in this directory. Once that is over
    /// the directory has gone, and this is [`create`](Self::create).
    pub fn create_for(self, arrival: &Path) -> Result<Container> {
        if !arrival.exists() {
            return self.create();
        }
        trace::begin("create", self.id);
        let receiver = Channel::connect(&arrival.join(SOCKET), TIME_LIMIT);
        let receiver = receiver
            .context("the container was being moved here, and that was cut short; remove it")?;
        let Ticket { manifest, pod } = json::parse(&json::read(&arrival.join(TICKET))?, TICKET)?;
        let (manifest, origin) = (&manifest, Origin::Migration);
        let Prepared {
            mut container,
            lock,
            setup,
        } = self.build(Some(RestoreSource {
            manifest,
            origin,
            snapshot: None,
            pod,
        }))?;
        container.record.is_arriving = true;
        let handed = container.set_status(Status::Created, &lock).and_then(|()| {
            let message = (&container.runtime.root, &container.record.id);
            receiver
                .send_with(&message, Some(setup.as_fd()))
                .context("the migration has ended")
        });
        handed
            .inspect_err(|_| warn_of(container.destroy(&lock)))
            .map(|()| container)
    }
}
