//! A container that owns its guest kernel gets nothing of the host.

mod cycles;
mod hostile_cpu;
mod hostile_files;
mod hostile_network;
mod interrupted;
mod jail;
mod limits;
mod scene;
