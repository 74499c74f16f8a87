//! Framing: a little-endian `u16` version and `u32` length, then the message: in
//! postcard's encoding for version 1, and in CBOR for version 2.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Failure, VERSION};

const HEADER_LEN: usize = 6;
/// Of nested CBOR values.
const MAX_DEPTH: usize = 16;

/// Something that travels in a frame.
pub trait Message: Serialize + DeserializeOwned {
    /// The longest encoding that either side accepts.
    const MAX_LEN: usize;
    /// The version in its frame.
    const VERSION: u16 = VERSION;
}

/// Why an exchange failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the connection between host and guest failed")]
    Io(#[from] io::Error),
    #[error("the connection between host and guest was closed")]
    Closed,
    #[error(
        "runxc and guest-init come from different builds (protocol {0} and {VERSION}); reinstall runxc"
    )]
    Version(u16),
    #[error("a message of {len} bytes is over the limit of {limit}")]
    TooLong { len: usize, limit: usize },
    #[error("malformed message between host and guest")]
    Malformed,
    #[error("the guest broke the protocol: {0}")]
    Violation(&'static str),
    /// The guest understood the request and could not carry it out.
    #[error(transparent)]
    Failed(#[from] Failure),
}

/// Returns the frame for `message`.
pub fn encode<M: Message>(message: &M) -> Result<Vec<u8>, Error> {
    let mut frame = vec![0; HEADER_LEN];
    if M::VERSION == VERSION {
        frame = postcard::to_extend(message, frame).map_err(|_| Error::Malformed)?;
    } else {
        ciborium::into_writer(message, &mut frame).map_err(|_| Error::Malformed)?;
    }
    let len = within_limit::<M>(frame.len() - HEADER_LEN)?;
    frame[..2].copy_from_slice(&M::VERSION.to_le_bytes());
    frame[2..HEADER_LEN].copy_from_slice(&(len as u32).to_le_bytes());
    Ok(frame)
}

/// Decodes the frame at the start of `buffer` and returns it with its length,
/// or `None` if it has not all arrived.
pub fn decode<M: Message>(buffer: &[u8]) -> Result<Option<(M, usize)>, Error> {
    let Some((header, rest)) = buffer.split_first_chunk() else {
        return Ok(None);
    };
    let Some(body) = rest.get(..body_len::<M>(header)?) else {
        return Ok(None);
    };
    Ok(Some((parse(body)?, HEADER_LEN + body.len())))
}

/// Writes one message to a blocking connection.
pub fn send<M: Message>(connection: &mut impl Write, message: &M) -> Result<(), Error> {
    Ok(connection.write_all(&encode(message)?)?)
}

/// Reads one message, and nothing beyond it, from a blocking connection.
pub fn receive<M: Message>(connection: &mut impl Read) -> Result<M, Error> {
    let header = read_header(connection)?;
    read_body(connection, &header)
}

pub(crate) fn read_header(connection: &mut impl Read) -> Result<[u8; HEADER_LEN], Error> {
    let mut header = [0; HEADER_LEN];
    read(connection, &mut header).map(|()| header)
}

pub(crate) fn read_body<M: Message>(
    connection: &mut impl Read,
    header: &[u8; HEADER_LEN],
) -> Result<M, Error> {
    let mut body = vec![0; body_len::<M>(header)?];
    read(connection, &mut body)?;
    parse(&body)
}

fn read(connection: &mut impl Read, buffer: &mut [u8]) -> Result<(), Error> {
    connection.read_exact(buffer).map_err(|e| match e.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => Error::Closed,
        _ => Error::Io(e),
    })
}

fn body_len<M: Message>(header: &[u8; HEADER_LEN]) -> Result<usize, Error> {
    let [v0, v1, len @ ..] = *header;
    match u16::from_le_bytes([v0, v1]) {
        own if own == M::VERSION => within_limit::<M>(u32::from_le_bytes(len) as usize),
        other => Err(Error::Version(other)),
    }
}

fn within_limit<M: Message>(len: usize) -> Result<usize, Error> {
    let limit = M::MAX_LEN;
    if len > limit {
        return Err(Error::TooLong { len, limit });
    }
    Ok(len)
}

fn parse<M: Message>(mut body: &[u8]) -> Result<M, Error> {
    let parsed = if M::VERSION == VERSION {
        postcard::take_from_bytes(body).ok()
    } else {
        let message = ciborium::de::from_reader_with_recursion_limit(&mut body, MAX_DEPTH);
        message.ok().map(|message| (message, body))
    };
    match parsed {
        Some((message, [])) => Ok(message),
        _ => Err(Error::Malformed),
    }
}
