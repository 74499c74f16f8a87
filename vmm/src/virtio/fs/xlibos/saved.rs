//! What a snapshot keeps of X-LibOS's client. Its queue is empty then, and no watch is kept: the
//! guest asks about each file again.

use std::mem;

use serde::{Deserialize, Serialize};

use super::Server;
use super::deleted::DeletedFile;
use super::holds::Hold;
use super::wire::{VERSIONS, ask::FOR_READING};
use crate::dax::Extent;
use crate::state::{Saved, State, StateError};
use crate::sync::lock;
use crate::virtio::Fault;
use crate::virtio::fs::coherence::Ring;
use crate::virtio::fs::session::FsState;

#[derive(Serialize, Deserialize)]
pub struct ClientState {
    protocol: u32,
    client: ClientStateV2,
}

/// Its guest speaks version 1 of the protocol.
#[derive(Serialize, Deserialize)]
struct ClientStateV2 {
    session: FsState,
    page: u64,
    ring: Ring,
    clock: u64,
    holds: Vec<(u64, Hold)>,
    deleted: Vec<DeletedFile>,
    subscribed: Vec<u64>,
    failures: Vec<(u64, u32)>,
    mapped: Vec<(u64, Extent)>,
}

/// Version 1 is that of a guest which speaks FUSE.
impl State for ClientState {
    const KIND: &str = FsState::KIND;
    const VERSION: u16 = 3;
}

impl State for ClientStateV2 {
    const KIND: &str = FsState::KIND;
    const VERSION: u16 = 2;
}

impl ClientState {
    pub fn open(saved: &Saved) -> Result<Self, StateError> {
        match saved.version {
            ClientStateV2::VERSION => (saved.open()).map(|client| Self {
                protocol: 1,
                client,
            }),
            _ => saved.open(),
        }
    }
}

impl Server {
    pub fn save(&self, page: u64) -> Result<ClientState, StateError> {
        let (session, holds) = (&self.requests.session, lock(&self.holds).clone());
        let deleted = self.save_deleted()?;
        let copied = Vec::from_iter(deleted.iter().map(|file| file.node));
        session.check_names(holds.keys().copied().filter(|node| !copied.contains(node)))?;
        let subscribed = self.coherence.watches.subscribed();
        let client = ClientStateV2 {
            session: session.save(&copied)?,
            deleted,
            page,
            ring: self.coherence.queue.ring(),
            clock: self.coherence.watches.clock(),
            holds: holds.into_iter().collect(),
            subscribed: [subscribed, lock(&self.owed).clone()].concat(),
            failures: self.failures.untold(),
            mapped: self.mapped(),
        };
        let protocol = self.version();
        Ok(ClientState { protocol, client })
    }

    pub fn restore(&self, state: ClientState) -> Result<(), StateError> {
        let (session, damaged) = (&self.requests.session, || {
            StateError::Damaged(FsState::KIND)
        });
        let protocol = Some(state.protocol).filter(|version| VERSIONS.contains(version));
        let (protocol, state) = (protocol.ok_or_else(damaged)?, state.client);
        let begun = session.begin(virtiofsd::filesystem::FsOptions::empty());
        begun.map_err(|_| StateError::Unavailable("the share cannot be opened".into()))?;
        let copies = state.deleted.iter().map(|file| self.restore_deleted(file));
        let _until_held: Vec<_> = session.restore(state.session, || copies.collect())?;
        for (node, hold) in state.holds {
            if hold.has_readers && hold.reader.or(hold.writer).is_none() {
                let opened = self.open_hold(node, FOR_READING);
                opened.map_err(|error| session.cannot_reopen(node, &error))?;
                continue;
            }
            let restored = self.change_hold(node, |new| {
                *new = hold;
                None
            });
            restored.map_err(|_| damaged())?;
        }
        self.restore_mapped(state.mapped)?;
        self.failures.restore(state.failures);
        *lock(&self.owed) = state.subscribed;
        let clock = Some(state.clock).filter(|&clock| clock < u64::MAX / 2);
        let attached = self.attach(protocol, state.page, state.ring, clock.ok_or_else(damaged)?);
        attached.map_err(|_| damaged())
    }

    /// What saving, restoring and other threads have left for a file thread.
    pub fn has_chores(&self) -> bool {
        self.is_survey_wanted()
            || !lock(&self.owed).is_empty()
            || self.has_sizes_to_check()
            || self.is_sweep_due()
    }

    pub fn catch_up(&self) -> Result<(), Fault> {
        let owed = mem::take(&mut *lock(&self.owed));
        // A file that has gone has no more events.
        owed.into_iter().for_each(|node| _ = self.subscribe(node));
        self.apply_queue()?;
        self.check_sizes();
        self.sweep_if_due();
        if self.is_survey_wanted() {
            self.survey();
        }
        Ok(())
    }
}
