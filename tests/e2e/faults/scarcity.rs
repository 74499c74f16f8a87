//! The host leaves runxc's processes few descriptors, or little address space.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use runxc_tests::{Container, Run, scratch, sh};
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

#[test]
fn a_limit_on_address_space_need_only_suit_the_guests_memory() {
    let container = Container::busybox().memory_mib(256).sh("echo started");
    assert_eq!(limited(&container, "run").run().ok(), "started");
}

#[test]
fn a_large_shared_mapping_can_be_restored_under_such_a_limit() {
    let volume = scratch();
    let file = File::create(volume.path().join("memory")).unwrap();
    file.set_len(1 << 30).unwrap();
    let script = "import mmap, os
memory = mmap.mmap(os.open('/v/memory', os.O_RDWR), 0)
memory[-1] = 7
print('ready', flush=True)
input()
print(memory[-1])";
    let container = Container::system()
        .memory_mib(256)
        .bind(&volume, "/v", "rw");
    let container = container.args(&["python3", "-ISc", script]);
    let mut running = container.spawn();
    let _input = running.take_stdin();
    running.wait_for("ready");
    container.command(&["checkpoint"]).run().ok();
    let restored = limited(&container, "restore").run_with_input("\n");
    assert_eq!(restored.ok(), "7");
}

/// As under `ulimit -v`, or systemd's `LimitAS`.
fn limited(container: &Container, verb: &str) -> Command {
    let plain = container.command(&[verb]);
    let mut limited = sh(r#"ulimit -v 4194304; exec "$@""#);
    limited.arg(plain.get_program()).args(plain.get_args());
    limited.current_dir(plain.get_current_dir().unwrap());
    limited
}
