//! Makes what the end-to-end tests need while the linters and unit tests run.
//!
//! Downloads and compilers then fill each other's pauses. The end-to-end stage takes the same
//! steps again, finds them done, and is the one to report a failure.

use std::thread;

use crate::suite::{self, Suite};
use crate::{build, host, kernel, packages};

pub fn during(full: bool, work: impl FnOnce()) {
    // apt serves one caller at a time, so whatever a compiler waits for goes first.
    let _ = packages::require(
        &[
            kernel::NEEDS,
            build::NEEDS,
            super::lint::NEEDS,
            super::fuzz::NEEDS,
        ]
        .concat(),
    );
    let _ = kernel::source();
    thread::scope(|scope| {
        scope.spawn(kernel::default);
        scope.spawn(|| {
            host::warm_up()?;
            suite::prepare(&Suite::end_to_end()?, full)
        });
        work();
    });
}
