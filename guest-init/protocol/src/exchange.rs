//! The first exchange on a connection, from each side.

use std::io::{Read, Write};

use crate::frame::{read_body, read_header};
use crate::{Error, Features, Message, Progress, Reply, Request, Task, VERSION, receive, send};

/// The first message of a connection.
#[derive(Debug, PartialEq)]
pub enum Opening {
    Request(Request),
    Task(Task),
    /// A task of a later release.
    UnknownTask,
}

/// Reads the first message of a connection, in the guest.
pub fn receive_opening(connection: &mut impl Read) -> Result<Opening, Error> {
    let header = read_header(connection)?;
    match header.starts_with(&Task::VERSION.to_le_bytes()) {
        true => match read_body(connection, &header) {
            Err(Error::Malformed) => Ok(Opening::UnknownTask),
            task => task.map(Opening::Task),
        },
        false => read_body(connection, &header).map(Opening::Request),
    }
}

/// Makes the request of a new connection. [`Reply::Failed`] comes back as
/// [`Error::Failed`].
pub fn call(connection: &mut (impl Read + Write), request: &Request) -> Result<Reply, Error> {
    send(connection, request)?;
    match receive(connection)? {
        Reply::Failed(failure) => Err(failure.into()),
        reply => Ok(reply),
    }
}

/// Asks what the guest can do, on a new connection.
pub fn hello(connection: &mut (impl Read + Write)) -> Result<Features, Error> {
    let features = Features::all().bits();
    send(connection, &Task::Hello { features })?;
    match receive(connection) {
        Ok(Progress::Hello { features }) => Ok(Features::from_bits_truncate(features)),
        Ok(_) => Err(Error::Violation("another answer to a hello")),
        // The first release refuses the frame, in one of version 1.
        Err(Error::Version(VERSION)) => Ok(Features::empty()),
        Err(error) => Err(error),
    }
}
