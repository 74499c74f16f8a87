//! The destination's side.

use std::io::{Read, Write};
use std::path::Path;

use super::storage::Storage;
use super::wire::{self, Frame, Message, Offer, Wire};
use crate::error::{Context, Error, Result};
use crate::manifest::Manifest;
use crate::monitor::{Client, Tray};
use crate::network::identity;
use crate::stand_in::sync_network;
use crate::store::Lock;
use crate::verbs::{Arrival, Options};
use crate::{Container, Runtime, trace};

impl Runtime {
    /// Takes over the container that [`Container::send`] offers at the other end of `link`, which
    /// must time out by itself. If that fails, nothing is left here, unless the container may have
    /// run: its state then has the annotation `io.runxc.received`.
    pub fn receive(
        &self,
        id: &str,
        bundle: &Path,
        options: Options,
        link: impl Read + Write,
    ) -> Result<Container> {
        trace::begin("migrate receive", id);
        let (mut wire, mut is_committed) = (Wire::new(link), false);
        let arrived = greet(&mut wire).and_then(|offer| {
            let manifest = Manifest::parse(offer.manifest.to_string().as_bytes())?;
            let arrival = Arrival {
                manifest: &manifest,
                snapshot: None,
                check: &|plan| Storage::of(plan)?.check_against(&offer.storage),
                prepare: &|container, lock| container.adopt_network(&offer, lock),
                fill: &mut |monitor| fill(&mut wire, monitor).map(|()| is_committed = true),
            };
            self.make(id, bundle, options, Some(arrival))
        });
        let told = wire.send(&match &arrived {
            Ok(_) => Message::Running,
            Err(error) if is_committed => Message::Failed(error.to_string()),
            Err(error) => Message::Refused(error.to_string()),
        });
        if let (Ok(_), Err(error)) = (&arrived, told) {
            log::warn!("the container runs here, but its source may not know: {error}");
        }
        arrived
    }
}

fn greet(wire: &mut Wire<impl Read + Write>) -> Result<Box<Offer>> {
    match wire.message()? {
        Message::Version(wire::VERSION) => wire.send(&Message::Ready)?,
        Message::Version(other) => {
            let reason = format!("this runxc speaks version {}", wire::VERSION);
            return Err(Error::refused(
                format!("version {other} of the protocol"),
                reason,
            ));
        }
        _ => return Err(wire::unexpected()),
    }
    match wire.message()? {
        Message::Offer(offer) => Ok(offer),
        _ => Err(wire::unexpected()),
    }
}

/// Returns once the source has said that the VM may run here.
fn fill(wire: &mut Wire<impl Read + Write>, monitor: &Client) -> Result<()> {
    let tray = Tray::new().context("cannot make a buffer")?;
    wire.send(&Message::Ready)?;
    let (mut is_first, mut is_filled) = (true, false);
    loop {
        let wants_answer = match wire.receive()? {
            Frame::Batch(batch) if !is_filled => {
                is_filled = monitor.deliver(&tray, batch)?;
                if is_filled {
                    trace::step("VM filled");
                }
                std::mem::take(&mut is_first) || is_filled
            }
            Frame::Message(Message::Sync) => true,
            Frame::Message(Message::Go) if is_filled => {
                trace::step("move committed");
                return Ok(());
            }
            _ => return Err(wire::unexpected()),
        };
        if wants_answer {
            wire.send(&Message::Ready)?;
        }
    }
}

impl Container {
    /// Until the container runs here, deleting it takes the addresses away again.
    fn adopt_network(&mut self, offer: &Offer, lock: &Lock) -> Result<()> {
        let namespace = self.network_namespace()?;
        let lacking = identity::lacking(&namespace, &offer.network);
        self.record.departing = lacking.map_err(Error::flatten)?;
        self.folder.save(&self.record, lock)?;
        identity::adopt(&namespace, &offer.network).map_err(Error::flatten)?;
        // Whatever the taps make of the new addresses, they do now.
        sync_network(&self.folder.network_socket(), false)
    }
}
