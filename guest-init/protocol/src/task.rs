//! Work whose length depends on the container, so that no fixed time limit would suit it. The guest
//! reports its progress, and the host waits for as long as it likes that.
//!
//! These frames have version 2. A guest-init from before them answers with a frame of version 1,
//! which the host sees as [`Error::Version`](crate::Error::Version).

use serde::{Deserialize, Serialize};

use crate::{Failure, Message, Request};

/// It takes the place of a [`Request`], and is answered with [`Progress`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Task {
    /// Writes to the host what processes have stored through shared mappings.
    WriteBack,
    /// Notes the contents of the files that a suspended container runs or has mapped.
    NoteMappedFiles { id: String },
    /// For a restored container, before `Attach`. Fails if one of those files has changed, and
    /// otherwise drops what the guest has cached of any other.
    RefreshFiles { id: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Progress {
    /// In a unit of the task's own. Another message follows.
    Left(u64),
    Done,
    Failed(Failure),
}

/// The first message of a connection.
#[derive(Debug, PartialEq)]
pub enum Opening {
    Request(Request),
    Task(Task),
}

impl Message for Task {
    const MAX_LEN: usize = 4096;
    const VERSION: u16 = 2;
}

impl Message for Progress {
    const MAX_LEN: usize = 64 << 10;
    const VERSION: u16 = Task::VERSION;
}
