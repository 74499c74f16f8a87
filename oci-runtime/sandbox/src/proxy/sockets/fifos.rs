//! The host's end of a FIFO that a container has open.
//!
//! Only a blocking `open` would tell when the other end comes, and that cannot be called off. So
//! this looks now and then while there is none.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use runxc_protocol::{FifoEvent, MAX_CHUNK, send};
use rustix::event::PollFlags;

use super::{answer, wait_for};

/// From 1 ms to a second.
fn pauses() -> impl Iterator<Item = Duration> {
    let longer = |pause: &Duration| Some((*pause * 9 / 8).min(Duration::from_secs(1)));
    std::iter::successors(Some(Duration::from_millis(1)), longer)
}

fn open(path: &Path, reads: bool) -> io::Result<File> {
    let mut options = File::options();
    options
        .read(reads)
        .write(!reads)
        .custom_flags(libc::O_NONBLOCK);
    options.open(path)
}

pub fn carry_in(path: &Path, mut guest: &UnixStream) -> io::Result<()> {
    let opened = open(path, true);
    answer(guest, &opened)?;
    let (mut fifo, mut buffer, link) = (opened?, vec![0; MAX_CHUNK], guest);
    let mut tell = |event| send(&mut guest, &event).map_err(io::Error::other);
    let (mut has_writer, mut waits) = (false, pauses());
    while let Some(events) = wait_for(&fifo, link, waits.next().filter(|_| !has_writer))? {
        let read = match fifo.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            read => Some(read?),
        };
        // Without a hang-up, the end of the file means that no writer has come yet.
        if read == Some(0) && !has_writer && !events.contains(PollFlags::HUP) {
            continue;
        }
        if !std::mem::replace(&mut has_writer, read != Some(0)) {
            tell(FifoEvent::FirstOpened)?;
        }
        match read {
            Some(0) => {
                // Only a new reader stops reporting the hang-up.
                (fifo, waits) = (open(path, true)?, pauses());
                tell(FifoEvent::LastClosed)?;
            }
            Some(len) => tell(FifoEvent::Wrote(buffer[..len].to_vec().into()))?,
            None => {}
        }
    }
    Ok(())
}

pub fn carry_out(path: &Path, mut guest: &UnixStream) -> io::Result<()> {
    let has_no_reader = |it: &io::Result<File>| {
        it.as_ref()
            .is_err_and(|it| it.raw_os_error() == Some(libc::ENXIO))
    };
    let mut opened = open(path, false);
    if has_no_reader(&opened) {
        answer(guest, &opened)?;
    }
    let mut waits = pauses();
    while has_no_reader(&opened) {
        if wait_for(guest, guest, waits.next())?.is_none() {
            return Ok(());
        }
        opened = open(path, false);
    }
    answer(guest, &opened)?;
    let (mut fifo, mut buffer) = (opened?, vec![0; MAX_CHUNK]);
    rustix::io::ioctl_fionbio(&fifo, false)?;
    // The only event of a FIFO that is open for writing is that its readers have gone.
    while wait_for(&fifo, guest, None)?.is_none() {
        match guest.read(&mut buffer)? {
            0 => break,
            len => fifo.write_all(&buffer[..len])?,
        }
    }
    Ok(())
}
