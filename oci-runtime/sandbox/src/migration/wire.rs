//! Frames on the link: a kind of one byte, a little-endian length of four, and JSON, a batch or
//! records about files.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use runxc_error::{Error, Result, printable};
use runxc_protocol::Network;
use runxc_vmm::MAX_BATCH;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::compression::{Compression, MAGIC};
use super::files::Choice;
use super::storage::Storage;

/// Of this protocol. A receiver reads every earlier one.
pub const VERSION: u32 = 1;
/// A feature: the VM's state comes in snapshot format 2.
pub const SECTIONS: u64 = 1 << 0;
/// A feature: a frame that is not a message may be compressed.
pub const COMPRESSION: u64 = 1 << 1;
/// A feature: the source offers its files.
pub const FILES: u64 = 1 << 2;
/// A feature: the source leaves out the pages of a template that the destination has.
pub const KNOWN_PAGES: u64 = 1 << 3;
/// A feature: a page that is sent again may come as its changed parts.
pub const DELTAS: u64 = 1 << 4;
const SIGN_OF_LIFE: Duration = Duration::from_secs(1);
const FILE_RECORDS: u8 = b'F';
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
    /// Answered with a batch frame that has their hashes.
    ListPages,
    ListFiles,
    Trees(Vec<Choice>),
    /// In bytes, for each tree that is copied.
    Growth(BTreeMap<usize, u64>),
    /// The destination is still making the containers, or hashing its pages.
    Working,
}

impl Message {
    pub fn require_ready(self) -> Result<()> {
        match self.unless_refused()? {
            Self::Ready => Ok(()),
            _ => Err(unexpected()),
        }
    }

    fn unless_refused(self) -> Result<Self> {
        match self {
            Self::Refused(reason) => {
                Err(Error::Failed(format!("the destination refuses: {reason}")))
            }
            other => Ok(other),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Offer {
    pub manifest: Value,
    pub storage: Storage,
    /// That of a pod's other containers, in the manifest's order.
    #[serde(default)]
    pub more_storage: Vec<Storage>,
    pub network: Network,
    /// How an engine can make the containers again.
    #[serde(default)]
    pub engine: Option<Value>,
    /// The first release sends none, and skips them.
    #[serde(default)]
    pub(super) features: u64,
}

pub enum Frame<'a> {
    Message(Message),
    Batch(&'a [u8]),
    Files(&'a [u8]),
}

pub struct Wire<L> {
    link: L,
    buffer: Vec<u8>,
    pub bytes_sent: u64,
    /// The same before compression.
    pub bytes_given: u64,
    pub compression: Option<Compression>,
}

impl<L: Read + Write> Wire<L> {
    pub fn new(link: L) -> Self {
        Self {
            link,
            buffer: Vec::new(),
            bytes_sent: 0,
            bytes_given: 0,
            compression: None,
        }
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(message).map_err(Error::flatten)?;
        self.write(MESSAGE, &text)
    }

    pub fn send_batch(&mut self, batch: &[u8]) -> Result<()> {
        self.write_compressed(BATCH, batch)
    }

    pub fn send_files(&mut self, records: &[u8]) -> Result<()> {
        self.write_compressed(FILE_RECORDS, records)
    }

    fn write_compressed(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        let (start, packed) = (
            Instant::now(),
            self.compression.as_mut().and_then(|it| it.apply(body)),
        );
        self.write(kind, packed.as_deref().unwrap_or(body))?;
        self.bytes_given += body.len() as u64;
        self.compression
            .iter_mut()
            .for_each(|it| it.note(body.len(), start.elapsed()));
        Ok(())
    }

    fn write(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        let [a, b, c, d] = (body.len() as u32).to_le_bytes();
        self.bytes_sent += 5 + body.len() as u64;
        let mut write = || {
            self.link.write_all(&[kind, a, b, c, d])?;
            self.link.write_all(body)?;
            self.link.flush()
        };
        write().map_err(|cause| {
            // It may have said why it has gone.
            let has_gone = matches!(
                cause.kind(),
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            );
            let last_word = has_gone.then(|| self.message().ok()).flatten();
            last_word
                .and_then(|it| it.unless_refused().err())
                .unwrap_or(broken(cause))
        })
    }

    pub fn receive(&mut self) -> Result<Frame<'_>> {
        let mut header = [0; 5];
        self.link.read_exact(&mut header).map_err(broken)?;
        let [kind, len @ ..] = header;
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_BATCH || ![MESSAGE, BATCH, FILE_RECORDS].contains(&kind) {
            return Err(unexpected());
        }
        self.buffer.resize(len, 0);
        self.link.read_exact(&mut self.buffer).map_err(broken)?;
        if self.buffer.starts_with(&MAGIC) {
            self.buffer =
                zstd::bulk::decompress(&self.buffer, MAX_BATCH).map_err(|_| unexpected())?;
        }
        match kind {
            BATCH => return Ok(Frame::Batch(&self.buffer)),
            FILE_RECORDS => return Ok(Frame::Files(&self.buffer)),
            _ => {}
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
            _ => Err(unexpected()),
        }
    }

    /// The batch that the destination answers with, unless it refuses.
    pub fn answering_batch<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        loop {
            match self.receive()? {
                Frame::Batch(batch) => return Ok(read(batch)),
                Frame::Message(Message::Working) => {}
                Frame::Message(other) => return other.unless_refused().and(Err(unexpected())),
                Frame::Files(_) => return Err(unexpected()),
            }
        }
    }

    /// Keeps the other end waiting, if it knows [`Message::Working`].
    pub fn while_busy<T: Send>(&mut self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        thread::scope(|scope| {
            let (done, result) = mpsc::channel();
            scope.spawn(move || done.send(work()));
            loop {
                match result.recv_timeout(SIGN_OF_LIFE) {
                    Err(RecvTimeoutError::Timeout) => self.send(&Message::Working)?,
                    result => return result.map_err(Error::flatten)?,
                }
            }
        })
    }

    /// The destination's next message, unless it refuses.
    pub fn answer(&mut self) -> Result<Message> {
        loop {
            match self.message()? {
                Message::Working => {}
                other => return other.unless_refused(),
            }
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
        wire.compression = Compression::new().ok();
        wire.send_files(&[0; 9000])
            .and(wire.send_batch(&[0; MAX_BATCH + 1]))
            .unwrap();
        assert!(wire.link.len() < 1000);
        assert!(matches!(wire.receive(), Ok(Frame::Files(bytes)) if bytes == [0; 9000]));
        assert!(wire.receive().is_err());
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
    fn slow_work_is_no_silence() {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
        let (mut ours, mut theirs) = (Wire::new(ours), Wire::new(theirs));
        let is_heard = ours.while_busy(|| Ok(matches!(theirs.message()?, Message::Working)));
        assert!(is_heard.unwrap());
        ours.send(&Message::Working).unwrap();
        ours.send_batch(b"hashes").unwrap();
        assert_eq!(theirs.answering_batch(<[u8]>::to_vec).unwrap(), b"hashes");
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
