//! Turns an OCI image into a directory that can be a container's root. Every image is hostile.
//!
//! Each layer is unpacked once. An image's root is a tree of hard links to the files of its layers,
//! so images share them on disk and in the page cache, on any file system.

#![forbid(unsafe_code)]

mod digest;
mod local;
mod manifest;
mod merge;
mod reference;
mod registry;
mod store;
#[cfg(test)]
mod tests;
mod unpack;

pub use manifest::RunConfig;
pub use reference::Reference;
pub use store::{Image, Progress, Store};
