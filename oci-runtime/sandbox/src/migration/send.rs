//! The source's side.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use runxc_error::{Context, Error, Result};
use runxc_monitor::{Client, PageBuffer, Patience, TIME_LIMIT};
use runxc_network::identity;
use runxc_protocol::Task;
use runxc_sys::trace;

use super::pace::Pace;
use super::storage::Storage;
use super::wire::{self, Message, Offer, Wire};
use crate::manifest::Manifest;
use crate::sandbox::Sandbox;

/// A slowed guest runs for its share of each of these.
const THROTTLE_PERIOD: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub enum Strategy {
    /// Copies while the guest runs, until the rest would take about this long.
    Live { downtime: Duration },
    /// Stops the guest first, and so sends each page once.
    StopAndCopy,
}

/// How far a migration has got.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Pass {
    /// From 1.
    pub number: u32,
    /// Whether the guest is stopped.
    pub is_last: bool,
    pub bytes_sent: u64,
    pub bytes_left: u64,
    /// The share of its time that the guest is held back, in percent.
    pub throttle: u32,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Report {
    pub last_pass: Pass,
    /// From stopping the guest here until word came that it runs there.
    pub downtime: Duration,
}

struct Sender<'a, L> {
    wire: Wire<L>,
    monitor: Arc<Client>,
    buffer: PageBuffer,
    pass: Pass,
    show: &'a mut dyn FnMut(Pass),
}

impl Sandbox {
    /// Moves the VM to the other end of `link`, which must time out by itself, and leaves it paused
    /// here. `commit` comes just before the point of no return, with the addresses that leave. After
    /// an error before that, the VM runs on.
    pub fn send(
        &self,
        link: impl Read + Write,
        (manifest, storage): (Manifest, Storage),
        strategy: Strategy,
        show: &mut dyn FnMut(Pass),
        commit: impl FnOnce(identity::Addresses) -> Result<()>,
    ) -> Result<Report> {
        let namespace = self
            .subject()?
            .proxy
            .ok_or(Error::NotRunning)?
            .namespace("net");
        let namespace = namespace.context("cannot open the container's network namespace")?;
        let offer = Offer {
            manifest: serde_json::to_value(manifest).map_err(Error::flatten)?,
            storage,
            network: identity::read(&namespace).map_err(Error::flatten)?,
            features: wire::SECTIONS,
        };
        let addresses = identity::addresses_of(&offer.network);
        let mut sender = Sender {
            wire: Wire::new(link),
            monitor: self.connect(TIME_LIMIT)?,
            buffer: PageBuffer::new().context("cannot make a buffer")?,
            pass: Pass::default(),
            show,
        };
        sender.begin(offer)?;
        trace::step("offer accepted");
        if let Strategy::Live { downtime } = strategy {
            let throttler = self.connect(TIME_LIMIT)?;
            thread::scope(|scope| {
                let (throttles, changes) = mpsc::channel();
                let builder = thread::Builder::new();
                let spawned = builder.spawn_scoped(scope, || hold_back(&throttler, changes));
                spawned.context("cannot start a thread")?;
                sender.copy_live(Pace::new(downtime), &throttles)
            })?;
        }

        let stopped = Instant::now();
        let _suspended = self.suspend_through(sender.monitor.clone())?;
        sender.monitor.rescan(true)?;
        trace::step("VM paused");
        sender.copy(true)?;
        sender.expect_ready()?;
        trace::step("last pass received");

        commit(addresses)?;
        sender.commit()?;
        Ok(Report {
            last_pass: sender.pass,
            downtime: stopped.elapsed(),
        })
    }

    /// Lets a VM run again that was paused by a [`send`](Self::send).
    pub fn take_back(&self) -> Result<()> {
        self.connect(TIME_LIMIT)?.resume()
    }
}

impl<L: Read + Write> Sender<'_, L> {
    /// Returns once the destination has found itself fit, its CPU included.
    fn begin(&mut self, offer: Offer) -> Result<()> {
        self.wire.send(&Message::Version(wire::VERSION))?;
        self.expect_ready()?;
        self.wire.send(&Message::Offer(Box::new(offer)))?;
        let features = match self.wire.message()? {
            Message::Accepted { features } => features,
            other => require_ready(other).map(|()| 0)?,
        };
        self.monitor.export(true, features & wire::SECTIONS != 0)?;
        let mut processor = Vec::new();
        self.monitor.collect(&self.buffer, &mut processor)?;
        self.wire.send_batch(&processor)?;
        self.expect_ready()
    }

    /// Returns once the container runs at the destination. No answer lets it run here again: the
    /// first release says `Refused` even of a copy that has run.
    fn commit(&mut self) -> Result<()> {
        self.monitor.commit()?;
        trace::step("move committed");
        self.wire.send(&Message::Go)?;
        trace::step("destination told");
        match self.wire.message()? {
            Message::Running => trace::step("container running at the destination"),
            Message::Refused(reason) | Message::Failed(reason) => {
                return Err(Error::Failed(reason));
            }
            _ => return Err(wire::unexpected()),
        }
        Ok(())
    }

    fn copy_live(&mut self, mut pace: Pace, throttles: &mpsc::Sender<u32>) -> Result<()> {
        // What is written now need not be once the container has stopped.
        self.monitor.perform(&Task::WriteBack {}, Patience::AMPLE)?;
        loop {
            let (start, before) = (Instant::now(), self.wire.bytes_sent);
            self.copy(false)?;
            self.wire.send(&Message::Sync)?;
            self.expect_ready()?;
            trace::step(format_args!("pass {} received", self.pass.number));
            let changed = self.monitor.rescan(false)?;
            if !pace.goes_on(self.wire.bytes_sent - before, start.elapsed(), changed) {
                return Ok(());
            }
            self.pass.throttle = pace.throttle();
            // If that thread has lost the monitor, the next pass finds the same.
            let _ = throttles.send(pace.throttle());
        }
    }

    fn copy(&mut self, is_last: bool) -> Result<()> {
        (self.pass.number, self.pass.is_last) = (self.pass.number + 1, is_last);
        let (mut batch, mut left_before) = (Vec::new(), u64::MAX);
        loop {
            let progress = self.monitor.collect(&self.buffer, &mut batch)?;
            if progress.left > 0 && progress.left >= left_before {
                return Err(Error::Failed("the VM's monitor makes no progress".into()));
            }
            left_before = progress.left;
            self.wire.send_batch(&batch)?;
            (self.pass.bytes_sent, self.pass.bytes_left) = (self.wire.bytes_sent, progress.left);
            (self.show)(self.pass);
            if progress.is_complete || (!is_last && progress.left == 0) {
                return Ok(());
            }
        }
    }

    fn expect_ready(&mut self) -> Result<()> {
        require_ready(self.wire.message()?)
    }
}

fn require_ready(answer: Message) -> Result<()> {
    match answer {
        Message::Ready => Ok(()),
        Message::Refused(reason) => {
            Err(Error::Failed(format!("the destination refuses: {reason}")))
        }
        _ => Err(wire::unexpected()),
    }
}

/// Each stall ends by itself, so a guest is not left slow if this process is killed.
fn hold_back(monitor: &Client, changes: Receiver<u32>) {
    let mut throttle = 0;
    loop {
        match changes.recv_timeout(THROTTLE_PERIOD) {
            Ok(percent) => throttle = percent,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if throttle > 0 && monitor.stall(THROTTLE_PERIOD * throttle / 100).is_err() {
            return;
        }
    }
}
