//! Moving and resizing running containers.

mod commit;
mod failures;
mod files;
mod links;
mod memory;
mod nfs;
mod podman;
mod pods;
mod redis;
mod resize;
