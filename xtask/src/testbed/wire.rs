//! The frames that xtask and its agent exchange: a kind, a 32-bit length and the bytes.

use std::io::{self, Read, Write};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// From the agent: the machine is up.
    Ready,
    /// One word of the command line.
    Argument,
    /// Rows and columns. Before `Start`, it asks for a terminal.
    WindowSize,
    Start,
    /// Input; an empty frame ends it.
    Stdin,
    Stdout,
    Stderr,
    /// One byte: the exit status.
    Exit,
}

use Kind::*;
const KINDS: [Kind; 8] = [
    Ready, Argument, WindowSize, Start, Stdin, Stdout, Stderr, Exit,
];

/// How much to read from a stream for one frame.
pub const CHUNK: usize = 32 * 1024;

pub fn send(mut to: impl Write, kind: Kind, payload: &[u8]) -> io::Result<()> {
    let length = u32::try_from(payload.len()).map_err(io::Error::other)?;
    to.write_all(&[&[kind as u8][..], &length.to_le_bytes(), payload].concat())
}

pub fn receive(mut from: impl Read) -> io::Result<(Kind, Vec<u8>)> {
    let mut header = [0; 5];
    from.read_exact(&mut header)?;
    let [kind, length @ ..] = header;
    let kind = *KINDS
        .get(usize::from(kind))
        .ok_or(io::ErrorKind::InvalidData)?;
    let mut payload = vec![0; u32::from_le_bytes(length) as usize];
    from.read_exact(&mut payload)?;
    Ok((kind, payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_arrives_as_sent_and_a_cut_frame_is_an_error() {
        for kind in KINDS {
            let mut bytes = Vec::new();
            send(&mut bytes, kind, b"\0\xff\n").unwrap();
            assert_eq!(receive(&bytes[..]).unwrap(), (kind, b"\0\xff\n".to_vec()));
            assert!(receive(&bytes[..bytes.len() - 1]).is_err());
        }
    }
}
