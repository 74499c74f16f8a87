//! Virtio 1.x devices on the MMIO transport. Nothing here knows of KVM, so all
//! of it is tested and fuzzed on any machine.

mod balloon;
mod block;
mod buffers;
mod chain;
#[cfg(test)]
mod driver;
mod fs;
mod mmio;
mod moderation;
mod net;
mod queue;
mod rng;
#[cfg(test)]
mod tests;
mod vsock;
mod worker;

use std::any::Any;

use vmm_sys_util::epoll::EventSet;

pub use self::balloon::Balloon;
pub use self::block::Block;
pub use self::fs::{Coherence, FILE_THREADS, Fs, LockPort, RequestPort};
pub use self::mmio::{QUEUE_NOTIFY, Transport};
pub use self::net::{Net, TX as NET_TX};
use self::queue::{INDIRECT_DESCRIPTORS, QUEUE_SIZE, Queues};
pub use self::rng::Rng;
pub use self::vsock::Vsock;
use self::worker::Watcher;
pub use self::worker::Worker;
use crate::exit::ExitReason;
use crate::state::{Saved, StateError};

/// Interrupts the guest on behalf of one device.
pub type Interrupt = Box<dyn Fn() + Send + Sync>;

/// Runs with its device unlocked, and says whether the thread is still the device's.
pub type BlockingWork = Box<dyn FnOnce() -> bool>;

/// What stays the same for all devices of a type.
pub struct Model {
    pub name: &'static str,
    /// Virtio's device ID.
    pub id: u32,
    /// Beyond those of the transport.
    pub features: u64,
    pub queues: usize,
    /// What the driver is told. It may choose up to [`QUEUE_SIZE`].
    pub queue_size: u16,
}

/// Only [`model`](Self::model), [`is_present`](Self::is_present) and
/// [`config`](Self::config) are called on a vCPU's thread.
pub trait Device: Any + Send {
    fn model(&self) -> &'static Model;

    /// False for an empty slot.
    fn is_present(&self) -> bool {
        true
    }

    /// The configuration space, which the guest can only read.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Forgets all that the driver has done.
    fn reset(&mut self) {}

    /// Drops what it holds of the host, since the VM has ended.
    fn close(&mut self) {}

    /// Notes that a descriptor given to the [`Watcher`] has become ready.
    fn ready(&mut self, _tag: u32, _events: EventSet) {}

    /// Does what can be done without waiting, on every queue.
    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault>;

    /// What the last pass has left that may wait for the host. Another pass follows it.
    fn take_blocking_work(&mut self) -> Option<BlockingWork> {
        None
    }

    /// Whether another thread may yet write to a buffer that the device has taken.
    fn is_busy(&self) -> bool {
        false
    }

    /// Gives up what only one copy of the guest can hold.
    fn let_go(&mut self) {}

    /// Takes that again, or for the first time since [`restore`](Self::restore).
    fn take_up(&mut self) -> Result<(), StateError> {
        Ok(())
    }

    fn save(&self) -> Result<Saved, StateError>;

    /// The host's side (taps, sockets, the share) is whatever the device has now.
    fn restore(&mut self, saved: &Saved) -> Result<(), StateError>;
}

/// What the guest did that leaves a device no way to go on. It ends the VM.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("a queue whose size, alignment or place is invalid")]
    Layout,
    #[error("more buffers than its queue holds")]
    Overrun,
    #[error("a descriptor chain that is broken, endless or out of order")]
    Chain,
    #[error("a buffer outside its memory")]
    Address,
    #[error("a buffer too small for a header")]
    Short,
    #[error("a request of an impossible length or kind")]
    Request,
}

impl Fault {
    fn blame(self, device: &str) -> ExitReason {
        ExitReason::Failed(format!("the guest gave {device} {self}"))
    }
}
