//! `migrate send` and `migrate receive`.

use std::io::{Read, Write};
use std::path::Path;

use runxc_error::{Error, Result, Status};
use runxc_network::identity;
use runxc_sandbox::{Incoming, Manifest, Offer, Pass, Report, Storage, Strategy, sync_network};
use runxc_sys::trace;

use super::restore::{Contents, RestoreSource};
use crate::builder::{ContainerBuilder, Options};
use crate::container::{Container, Runtime};
use crate::store::Lock;

impl Container {
    /// Moves the container to the [`Runtime::receive`] at the other end of `link`, which must time
    /// out by itself, and then removes it here. After [`Error::Unsettled`] it is paused here; after
    /// any other error it runs on.
    pub fn send(
        &mut self,
        link: impl Read + Write,
        strategy: Strategy,
        show: &mut dyn FnMut(Pass),
    ) -> Result<Report> {
        trace::begin("migrate send", &self.record.id);
        // Not under the lock, as a volume may have stopped answering.
        let storage = Storage::of(&self.plan()?)?;
        let lock = self.lock_for("move", &[Status::Running])?;
        let (sandbox, mut is_committed) = (self.sandbox()?, false);
        let offer = (self.manifest(&sandbox)?, storage);
        let sent = sandbox.send(link, offer, strategy, show, |addresses| {
            (self.record.is_handed_over, self.record.departing) = (true, addresses);
            self.set_status(Status::Paused, &lock)
                .map(|()| is_committed = true)
        });
        let report = sent.map_err(|error| match is_committed {
            true => Error::Unsettled {
                id: self.record.id.clone(),
                cause: error.to_string(),
            },
            false => error,
        })?;
        // It runs there, whatever happens here.
        if let Err(error) = self.retire(&sandbox).and_then(|()| self.destroy(&lock)) {
            log::warn!("the container has moved, but is not yet deleted here: {error}");
        }
        Ok(report)
    }

    /// Lets a container run again that was paused for a migration.
    pub(super) fn take_back(&mut self, lock: &Lock) -> Result<()> {
        self.sandbox()?.take_back()?;
        (self.record.is_handed_over, self.record.departing) = (false, Vec::new());
        self.set_status(Status::Running, lock)
    }

    /// Until the container runs here, deleting it takes the addresses away again.
    pub(super) fn adopt_network(&mut self, offer: &Offer, lock: &Lock) -> Result<()> {
        let namespace = self.network_namespace()?;
        let lacking = identity::lacking(&namespace, &offer.network);
        self.record.departing = lacking.map_err(Error::flatten)?;
        self.dir.save(&self.record, lock)?;
        identity::adopt(&namespace, &offer.network).map_err(Error::flatten)?;
        // Whatever the taps make of the new addresses, they do now.
        sync_network(&self.dir.network_socket(), false)
    }
}

impl Runtime {
    /// Short for [`ContainerBuilder::receive`].
    pub fn receive(
        &self,
        id: &str,
        bundle: &Path,
        options: Options,
        link: impl Read + Write,
    ) -> Result<Container> {
        self.builder(id, bundle).options(options).receive(link)
    }
}

impl ContainerBuilder<'_> {
    /// Takes over the container that [`Container::send`] offers at the other end of `link`, which
    /// must time out by itself. If that fails, nothing is left here, unless the container may have
    /// run: its state then has the annotation `io.runxc.received`.
    pub fn receive(self, link: impl Read + Write) -> Result<Container> {
        trace::begin("migrate receive", self.id);
        let mut incoming = Incoming::new(link);
        let received = incoming.read_offer().and_then(|offer| {
            self.build(Some(RestoreSource {
                manifest: Manifest::parse(offer.manifest.to_string().as_bytes())?,
                contents: Contents::Stream(&mut incoming, offer),
            }))
        });
        incoming.answer(&received);
        received
    }
}
