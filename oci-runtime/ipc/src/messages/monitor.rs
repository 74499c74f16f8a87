//! A monitor outlives upgrades of runxc, so no message may be renamed or lose a field. A new field
//! needs `#[serde(default)]`, and an older monitor ignores it. A new command needs a feature bit.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

bitflags::bitflags! {
    /// What a monitor can do beyond the first release's.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Features: u64 {
        /// [`Command::Retire`]
        const RETIRE = 1 << 0;
        /// [`Step::CollectPages`]
        const COLLECT_PAGES = 1 << 1;
        /// [`Command::ClockLag`]
        const CLOCK_LAG = 1 << 2;
        /// [`Command::WorkingSet`]
        const WORKING_SET = 1 << 3;
        /// [`Command::LostChanges`]
        const LOST_CHANGES = 1 << 4;
        /// [`Step::ExportLayer`], [`Step::AdoptLayer`] and [`Step::AddLayer`]
        const LAYERS = 1 << 5;
        /// [`Command::PlugDisk`]
        const DISKS = 1 << 6;
        /// [`Command::QueuePairs`], [`Command::PlugQueue`] and [`Command::FlushFrames`]
        const QUEUE_PAIRS = 1 << 7;
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Send it on a connection of its own, because the first release's monitor closes a connection
    /// on any command that it does not know.
    Hello {
        features: u64,
    },
    /// Keeps the VM running for as long as this connection is open. The answer carries the monitor's
    /// stderr.
    Hold,
    /// Ends a hold. The answer is `Last` if the VM ends with it.
    Release,
    /// The answer carries a connection to guest-init.
    Connect,
    /// Carries a tap.
    Plug {
        mac: [u8; 6],
    },
    Unplug {
        slot: u8,
    },
    /// Keeps the vCPUs out of the guest for a moment.
    Stall(Duration),
    Transfer(Step),
    /// Ends a VM that lives on elsewhere.
    Retire,
    /// Asks how far the wall clock of a boot template's clone is behind the host's.
    ClockLag,
    /// Asks which pages a clone has written.
    WorkingSet,
    /// Asks which pages a clone has only read, since [`Step::TraceReads`].
    ReadSet,
    /// Asks which of the guest's queued changes to files the host has refused, since the last time.
    LostChanges,
    /// Carries a block device, which the VM keeps for as long as this connection is open.
    PlugDisk {
        size: u64,
        block_size: u32,
        is_read_only: bool,
    },
    /// Asks how many of a tap's queues an interface takes.
    QueuePairs,
    /// Carries a further queue of this slot's tap.
    PlugQueue {
        slot: u8,
    },
    /// Is answered once the taps have what the guest has sent so far.
    FlushFrames,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Hello {
        features: u64,
    },
    /// To a command of a later release.
    Unsupported,
    Done,
    Last,
    Slot(u8),
    Batch {
        len: usize,
        left: u64,
        is_complete: bool,
    },
    /// The page buffer holds these runs of pages, end to end.
    Pages {
        runs: Vec<Range<u64>>,
        left: u64,
    },
    Pending(u64),
    Failed(String),
    /// The monitor's last words, sent unasked.
    Ended(String),
    /// Sent unasked, after `Retire`.
    Retired,
    Microseconds(i64),
    /// Each run's first page and its length.
    WorkingSet(Vec<(u32, u16)>),
    Messages(Vec<String>),
    Count(u8),
}

impl crate::caller::Answer for Answer {
    fn is_final(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Retired)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// Begins an export. When the connection closes it ends, and the VM runs on.
    Export {
        live: bool,
        /// Whether the reader takes the state as the named sections of format 2.
        #[serde(default)]
        sections: bool,
        /// Whether it takes the changed parts of a page in place of the whole.
        #[serde(default)]
        deltas: bool,
    },
    /// Carries a page buffer, for the next batch.
    Collect,
    /// Carries a page buffer, for the next pages of a paused VM.
    CollectPages,
    Rescan {
        last: bool,
    },
    /// The VM stays paused from now on, whatever becomes of the connection.
    Commit,
    /// Carries a page buffer that holds a batch. The answer to the last is `Last`.
    Deliver {
        len: usize,
    },
    /// Fills the VM from the snapshot that the monitor was given.
    Load,
    /// Prepares a VM that was filled for [`Command::ReadSet`].
    TraceReads,
    /// Lets a VM run that was filled or committed, or ends this connection's export.
    Resume,
    /// Begins an export of what has changed above so many of the VM's layers.
    ExportLayer {
        kept: usize,
    },
    /// Carries the file to which that was written, for the VM to map.
    AdoptLayer,
    /// Carries a layer for `Load` to put above the snapshot, and above those that came before.
    AddLayer,
}
