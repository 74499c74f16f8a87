//! One KVM micro-VM: memory, PVH boot, vCPUs and virtio devices.
//!
//! [`Machine::new`] does what needs the host's files. The caller then closes its
//! jail and calls [`Machine::start`], which gives the running [`Vm`].
//!
//! The guest is hostile. Whatever it sends fails its own request or ends its VM
//! with an [`ExitReason`]; see docs/security.md.

mod boot;
mod bus;
mod config;
mod console;
mod cpu;
mod cpu_model;
mod dax;
mod deprecated;
mod doorbells;
mod error;
mod exit;
mod host;
mod layout;
mod machine;
mod memory;
mod nics;
mod pages;
mod pause_gate;
mod processor;
mod queue_pairs;
pub mod seccomp;
mod snapshot;
mod state;
mod sync;
mod thread;
mod virtio;
mod vm;

pub use config::{
    Boot, Config, DISK_SLOTS, Disk, InitramfsPart, MAX_QUEUE_PAIRS, MAX_VCPUS, MIN_MEMORY,
    NIC_SLOTS, Nic, Share, Vsock,
};
pub use cpu_model::{CpuGeneration, CpuModel};
pub use dax::Dax;
pub use deprecated::*;
pub use error::Error;
pub use exit::{Exit, ExitReason};
pub use host::{HostError, check_host, check_kvm, check_kvm_briefly, examine_kvm, open_kvm};
pub use machine::Machine;
pub use memory::Paging;
pub use processor::Processor;
pub use snapshot::{
    Dictionary, DictionaryIndex, Export, Import, MAX_BATCH, Progress, Snapshot, SnapshotWriter,
    WorkingSet,
};
pub use state::StateError;
pub use vm::Vm;
