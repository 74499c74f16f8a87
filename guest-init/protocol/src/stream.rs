//! A process's descriptors, and the messages that carry their bytes.
//!
//! A stream has the number of its descriptor in the process. Each direction of
//! each stream has its own window, so a reader that stalls holds up only its own
//! writer: never another stream, nor a signal.

use serde::{Deserialize, Serialize};

use crate::{Bytes, Message};

/// The most bytes in one `Data` message.
pub const MAX_CHUNK: usize = 64 << 10;

/// The most bytes of a stream that may be sent and not yet `Consumed`.
pub const WINDOW: usize = 256 << 10;

/// The descriptors that a process starts with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stdio {
    /// Gives the process a terminal as descriptors 0 to 2, whatever
    /// `descriptors` says of them. Stream 0 carries it both ways, so the host's
    /// terminal must be in raw mode.
    pub terminal: Option<WindowSize>,
    /// By number. Those missing among 0 to 2 are /dev/null.
    pub descriptors: Vec<Descriptor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Descriptor {
    /// /dev/null; no stream.
    Null,
    /// A pipe that the process reads.
    Input,
    /// A pipe that the process writes.
    Output,
    /// A stream socket.
    Duplex,
    /// A copy of a lower descriptor, which keeps the order of writes after
    /// `2>&1`; no stream.
    SameAs(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// The same in both directions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StreamEvent {
    Data(Bytes),
    /// No more data follows.
    End,
    /// This many bytes were passed on, so as many more may be sent.
    Consumed(u32),
    /// The reader has gone: stop sending, and let the writer see a broken pipe.
    Broken,
}

/// From the host, after `Create` or `Exec`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToProcess {
    Stream(u32, StreamEvent),
    Signal(i32),
    Resize(WindowSize),
}

/// From the guest, after `Create` or `Exec`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromProcess {
    Stream(u32, StreamEvent),
    /// The OOM killer took a process of the container. Only after `Create`.
    OutOfMemory,
    /// The last message. All that the process wrote has been sent. If it was a
    /// container's first process, the others have ended too and the container's
    /// files are written back.
    Exited(Exit),
}

impl Message for ToProcess {
    const MAX_LEN: usize = MAX_CHUNK + 32;
}

impl Message for FromProcess {
    const MAX_LEN: usize = MAX_CHUNK + 32;
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
}

impl Exit {
    /// The status as shells and engines report it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 | signal,
        }
    }
}
