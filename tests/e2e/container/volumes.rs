//! What the host does to a container's files while it runs.

use std::fs;

use runxc_tests::{Podman, Run, Runtime, on_both, scratch, sh};

use super::busybox;

on_both!(
    a_file_copied_in_is_seen_at_once,
    host_changes_and_their_events_arrive,
    a_mount_within_is_read_only_only_if_that_is_recursive,
);

fn a_mount_within_is_read_only_only_if_that_is_recursive(runtime: Runtime) {
    let volume = scratch();
    let script = "for file in /ro/f /ro/below/f /rro/f /rro/below/f; do
        ! touch $file 2>/dev/null || echo $file; done";
    let container = (busybox(runtime).sh(script))
        .bind(&volume, "/ro", "ro")
        .bind(&volume, "/rro", "rro");
    let run = container.command(&["run"]);
    let mut with_mount = sh(r#"exec unshare --mount sh -ec '
        mkdir "$0/below"; mount -t tmpfs none "$0/below"; exec "$@"' "$@""#);
    with_mount.arg(volume.path()).arg(run.get_program());
    with_mount
        .args(run.get_args())
        .current_dir(container.bundle());
    assert_eq!(with_mount.run().ok(), "/ro/below/f");
}

fn a_file_copied_in_is_seen_at_once(runtime: Runtime) {
    let (podman, host) = (Podman(runtime), scratch());
    let container = podman.detach(&["busybox", "sleep", "9999"]);
    container.exec("ls /; ! cat /f").ok();
    let file = host.path().join("f");
    fs::write(&file, "the content").unwrap();
    let target = format!("{}:/", container.name);
    podman.command(&["cp"]).arg(&file).arg(target).run().ok();
    assert_eq!(
        container.exec("ls / | grep -x f; cat /f").ok(),
        "f\nthe content"
    );
}

fn host_changes_and_their_events_arrive(runtime: Runtime) {
    let (volume, host) = (scratch(), scratch());
    let single = host.path().join("single");
    let write = |text| {
        fs::write(volume.path().join("edited"), text).unwrap();
        fs::write(&single, text).unwrap();
    };
    write("old\n");
    let container = busybox(runtime)
        .bind(&volume, "/volume", "rw")
        .bind(&single, "/single", "rw")
        .program(&["file_events", "/volume"]);
    let mut watcher = container.spawn();
    watcher.wait_for("watching");

    assert_eq!(
        container.exec("cat /volume/edited /single").ok(),
        "old\nold"
    );
    write("new\n");
    let script = "cat /volume/edited /single; echo back >>/single";
    assert_eq!(container.exec(script).ok(), "new\nnew");
    assert_eq!(fs::read_to_string(&single).unwrap(), "new\nback\n");

    // The watcher's end takes this process along, at some point.
    let _ = container.exec(": >/volume/last");
    assert_eq!(watcher.wait().ok(), "watching\nedited\nlast");
}
