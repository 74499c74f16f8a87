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

/// The state in which a request leaves its thread.
#[derive(PartialEq)]
pub enum Thread {
    Unchanged,
    Spent,
}

type Answer = fn(File) -> Thread;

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
        let (sender, receiver) = sync_channel(1);
        while connection.map(answer) != Some(Thread::Spent) && enlist(&sender) {
            connection = receiver.recv().ok();
        }
    };
    let builder = thread::Builder::new().stack_size(STACK_SIZE);
    builder.spawn(work).map(drop)
}

fn enlist(spare: &SyncSender<File>) -> bool {
    let mut waiting = sys::lock(&WAITING);
    let has_room = waiting.len() < SPARES;
    waiting.extend(has_room.then(|| spare.clone()));
    has_room
}
