//! A snapshot holds the deleted files that its container has open.

use runxc_tests::{Container, Run};

#[test]
fn they_can_be_read_written_and_saved_again() {
    let script = "mkdir /d; echo one >/d/f; exec 3>>/d/f 4</d/f; chmod 640 /d/f; rm -r /d
        echo ready; exec sleep 9999";
    let container = Container::busybox().sh(script);
    let mut running = container.spawn();
    running.wait_for("ready");
    for word in ["two", "three"] {
        container.command(&["checkpoint"]).run().ok();
        container.command(&["restore", "--detach"]).run().ok();
        container.exec(&format!("echo {word} >>/proc/1/fd/3")).ok();
    }
    let found = container.exec("cat /proc/1/fd/4; stat -Lc '%a %h' /proc/1/fd/4");
    assert_eq!(found.ok(), "one\ntwo\nthree\n640 0");
}
