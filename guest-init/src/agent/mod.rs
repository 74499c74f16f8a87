//! Runs commands and works on files for a sandbox's clients, so that an image needs no daemon.

mod commands;
mod entries;
mod files;
mod user;
mod watch;

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use anyhow::Result;
use runxc_protocol::agent::{Call, Cause, Event};
use runxc_protocol::{receive, send};

use crate::{container, sys, tunnel};

/// Whether the call's last event is still to be sent.
enum Outcome {
    Done,
    Answered,
}

pub fn answer(id: &str, connection: &mut File) {
    let last = match carry_out(id, connection) {
        Ok(Outcome::Done) => Event::Done,
        Ok(Outcome::Answered) => return,
        Err(error) => Event::Failed(cause_of(&error), sys::failure(&error)),
    };
    // A closed socket answers late input with a reset, which could overtake the failure.
    if send(connection, &last).is_ok() && last != Event::Done {
        let _ = io::copy(&mut connection.by_ref(), &mut io::sink());
    }
}

fn carry_out(id: &str, connection: &mut File) -> Result<Outcome> {
    let (call, container) = (receive(connection)?, container::find(id)?);
    let answered = |()| Outcome::Answered;
    match call {
        Call::Run(command) => return commands::run(&container, *command, connection).map(answered),
        Call::Follow(which) => return commands::find(&which)?.follow(connection).map(answered),
        Call::Input(which, data) => commands::find(&which)?.write(&data)?,
        Call::CloseInput(which) => commands::find(&which)?.close_input()?,
        Call::Signal(which, signal) => commands::find(&which)?.signal(signal)?,
        Call::Resize(which, size) => commands::find(&which)?.resize(size)?,
        Call::Commands => commands::list(connection)?,
        Call::File { user, path, action } => {
            let user = user::User::find(&container, user.as_deref())?;
            container.enter_files()?;
            return files::carry_out(&user, &path, action, connection);
        }
        Call::MakeTunnel => tunnel::make()?,
        Call::OpenTunnel => return tunnel::open(connection).map(answered),
        Call::Accept { flow } => return tunnel::accept(flow, connection).map(answered),
        _ => return Err(unsupported()),
    }
    Ok(Outcome::Done)
}

fn unsupported() -> anyhow::Error {
    anyhow::anyhow!("this sandbox was started by an older runxc, which lacks that call")
}

/// An error whose cause the host can tell.
fn refusal(kind: ErrorKind, message: impl Into<String>) -> anyhow::Error {
    io::Error::new(kind, message.into()).into()
}

fn cause_of(error: &anyhow::Error) -> Cause {
    let kind = error.chain().find_map(|cause| {
        let errno = cause
            .downcast_ref()
            .map(|errno: &rustix::io::Errno| errno.kind());
        errno.or(cause.downcast_ref().map(io::Error::kind))
    });
    match kind.unwrap_or(ErrorKind::Other) {
        ErrorKind::NotFound => Cause::NotFound,
        ErrorKind::AlreadyExists => Cause::Exists,
        ErrorKind::InvalidInput
        | ErrorKind::InvalidFilename
        | ErrorKind::IsADirectory
        | ErrorKind::NotADirectory
        | ErrorKind::DirectoryNotEmpty => Cause::Invalid,
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Cause::Denied,
        ErrorKind::StorageFull => Cause::NoSpace,
        ErrorKind::QuotaExceeded => Cause::TooMany,
        _ => Cause::Other,
    }
}
