//! What a container may do with a kernel of its own, under podman.

mod devices;
mod disks;
mod nested;
mod network;

use runxc_tests::{Podman, Runtime};

const PODMAN: Podman = Podman(Runtime::Runxc);

/// The arguments of `podman run` for a script that has this machine's programs.
fn with_programs<'a>(flags: &[&'a str], script: &'a str) -> Vec<&'a str> {
    let programs = [
        "--volume=/usr:/usr:ro",
        "--volume=/lib:/lib:ro",
        "--volume=/lib64:/lib64:ro",
        "--volume=/sbin:/sbin:ro",
        "--volume=/etc/alternatives:/etc/alternatives:ro",
    ];
    [
        &programs,
        flags,
        &["busybox", "/usr/bin/bash", "-ec", script],
    ]
    .concat()
}
