//! ABOM outside the kernel: its C core, and a scanner that applies it to ELF files.
//!
//! This library serves the `abom` tool and the tests. It is not a stable interface.

pub mod patcher;
pub mod scan;
