//! The part of rtnetlink that copies a network from the host into the guest: runxc reads it, and
//! guest-init writes it. Each kind of object has both directions in one file.
//!
//! The rtnetlink crate would bring an async runtime into guest-init.

#![forbid(unsafe_code)]

pub mod address;
#[cfg(test)]
mod fuzz;
pub mod link;
mod message;
pub mod neighbour;
pub mod route;
mod socket;

pub use message::{Attributes, Request};
pub use socket::{Changes, Socket};
