//! The harness of the end-to-end tests and the benchmarks.
//!
//! It runs as root under `cargo xtask host`. Whatever goes wrong is a panic that says what was
//! run and what it printed, and whatever a test made is removed when its owner is dropped.

mod cgroup;
mod container;
mod containerd;
mod counter;
pub mod cri;
mod disk;
mod function_host;
mod hosts;
mod network;
mod podman;
mod process;
mod registry;
mod rootfs;
mod runtime;
mod sandbox_host;
mod stats;
mod support;
mod threads;
pub mod workloads;

pub use cgroup::LimitedCgroup;
pub use container::Container;
pub use containerd::Containerd;
pub use counter::Counter;
pub use disk::{LoopMount, Tmpfs};
pub use function_host::{Answer, Client, FunctionHost};
pub use hosts::Hosts;
pub use network::{Namespace, Network};
pub use podman::{Pod, Podman, PodmanContainer};
pub use process::{Output, Run, Running, sh};
pub use registry::Registry;
pub use rootfs::Rootfs;
pub use runtime::{Mode, Runtime};
pub use sandbox_host::{Reply, Sandbox, SandboxHost};
pub use serde_json::{Value, json};
pub use stats::Stats;
pub use support::{
    TIME_LIMIT, checkout, is_full, is_in_testbed, is_installed, kernel_source, prepared, program,
    record_skip, scratch, signal, unique_name, wait_until,
};
pub use threads::{HeldThread, thread_of};

/// Ends a test that cannot run here. `cargo xtask test` counts it as skipped and gives the reason.
#[macro_export]
macro_rules! skip {
    ($($reason:tt)+) => {
        return $crate::record_skip(&format!($($reason)+))
    };
}

/// Ends a test for which something is not installed. That fails it under `--full`, which installs
/// or builds all that any test needs.
#[macro_export]
macro_rules! missing {
    ($($reason:tt)+) => {{
        assert!(!$crate::is_full(), $($reason)+);
        $crate::skip!($($reason)+)
    }};
}

/// Makes the tests `NAME::runxc` and `NAME::runc` from each `fn NAME(Runtime)`. The run on runc
/// tests the test. Attributes before a name, such as `#[ignore = "long"]`, apply to both.
#[macro_export]
macro_rules! on_both {
    ($($(#[$attribute:meta])* $name:ident),+ $(,)?) => {$(
        mod $name {
            #[test]
            $(#[$attribute])*
            fn runxc() {
                super::$name($crate::Runtime::Runxc);
            }

            #[test]
            $(#[$attribute])*
            fn runc() {
                super::$name($crate::Runtime::Runc);
            }
        }
    )+};
}
