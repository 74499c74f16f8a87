//! The destination's side.

use std::io::{Read, Write};
use std::path::PathBuf;

use runxc_error::{Context, Error, Result};
use runxc_monitor::{PageBuffer, TIME_LIMIT};
use runxc_spec::{Settings, VmResources};
use runxc_sys::trace;
use runxc_vmm::Dictionary;

use super::files::Targets;
use super::storage::Storage;
use super::wire::{self, Frame, Message, Offer, Wire};
use crate::boot_template::BootTemplates;
use crate::sandbox::Sandbox;

/// A migration that is arriving.
pub struct Incoming<'a> {
    wire: Wire<Box<dyn Link + 'a>>,
    /// The source's.
    features: u64,
    files: Targets,
    is_committed: bool,
}

trait Link: Read + Write {}

impl<L: Read + Write> Link for L {}

impl<'a> Incoming<'a> {
    /// `link` must time out by itself.
    pub fn new(link: impl Read + Write + 'a) -> Self {
        Self {
            wire: Wire::new(Box::new(link)),
            features: 0,
            files: Targets::default(),
            is_committed: false,
        }
    }

    pub fn read_offer(&mut self) -> Result<Offer> {
        let offer = greet(&mut self.wire)?;
        self.features = offer.features;
        Ok(*offer)
    }

    /// Keeps the source waiting, for an offer that has an engine.
    pub fn while_busy<T: Send>(&mut self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.wire.while_busy(work)
    }

    /// Each has the storage of each container. The directories that are `kept` are not overwritten.
    pub fn check_storage(
        &mut self,
        ours: &[Storage],
        theirs: &[Storage],
        kept: &[PathBuf],
    ) -> Result<()> {
        match self.features & wire::FILES {
            _ if ours.len() != theirs.len() => Err(wire::unexpected()),
            0 => ours
                .iter()
                .zip(theirs)
                .try_for_each(|(ours, theirs)| ours.check_against(theirs)),
            _ => Targets::choose(ours, theirs, kept).map(|files| self.files = files),
        }
    }

    /// Tells the source whether the container runs here.
    pub fn answer<T>(mut self, outcome: &Result<T>) {
        let told = self.wire.send(&match outcome {
            Ok(_) => Message::Running,
            Err(error) if self.is_committed => Message::Failed(error.to_string()),
            Err(error) => Message::Refused(error.to_string()),
        });
        if let (Ok(_), Err(error)) = (outcome, told) {
            log::warn!("the container runs here, but its source may not know: {error}");
        }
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

/// Those of the boot template for such a VM, if it is there, after their hashes.
fn known_pages(vm: &VmResources) -> Result<(Vec<u8>, Dictionary)> {
    let template = BootTemplates::new(&Settings::load()?).existing(vm);
    let known = template.as_ref().map(Dictionary::of).transpose()?;
    let known = known.unwrap_or_default();
    Ok((known.hashes(), known))
}

impl Sandbox {
    /// Fills the VM from a migration. Returns once the source has said that it may run here.
    pub fn receive(&self, incoming: &mut Incoming) -> Result<()> {
        let (monitor, wire) = (self.connect(TIME_LIMIT)?, &mut incoming.wire);
        let buffer = PageBuffer::new().context("cannot make a buffer")?;
        wire.send(&match incoming.features
            & (wire::SECTIONS | wire::COMPRESSION | wire::FILES | wire::KNOWN_PAGES | wire::DELTAS)
        {
            0 => Message::Ready,
            features => Message::Accepted { features },
        })?;
        let (mut is_first, mut is_filled, mut known) = (true, false, Dictionary::default());
        loop {
            let wants_answer = match wire.receive()? {
                Frame::Batch(batch) if !is_filled => {
                    is_filled = monitor
                        .deliver(&buffer, known.expand(batch)?.as_deref().unwrap_or(batch))?;
                    if is_filled {
                        trace::step("VM filled");
                    }
                    std::mem::take(&mut is_first) || is_filled
                }
                Frame::Files(records) if !is_filled => {
                    incoming.files.apply(records).map(|()| false)?
                }
                Frame::Message(Message::ListFiles) => incoming.files.list(wire).map(|()| true)?,
                Frame::Message(Message::Growth(bytes)) => {
                    incoming.files.check_room(&bytes).map(|()| true)?
                }
                Frame::Message(Message::ListPages) => {
                    let hashes;
                    (hashes, known) = wire.while_busy(|| known_pages(&self.resources))?;
                    wire.send_batch(&hashes).map(|()| false)?
                }
                Frame::Message(Message::Sync) => true,
                Frame::Message(Message::Go) if is_filled => {
                    trace::step("move committed");
                    incoming.is_committed = true;
                    return Ok(());
                }
                _ => return Err(wire::unexpected()),
            };
            if wants_answer {
                wire.send(&Message::Ready)?;
            }
        }
    }
}
