//! A container without a memory limit, under a cgroup with one, as in `podman pod create --memory`.

use std::fs::File;
use std::path::Path;

use runxc_tests::{Container, LimitedCgroup, LoopMount, Run, Runtime, on_both, scratch, skip};

const USE_MEMORY: &str = "cat /host/large >/dev/null; dd if=/dev/zero of=/dev/null bs=90M count=1";

on_both!(the_cache_fits);

fn under_a_limit(runtime: Runtime, test: impl FnOnce(&Container)) {
    if !Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        skip!("it needs cgroup v2");
    }
    let (parent, host) = (LimitedCgroup::create(128), scratch());
    let large = File::create(host.path().join("large")).unwrap();
    large.set_len(200 << 20).unwrap();
    let container = Container::busybox().runtime(runtime).args(&["sleep", "1d"]);
    let path = format!("{}/{}", parent.name, container.id);
    let container = (container.set("/linux/cgroupsPath", path)).bind(host.path(), "/host", "ro");
    container.command(&["run", "--detach"]).run().ok();
    test(&container);
}

fn the_cache_fits(runtime: Runtime) {
    under_a_limit(runtime, |container| {
        container.exec(USE_MEMORY).ok();
    });
}

#[test]
fn the_cache_fits_after_a_restore() {
    under_a_limit(Runtime::Runxc, |container| {
        // On a tmpfs the snapshot would count towards the limit.
        let disk = LoopMount::ext4();
        let path = format!("--image-path={}", disk.path().display());
        container.exec("cat /host/large >/dev/null").ok();
        container.command(&["checkpoint", &path]).run().ok();
        container
            .command(&["restore", "--detach", &path])
            .run()
            .ok();
        container.exec(USE_MEMORY).ok();
    });
}
