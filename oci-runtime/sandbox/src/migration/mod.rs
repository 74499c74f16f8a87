//! Moves a running container to another host.
//!
//! | Sender | Receiver |
//! |---|---|
//! | `Offer` | Checks it, and makes a blank VM. `Accepted`, or `Ready` if either is the first release |
//! | The processor | `Ready`. The two then [agree on the files](files), if they are to be copied |
//! | Changes to files and batches of memory, then `Sync`, for as many passes as it takes | `Ready` |
//! | Freezes the container, has its files written back, and pauses the VM. The last batches | Fills the VM. `Ready` |
//! | Commits to staying paused. `Go` | Starts the VM. `Running`, or `Failed` |
//!
//! Before `Go`, the receiver may say `Refused` in place of any answer, and the source runs on. The
//! copy runs only after `Go`, and after it only a person lets the source run again.

mod compression;
mod files;
mod pace;
mod receive;
mod send;
mod storage;
mod wire;

pub use self::receive::Incoming;
pub use self::send::{Pass, Report, SendOptions, Strategy};
pub use self::storage::Storage;
pub use self::wire::Offer;
