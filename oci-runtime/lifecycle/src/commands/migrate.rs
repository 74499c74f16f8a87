//! `migrate send` and `migrate receive`.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use runxc_error::{Error, Result, Status};
use runxc_network::identity;
use runxc_sandbox::{
    Incoming, Manifest, Offer, Pass, Report, SendOptions, Storage, Strategy, sync_network,
};
use runxc_sys::trace;

use super::arrival::Arrival;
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
        self.send_with(link, &strategy.into(), show)
    }

    pub fn send_with(
        &mut self,
        link: impl Read + Write,
        options: &SendOptions,
        show: &mut dyn FnMut(Pass),
    ) -> Result<Report> {
        trace::begin("migrate send", &self.record.id);
        // Not under the lock, as a volume may have stopped answering.
        let all = self.with_neighbours()?;
        let storage = all.iter().map(Self::storage).collect::<Result<Vec<_>>>()?;
        let mut group = self.lock_group("move", &[Status::Running], options.takes_pod)?;
        group.require_same(&all)?;
        let (sandbox, mut is_committed) = (group.sandbox()?, false);
        if sandbox.has_common_volumes() {
            return Err(Error::refused(
                "moving a pod with an emptyDir",
                "its kubelet would not know",
            ));
        }
        let sent = sandbox.send(
            link,
            (group.manifest(&sandbox)?, &storage),
            options,
            show,
            |addresses| group.hand_over(&addresses).map(|()| is_committed = true),
        );
        self.record = self.dir.load().unwrap_or(self.record.clone());
        let report = sent.map_err(|error| match is_committed {
            true => Error::Unsettled {
                id: self.record.id.clone(),
                cause: error.to_string(),
            },
            false => error,
        })?;
        // It runs there, whatever happens here.
        if options.engine.is_none()
            && let Err(error) = group.retire(&sandbox).and_then(|()| group.destroy())
        {
            log::warn!("the container has moved, but is not yet deleted here: {error}");
        }
        Ok(report)
    }

    fn storage(&self) -> Result<Storage> {
        Storage::of(&self.plan()?)
    }

    /// Lets a container run again that was paused for a migration, and with it its pod.
    pub(super) fn take_back(&mut self, lock: &Lock) -> Result<()> {
        self.sandbox()?.take_back()?;
        for mut other in self.neighbours()? {
            let lock = other.lock_for("resume", &[Status::Paused, Status::Running])?;
            other.mark_handed_over(None, &lock)?;
        }
        self.mark_handed_over(None, lock)
    }

    /// With the addresses that leave, or `None` if it stays after all.
    pub(super) fn mark_handed_over(
        &mut self,
        addresses: Option<&identity::Addresses>,
        lock: &Lock,
    ) -> Result<()> {
        self.record.is_handed_over = addresses.is_some();
        self.record.departing = addresses.cloned().unwrap_or_default();
        self.set_status(addresses.map_or(Status::Running, |_| Status::Paused), lock)
    }
}

impl Arrival {
    /// The directories that are `kept` are not overwritten.
    pub(super) fn receive(
        mut self,
        incoming: &mut Incoming,
        offer: &Offer,
        kept: &[PathBuf],
    ) -> Result<Container> {
        let ours = self
            .all
            .iter()
            .map(|it| it.container.storage())
            .collect::<Result<Vec<_>>>()?;
        incoming.check_storage(
            &ours,
            &[std::slice::from_ref(&offer.storage), &offer.more_storage].concat(),
            kept,
        )?;
        self.adopt_network(offer)?;
        self.fill_and_run(|sandbox| sandbox.receive(incoming))
    }

    /// Until the containers run here, deleting the last of them takes the addresses away again.
    fn adopt_network(&mut self, offer: &Offer) -> Result<()> {
        let namespace = self.first().network_namespace()?;
        let lacking = identity::lacking(&namespace, &offer.network).map_err(Error::flatten)?;
        for it in &mut self.all {
            it.container.record.departing = lacking.clone();
            it.container.dir.save(&it.container.record, &it.lock)?;
        }
        identity::adopt(&namespace, &offer.network).map_err(Error::flatten)?;
        // Whatever the taps make of the new addresses, they do now.
        sync_network(&self.first().dir.network_socket(), false)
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
            if offer.engine.is_some() {
                return Err(Error::Failed(
                    "podman's containers are offered; receive them with --podman".into(),
                ));
            }
            let manifest = Manifest::parse(offer.manifest.to_string().as_bytes())?;
            self.prepare(&manifest, None)?
                .receive(&mut incoming, &offer, &[])
        });
        incoming.answer(&received);
        received
    }
}
