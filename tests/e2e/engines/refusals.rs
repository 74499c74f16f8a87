//! What a VM cannot give is refused with the reason.

use runxc_tests::{Podman, Runtime};

#[test]
#[ignore = "long"]
fn host_namespaces_and_devices() {
    let cases = [
        (
            "--network=host",
            "cannot share the host's network namespace",
        ),
        ("--pid=host", "cannot share the host's pid namespace"),
        ("--ipc=host", "cannot share the host's ipc namespace"),
        ("--device=/dev/kvm", "cannot use the host's devices"),
        ("--volume=/proc:/host", "the host kernel's proc"),
    ];
    for (flag, reason) in cases {
        Podman(Runtime::Runxc)
            .run(&[flag, "busybox", "true"])
            .fails_with(reason);
    }
}
