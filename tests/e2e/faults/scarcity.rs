//! The host leaves runxc's processes few descriptors, or little address space.

use std::time::Duration;

use runxc_tests::{Container, Run, sh};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

#[test]
fn a_failed_accept_does_not_end_a_service() {
    let container = Container::busybox().sh("echo started");
    let mut output = container.create();
    for (helper, socket) in [
        ("runxc:stand-in", "network.sock"),
        ("runxc:monitor", "monitor.sock"),
    ] {
        let pid = container.helper(helper).unwrap();
        let limit = |new| prlimit(Pid::from_raw(pid as i32), Resource::Nofile, new).unwrap();
        let own = limit(Rlimit {
            current: Some(8),
            maximum: Some(1024),
        });
        let path = container.bundle().join("state").join(&container.id);
        let address = SocketAddrUnix::new(path.join(socket)).unwrap();
        // A waiting accept has reserved its descriptor, so it is the next one that fails.
        for _ in 0..2 {
            let client = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
            net::connect(client, &address).unwrap();
        }
        std::thread::sleep(Duration::from_secs(1));
        limit(own);
    }
    container.command(&["start"]).run().ok();
    runxc_tests::wait_until("its output", || output.wait().stdout == "started\n");
}

/// As under `ulimit -v`, or systemd's `LimitAS`.
#[test]
fn a_limit_on_address_space_need_only_suit_the_guests_memory() {
    let container = Container::busybox().memory_mib(256).sh("echo started");
    let run = container.command(&["run"]);
    let mut limited = sh(r#"ulimit -v 4194304; exec "$@""#);
    limited.arg(run.get_program()).args(run.get_args());
    limited.current_dir(run.get_current_dir().unwrap());
    assert_eq!(limited.run().ok(), "started");
}
