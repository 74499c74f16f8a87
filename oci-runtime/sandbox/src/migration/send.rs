//! The source's side.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use runxc_error::{Context, Error, Result};
use runxc_monitor::{Client, PageBuffer, Patience, TIME_LIMIT};
use runxc_network::identity;
use runxc_protocol::{Network, Task};
use runxc_sys::trace;
use runxc_vmm::DictionaryIndex;
use serde_json::Value;

use super::compression::Compression;
use super::files::Sources;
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

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SendOptions {
    pub strategy: Strategy,
    /// Makes further passes within the downtime, for as long as each halves what is left.
    pub is_thorough: bool,
    /// The destination gets the roots and volumes that it does not share.
    pub copies_files: bool,
    /// The other containers of its VM go with it. Without this, a pod is refused.
    pub takes_pod: bool,
    /// For an engine at the destination, which is to make the containers. They stay paused here, for
    /// this host's engine to remove.
    pub engine: Option<Value>,
    /// Only these go with it, and no route. By default the whole network does.
    pub addresses: Option<Vec<IpAddr>>,
}

impl From<Strategy> for SendOptions {
    fn from(strategy: Strategy) -> Self {
        Self {
            strategy,
            is_thorough: false,
            copies_files: false,
            takes_pod: false,
            engine: None,
            addresses: None,
        }
    }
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
    files: Sources,
    /// For the first pass.
    known: Option<DictionaryIndex>,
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
        (manifest, storage): (Manifest, &[Storage]),
        options: &SendOptions,
        show: &mut dyn FnMut(Pass),
        commit: impl FnOnce(identity::Addresses) -> Result<()>,
    ) -> Result<Report> {
        let network = self.network_to_move(options)?;
        let addresses = identity::addresses_of(&network);
        let files = if options.copies_files { wire::FILES } else { 0 };
        let (first, more) = storage.split_first().ok_or(Error::NotRunning)?;
        let offer = Offer {
            manifest: serde_json::to_value(manifest).map_err(Error::flatten)?,
            storage: first.clone(),
            more_storage: more.into(),
            engine: options.engine.clone(),
            features: wire::SECTIONS | wire::COMPRESSION | wire::KNOWN_PAGES | wire::DELTAS | files,
            network,
        };
        let mut sender = Sender {
            wire: Wire::new(link),
            monitor: self.connect(TIME_LIMIT)?,
            buffer: PageBuffer::new().context("cannot make a buffer")?,
            files: Sources::default(),
            known: None,
            pass: Pass::default(),
            show,
        };
        let features = sender.begin(offer)?;
        trace::step("offer accepted");
        // A destination that lacks the feature has found all the storage shared.
        if features & files != 0 {
            sender.files = Sources::negotiate(&mut sender.wire, storage)?;
            sender.files.pass(&mut sender.wire)?;
        }
        if let Strategy::Live { downtime } = options.strategy {
            let throttler = self.connect(TIME_LIMIT)?;
            thread::scope(|scope| {
                let (throttles, changes) = mpsc::channel();
                let builder = thread::Builder::new();
                let spawned = builder.spawn_scoped(scope, || hold_back(&throttler, changes));
                spawned.context("cannot start a thread")?;
                sender.copy_live(Pace::new(downtime, options.is_thorough), &throttles)
            })?;
        }

        sender
            .wire
            .compression
            .iter_mut()
            .for_each(Compression::hurry);
        let stopped = Instant::now();
        let _suspended = self.suspend_through(sender.monitor.clone())?;
        sender.monitor.rescan(true)?;
        trace::step("VM paused");
        // The destination opens them when it has the last batch.
        sender.files.pass(&mut sender.wire)?;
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

    fn network_to_move(&self, options: &SendOptions) -> Result<Network> {
        let namespace = self
            .subject()?
            .proxy
            .ok_or(Error::NotRunning)?
            .namespace("net");
        let namespace = namespace.context("cannot open the container's network namespace")?;
        let mut network = identity::read(&namespace).map_err(Error::flatten)?;
        if let Some(kept) = &options.addresses {
            (network.routes, network.neighbours) = Default::default();
            for interface in &mut network.interfaces {
                interface
                    .addresses
                    .retain(|address| kept.contains(&address.local));
            }
        }
        Ok(network)
    }

    /// Lets a VM run again that was paused by a [`send`](Self::send).
    pub fn take_back(&self) -> Result<()> {
        self.connect(TIME_LIMIT)?.resume()
    }
}

impl<L: Read + Write> Sender<'_, L> {
    /// Returns once the destination has found itself fit, its CPU included, with its features.
    fn begin(&mut self, offer: Offer) -> Result<u64> {
        self.wire.send(&Message::Version(wire::VERSION))?;
        self.expect_ready()?;
        self.wire.send(&Message::Offer(Box::new(offer)))?;
        let features = match self.wire.answer()? {
            Message::Accepted { features } => features,
            other => other.require_ready().map(|()| 0)?,
        };
        if features & wire::COMPRESSION != 0 {
            self.wire.compression = Some(Compression::new().context("cannot compress")?);
        }
        self.monitor.export(
            true,
            features & wire::SECTIONS != 0,
            features & wire::DELTAS != 0,
        )?;
        let mut processor = Vec::new();
        self.monitor.collect(&self.buffer, &mut processor)?;
        self.wire.send_batch(&processor)?;
        self.expect_ready()?;
        if features & wire::KNOWN_PAGES != 0 {
            self.wire.send(&Message::ListPages)?;
            let index = |hashes: &[u8]| (!hashes.is_empty()).then(|| DictionaryIndex::new(hashes));
            self.known = self.wire.answering_batch(index)?;
        }
        Ok(features)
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
        let mut pending = None;
        loop {
            // What is written now need not be once the container has stopped. And the pages that
            // guest-init then changes will have been sent lately, so that their deltas are short.
            self.monitor.perform(&Task::WriteBack {}, Patience::AMPLE)?;
            let (start, before) = (Instant::now(), self.wire.bytes_given);
            self.copy(false)?;
            let after_memory = self.wire.bytes_given;
            self.files.pass(&mut self.wire)?;
            self.wire.send(&Message::Sync)?;
            self.expect_ready()?;
            trace::step(format_args!("pass {} received", self.pass.number));
            // In whole pages, as the next pass is. The files are taken to change as much again.
            let (memory, files) = (
                pending.unwrap_or(after_memory - before),
                self.wire.bytes_given - after_memory,
            );
            let changed = *pending.insert(self.monitor.rescan(false)?) + files;
            if !pace.goes_on(memory + files, start.elapsed(), changed) {
                return Ok(());
            }
            self.pass.throttle = pace.throttle();
            // If that thread has lost the monitor, the next pass finds the same.
            let _ = throttles.send(pace.throttle());
        }
    }

    fn copy(&mut self, is_last: bool) -> Result<()> {
        (self.pass.number, self.pass.is_last) = (self.pass.number + 1, is_last);
        let (mut batch, mut left_before, known) = (Vec::new(), u64::MAX, self.known.take());
        loop {
            let progress = self.monitor.collect(&self.buffer, &mut batch)?;
            if progress.left > 0 && progress.left >= left_before {
                return Err(Error::Failed("the VM's monitor makes no progress".into()));
            }
            left_before = progress.left;
            let short = known
                .as_ref()
                .map(|index| index.shorten(&batch))
                .transpose()?;
            self.wire.send_batch(short.as_ref().unwrap_or(&batch))?;
            (self.pass.bytes_sent, self.pass.bytes_left) = (self.wire.bytes_sent, progress.left);
            (self.show)(self.pass);
            if progress.is_complete || (!is_last && progress.left == 0) {
                return Ok(());
            }
        }
    }

    fn expect_ready(&mut self) -> Result<()> {
        self.wire.answer()?.require_ready()
    }
}

/// Each stall ends by itself, so a guest is not left slow if this process is killed.
fn hold_back(monitor: &Client, changes: Receiver<u32>) {
    let mut throttle = 0;
    loop {
        match changes.recv_timeout(THROTTLE_PERIOD) {
            Ok(percent) => throttle = percent,
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        if throttle > 0 && monitor.stall(THROTTLE_PERIOD * throttle / 100).is_err() {
            return;
        }
    }
    // The guest has to run to suspend its containers, so the rest of a stall would be downtime.
    if throttle > 0 {
        let _ = monitor.stall(Duration::ZERO);
    }
}
