//! A container that owns its guest kernel gets nothing of the host.

mod cycles;
mod interrupted;
mod jail;
