//! A container that appends 1, 2, 3... to a file. A gap shows a lost write. A repeat shows that it
//! went back to older memory, or ran twice.

use std::fs;
use std::path::PathBuf;

use crate::{Container, wait_until};

pub struct Counter(pub PathBuf);

impl Counter {
    /// `verb` is `count`, or `lock` for one that holds locks on the file. It prints `ready`.
    pub fn in_container(container: Container, verb: &str) -> (Container, Self) {
        let counter = Self(container.rootfs.join("count"));
        let container = container.memory_mib(32);
        (container.program(&["witness", verb, "/count"]), counter)
    }

    /// Asserts an unbroken sequence, and returns its length.
    #[track_caller]
    pub fn check(&self) -> usize {
        let text = fs::read_to_string(&self.0).unwrap();
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        for (number, line) in (1..).zip(&lines) {
            // The last may be half written.
            let is_next = format!("{number}\n").starts_with(line);
            assert!(is_next, "line {number} of the count is {line:?}");
        }
        lines.len()
    }

    #[track_caller]
    pub fn assert_goes_on(&self) {
        let goal = self.check() + 3;
        wait_until("the count to go on", || self.check() >= goal);
    }

    /// For a new container.
    pub fn reset(&self) {
        fs::write(&self.0, "").unwrap();
    }
}
