//! Moving and resizing running containers.

mod failures;
mod links;
mod memory;
mod redis;
mod resize;
