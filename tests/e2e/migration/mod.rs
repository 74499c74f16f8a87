//! Moving and resizing running containers.

mod commit;
mod failures;
mod links;
mod memory;
mod redis;
mod resize;
