//! Makes a tree of files equal to one that is still changing, in passes.
//!
//! A [`Target`] lists what it has, as [`Item`]s. From then on the [`Source`] knows the target's every
//! name and piece, and sends the [`Change`]s that it needs. A pass over a tree at rest ends with the
//! two equal. Both trees are hostile, and so are the changes: no link is ever followed.

#![forbid(unsafe_code)]

mod messages;
mod model;
mod pieces;
mod source;
mod target;
#[cfg(test)]
mod tests;
mod tree;
mod watcher;

pub use messages::{Change, Item};
pub use source::Source;
pub use target::Target;
