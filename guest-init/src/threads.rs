//! The threads that serve the host's connections.
//!
//! Starting or ending one writes to some twenty pages, which a clone has to copy. So a few are kept
//! as spares, but none that may have entered a namespace or changed its identity.

use std::fs::File;
use std::sync::Mutex;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::{io, thread};

use crate::sys;

const STACK_SIZE: usize = 512 << 10;
/// For writing files back before a snapshot, and for a copy's network and first request.
const SPARES: usize = 3;

static WAITING: Mutex<Vec<SyncSender<File>>> = Mutex::new(Vec::new());

/// Lets the thread serve another connection once it has finished with this one.
pub struct Reuse<'a> {
    spare: &'a SyncSender<File>,
    is_waiting: &'a mut bool,
}

impl Reuse<'_> {
    /// The next connection may be given to it at once, so it must not block any more.
    pub fn allow(self) {
        let mut waiting = sys::lock(&WAITING);
        *self.is_waiting = waiting.len() < SPARES;
        waiting.extend(self.is_waiting.then(|| self.spare.clone()));
    }
}

type Answer = fn(File, Reuse);

pub fn serve(connection: File, answer: Answer) -> io::Result<()> {
    let spare = sys::lock(&WAITING).pop();
    match spare {
        Some(spare) => spare.send(connection).map_err(io::Error::other),
        None => spawn(Some(connection), answer),
    }
}

/// Before a snapshot, from a thread that is unchanged.
pub fn start_spares(answer: Answer) -> io::Result<()> {
    let count = sys::lock(&WAITING).len();
    (count..SPARES).try_for_each(|_| spawn(None, answer))
}

fn spawn(mut connection: Option<File>, answer: Answer) -> io::Result<()> {
    let work = move || {
        let (spare, receiver) = &sync_channel(1);
        loop {
            let is_waiting = &mut false;
            let reuse = Reuse { spare, is_waiting };
            match connection {
                Some(connection) => answer(connection, reuse),
                None => reuse.allow(),
            }
            if !*is_waiting {
                return;
            }
            connection = receiver.recv().ok();
        }
    };
    let builder = thread::Builder::new().stack_size(STACK_SIZE);
    builder.spawn(work).map(drop)
}
