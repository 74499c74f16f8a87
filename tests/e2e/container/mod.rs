//! What a process sees inside its container. Every test also runs on runc, and one that expects
//! something else there stands for a limit in docs/compatibility.md.

mod append_only;
mod arguments;
mod clock;
mod coherence;
mod disk_space;
mod durability;
mod exec;
mod fetch_ahead;
mod fifos;
mod file_events;
mod file_ioctls;
mod files;
mod host_sockets;
mod id_maps;
mod identity;
mod idling;
mod last_packets;
mod leased_files;
mod leftovers;
mod many_files;
mod mapped_programs;
mod mounts;
mod network;
mod own_sockets;
mod pods;
mod private_root;
mod queue_pairs;
mod queued_unlocks;
mod queued_writes;
mod randomness;
mod request_port;
mod resolver;
mod resources;
mod shared_databases;
mod shared_memory;
mod short_writes;
mod signals;
mod special_files;
mod status;
mod stdio;
mod terminal;
mod threads;
mod validation;
mod volume_groups;
mod volume_locks;
mod volumes;

use runxc_tests::{Container, Run, Running, Runtime, sh};

fn busybox(runtime: Runtime) -> Container {
    Container::busybox().runtime(runtime)
}

/// Runs the container with a command that waits, for `exec`.
fn idle(container: Container) -> (Container, Running) {
    let container = container.sh("echo ready; exec /bin/sleep 9999");
    let mut running = container.spawn();
    running.wait_for("ready");
    (container, running)
}

/// One of KVM's statistics, for the container's VM.
fn kvm_count(container: &Container, name: &str) -> u32 {
    let monitor = container.helper("runxc:monitor").unwrap().to_string();
    let mut cat = sh(r#"cat /sys/kernel/debug/kvm/"$1"-*/"$2""#);
    let count = cat.args([monitor.as_str(), name]).run().ok();
    count.parse().unwrap()
}
