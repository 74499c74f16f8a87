//! The sockets that a container makes in a volume, for clients on the host.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;

use runxc_tests::{Run, Runtime, on_both, program, scratch, sh};

use super::{busybox, idle};

on_both!(
    a_server_hears_who_calls_from_either_side_and_refuses_once_it_has_ended,
    datagrams_from_the_host_arrive_in_order,
);

fn a_server_hears_who_calls_from_either_side_and_refuses_once_it_has_ended(runtime: Runtime) {
    let volume = scratch();
    fs::set_permissions(&volume, Permissions::from_mode(0o755)).unwrap();
    fs::copy(program("unix_client"), volume.path().join("client")).unwrap();
    let container = busybox(runtime).bind(&volume, "/v", "rw");
    let (container, _running) = idle(container.install("unix_server"));
    let call = "head -c 3000000 /dev/zero | ./client socket";
    let from_host = |user: &str| {
        let mut client = sh(r#"exec setpriv --reuid="$1" sh -c "$2""#);
        client.args([user, call]).current_dir(&volume).run().ok()
    };
    let from_inside = || container.exec(&format!("cd /v; {call}")).ok();
    for _ in ["first", "again"] {
        let script = "rm -f /v/socket; unix_server stream /v/socket 3";
        let mut server = container
            .command(&["exec"])
            .args(["sh", "-c", script])
            .start();
        server.wait_for("listening");
        container
            .exec("unix_server stream /v/socket 1")
            .fails_with("in use");
        assert_eq!(from_host("0"), "0 3000000");
        assert_eq!(from_inside(), "0 3000000");
        assert_eq!(from_host("1000"), "1000 3000000");
        server.wait().ok();
        assert_eq!([from_inside(), from_host("0")], ["Connection refused"; 2]);
    }
}

fn datagrams_from_the_host_arrive_in_order(runtime: Runtime) {
    let volume = scratch();
    let container = busybox(runtime).bind(&volume, "/v", "rw");
    let container = container.program(&["unix_server", "dgram", "/v/log", "50"]);
    let mut server = container.spawn();
    server.wait_for("listening");
    let (client, numbers) = (
        UnixDatagram::unbound().unwrap(),
        (0..50).map(|it| it.to_string()),
    );
    for number in numbers.clone() {
        client
            .send_to(number.as_bytes(), volume.path().join("log"))
            .unwrap();
    }
    assert!(server.wait().ok().lines().skip(1).eq(numbers));
}
