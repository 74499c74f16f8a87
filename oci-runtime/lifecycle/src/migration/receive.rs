//! The destination's side.

use std::io::{Read, Write};
use std::path::Path;

use super::storage::Storage;
use super::wire::{self, Frame, Message, Offer, Wire};
use crate::error::{Context, Error, Result};
use crate::manifest::Manifest;
use crate::monitor::{Client, Tray};
use crate::network::identity;
use crate::store::Lock;
use crate::verbs::{Arrival, Options};
use crate::{Container, Runtime};

impl Runtime {
    /// Takes over the container that [`Container::send`] offers at the other end of `link`, which
    /// must time out by itself. If that fails, nothing is left here.
    pub fn receive(
        &self,
        id: &str,
        bundle: &Path,
        options: Options,
        link: impl Read + Write,
    ) -> Result<Container> {
        let mut wire = Wire::new(link);
        let arrived = greet(&mut wire).and_then(|offer| {
            let manifest = Manifest::parse(offer.manifest.to_string().as_bytes())?;
            let arrival = Arrival {
                manifest: &manifest,
                snapshot: None,
                check: &|plan| Storage::of(plan)?.check_against(&offer.storage),
                fill: &mut |container, monitor, lock| {
                    container.adopt_network(&offer, lock)?;
                    fill(&mut wire, monitor)
                },
            };
            self.make(id, bundle, options, Some(arrival))
        });
        match &arrived {
            Ok(_) => {
                if let Err(error) = wire.send(&Message::Running) {
                    log::warn!("the container runs here, but its source may not know: {error}");
                }
            }
            Err(error) => {
                // A refusal lets the source run on, so it needs the copy to be gone for certain.
                let is_copy = |left: Container| left.record.was_created_by_this_process();
                if !self.open(id).is_ok_and(is_copy) {
                    let _ = wire.send(&Message::Refused(error.to_string()));
                }
            }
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
                std::mem::take(&mut is_first) || is_filled
            }
            Frame::Message(Message::Sync) => true,
            Frame::Message(Message::Go) if is_filled => return Ok(()),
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
        identity::adopt(&namespace, &offer.network).map_err(Error::flatten)
    }
}
