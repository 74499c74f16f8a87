//! A build with make and gcc: many short processes, and nothing for ABOM to gain.

use std::fs;

use crate::{Container, prepared};

/// Three of Linux's build tools, compiled from source.
pub struct GccBuild(pub Container);

impl GccBuild {
    /// Builds afresh each time that it is run, in the container's /build.
    pub const COMMAND: &str = "make --silent --always-make --jobs=2 -C /build -f /source/Makefile";

    /// `container` is a `Container::system()`.
    pub fn new(container: Container) -> Self {
        fs::create_dir(container.rootfs.join("/build")).unwrap();
        Self(container.bind(prepared("workloads").join("source"), "/source", "ro"))
    }

    /// Compares each product with the one that the same compiler made outside any container.
    #[track_caller]
    pub fn check(&self) {
        let mut compared = 0;
        for entry in prepared("workloads").join("built").read_dir().unwrap() {
            let expected = entry.unwrap();
            let found = fs::read(self.0.rootfs.join("/build").join(expected.file_name()));
            let is_same = found.unwrap() == fs::read(expected.path()).unwrap();
            assert!(is_same, "{:?} differs", expected.file_name());
            compared += 1;
        }
        assert!(compared > 0, "there is nothing to compare with");
    }
}
