//! Moves a running container to another host.
//!
//! | Sender | Receiver |
//! |---|---|
//! | `Offer` | Checks it, and makes a blank VM. `Ready` |
//! | Batches of memory, then `Sync`, for as many passes as it takes | `Ready` |
//! | Pauses the VM. The last batches | Fills the VM. `Ready` |
//! | Commits to staying paused. `Go` | Starts the VM. `Running` |
//!
//! In place of any answer the receiver may say `Refused`, once it has removed its copy. The copy
//! runs only after `Go`, and the source never runs after it unless it has heard `Refused`.

mod pace;
mod receive;
mod send;
mod storage;
mod wire;

pub use self::send::{Pass, Report, Strategy};
