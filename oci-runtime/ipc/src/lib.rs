//! How runxc's processes on the host start each other and talk.
//!
//! Every message is a type in [`messages`], sent as JSON on a [`Channel`](channel::Channel).

#![forbid(unsafe_code)]

pub mod caller;
pub mod channel;
pub mod messages;
pub mod parcel;
pub mod reexec;
