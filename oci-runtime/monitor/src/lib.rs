//! The process that runs a VM, and the [`Client`] that talks to it. The guest may take a monitor
//! over, so it is jailed and nobody trusts it.

mod client;
pub mod clock;
mod initramfs;
mod install;
pub mod jail;
mod kernels;
mod last_words;
mod page_buffer;
mod process;
mod server;
mod vm_spec;

pub use client::{Client, Hold, Patience, TIME_LIMIT, VmExit, call, loss_warning};
pub use install::{check_host, guest_init_path};
pub use kernels::{Kernel, Kernels};
pub use last_words::LastWords;
pub use page_buffer::PageBuffer;
pub use process::Monitor;
pub use vm_spec::{Source, VmSpec};
