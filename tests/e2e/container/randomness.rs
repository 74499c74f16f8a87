//! Containers from one image do not share random numbers.

use runxc_tests::{Runtime, on_both};

use super::busybox;

on_both!(
    #[ignore = "long"]
    two_containers_draw_different_bytes
);

fn two_containers_draw_different_bytes(runtime: Runtime) {
    let container = busybox(runtime).args(&["head", "-qc", "16", "/dev/urandom", "/dev/random"]);
    let [first, second] = [(); 2].map(|()| container.run().stdout_bytes);
    assert_eq!((first.len(), second.len()), (32, 32));
    assert_ne!(first[..16], second[..16]);
    assert_ne!(first[16..], second[16..]);
}
