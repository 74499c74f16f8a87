//! Frames on the link: a kind of one byte, a little-endian length of four, and JSON or a batch.

use std::io::{self, ErrorKind, Read, Write};

use runxc_error::{Error, Result, printable};
use runxc_protocol::Network;
use runxc_vmm::MAX_BATCH;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::storage::Storage;

/// Of this protocol. A receiver reads every earlier one.
pub const VERSION: u32 = 1;
/// A feature: the VM's state comes in snapshot format 2.
pub const SECTIONS: u64 = 1 << 0;
const MESSAGE: u8 = b'M';
const BATCH: u8 = b'B';

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// First, and alone, so that any release can read it.
    Version(u32),
    Offer(Box<Offer>),
    Sync,
    Go,
    Ready,
    Running,
    Refused(String),
    /// After `Go`. The first release does not know it, and stays paused, as it should.
    Failed(String),
    /// Answers an offer that has features, with those that both sides have.
    Accepted {
        features: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    pub manifest: Value,
    pub storage: Storage,
    pub network: Network,
    /// The first release sends none, and skips them.
    #[serde(default)]
    pub(super) features: u64,
}

pub enum Frame<'a> {
    Message(Message),
    Batch(&'a [u8]),
}

pub struct Wire<L> {
    link: L,
    buffer: Vec<u8>,
    pub bytes_sent: u64,
}

impl<L: Read + Write> Wire<L> {
    pub fn new(link: L) -> Self {
        Self {
            link,
            buffer: Vec::new(),
            bytes_sent: 0,
        }
    }

    pub fn send(&mut self, message: &Message) -> Result<()> {
        let text = serde_json::to_vec(message).map_err(Error::flatten)?;
        self.write(MESSAGE, &text)
    }

    pub fn send_batch(&mut self, batch: &[u8]) -> Result<()> {
        self.write(BATCH, batch)
    }

    fn write(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        let [a, b, c, d] = (body.len() as u32).to_le_bytes();
        self.bytes_sent += 5 + body.len() as u64;
        let mut write = || {
            self.link.write_all(&[kind, a, b, c, d])?;
            self.link.write_all(body)?;
            self.link.flush()
        };
        write().map_err(broken)
    }

    pub fn receive(&mut self) -> Result<Frame<'_>> {
        let mut header = [0; 5];
        self.link.read_exact(&mut header).map_err(broken)?;
        let [kind, len @ ..] = header;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_BATCH || ![MESSAGE, BATCH].contains(&kind) {
            return Err(unexpected());
        }
        self.buffer.resize(len, 0);
        self.link.read_exact(&mut self.buffer).map_err(broken)?;
        if kind == BATCH {
            return Ok(Frame::Batch(&self.buffer));
        }
        let message = serde_json::from_slice(&self.buffer).map_err(|_| unexpected())?;
        Ok(Frame::Message(match message {
            Message::Refused(reason) => Message::Refused(printable(&reason)),
            Message::Failed(reason) => Message::Failed(printable(&reason)),
            other => other,
        }))
    }

    pub fn message(&mut self) -> Result<Message> {
        match self.receive()? {
            Frame::Message(message) => Ok(message),
            Frame::Batch(_) => Err(unexpected()),
        }
    }
}

pub fn unexpected() -> Error {
    Error::Failed("the other end does not speak runxc's migration protocol".into())
}

fn broken(cause: io::Error) -> Error {
    Error::Failed(match cause.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe => "the other end closed the link".into(),
        _ => format!("the link failed: {cause}"),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn frames_arrive_whole_and_others_are_refused() {
        let mut wire = Wire::new(VecDeque::new());
        wire.send(&Message::Refused("no\x1b".into())).unwrap();
        wire.send_batch(b"pages").unwrap();
        assert!(matches!(wire.message(), Ok(Message::Refused(text)) if text == "no\\u{1b}"));
        assert!(matches!(wire.receive(), Ok(Frame::Batch(b"pages"))));
        let refusal = |bytes: &[u8]| {
            let mut wire = Wire::new(VecDeque::from(bytes.to_vec()));
            wire.message().unwrap_err().to_string()
        };
        for bytes in [
            &b"SSH-2.0-OpenSSH"[..],
            b"B\xff\xff\xff\xff",
            b"M\x01\0\0\0{",
        ] {
            assert!(refusal(bytes).contains("does not speak"));
        }
        assert!(refusal(b"M\x09\0\0\0{").contains("closed the link"));
    }

    #[test]
    fn fuzz_migration_frames() {
        let mut wire = Wire::new(VecDeque::new());
        for message in [
            Message::Version(1),
            Message::Refused("no".into()),
            Message::Failed("no".into()),
        ] {
            wire.send(&message).and(wire.send_batch(b"pages")).unwrap();
        }
        runxc_fuzz::run(3000, |rng| {
            let mut bytes = Vec::from(wire.link.clone());
            runxc_fuzz::mutate(rng, &mut bytes);
            let mut wire = Wire::new(VecDeque::from(bytes));
            while let Ok(frame) = wire.receive() {
                if let Frame::Message(Message::Refused(text) | Message::Failed(text)) = frame {
                    assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
                }
            }
            assert!(wire.buffer.len() <= MAX_BATCH);
        });
    }
}
