//! Each vCPU has a queue pair of its own in each interface.

use std::fs;
use std::net::UdpSocket;
use std::thread::available_parallelism;

use runxc_tests::{
    Container, Network, Run, Running, TIME_LIMIT, scratch, skip, thread_of, wait_until,
};
use tempfile::TempDir;

const ROUNDS: usize = 100;

/// A container of two vCPUs with a volume, and a client that answers its datagrams.
struct Scene {
    running: Running,
    container: Container,
    client: UdpSocket,
    volume: TempDir,
    network: Network,
}

impl Scene {
    fn new() -> Option<Self> {
        available_parallelism().ok().filter(|it| it.get() > 1)?;
        let (network, volume) = (Network::create(), scratch());
        let client = network.as_client(|| UdpSocket::bind("0.0.0.0:7").unwrap());
        client.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        let container = Container::system().cpus(2).bind(&volume, "/v", "rw");
        let (container, running) =
            super::idle(container.namespace("network", network.server_namespace()));
        Some(Self {
            running,
            container,
            client,
            volume,
            network,
        })
    }

    /// Has one vCPU write to a file and tell the client of each byte, which must be there by then.
    fn talk(&self, cpu: usize, address: &str) {
        // A socket keeps the queue of its first datagram, which ARP could move to the other vCPU.
        let script = format!(
            "exec 4<>/dev/udp/{address}/7; echo >&4; read -r -n1 <&4
            exec 3>/v/file 4<>/dev/udp/{address}/7
            for _ in $(seq {ROUNDS}); do printf x >&3; echo >&4; read -r -n1 <&4; done"
        );
        let mut exec = self.container.command(&["exec"]);
        exec.args(["taskset", "-c", &cpu.to_string(), "bash", "-ec", &script]);
        let mut talker = exec.start();
        for round in 0..=ROUNDS {
            let (_, sender) = self.client.recv_from(&mut [0]).unwrap();
            if round > 0 {
                let written = fs::read(self.volume.path().join("file")).unwrap();
                assert_eq!(written.len(), round);
            }
            self.client.send_to(b"x", sender).unwrap();
        }
        talker.wait().ok();
    }

    /// The bytes that the second pair's thread has read, and each pair's interrupts of its own vCPU.
    fn work(&self) -> [usize; 3] {
        let monitor = self.container.helper("runxc:monitor").unwrap();
        let thread = thread_of(monitor, "net-queue1");
        let io = fs::read_to_string(format!("/proc/{monitor}/task/{thread}/io")).unwrap();
        let read = io.lines().find_map(|line| line.strip_prefix("rchar: "));
        let script = r#"awk '$1 == "5:" { print $2 } $1 == "6:" { print $3 }' /proc/interrupts"#;
        let interrupts = self.container.exec(script).ok();
        let counts = read.into_iter().chain(interrupts.lines());
        let counts = Vec::from_iter(counts.map(|count| count.parse().unwrap()));
        counts.try_into().unwrap()
    }

    fn assert_each_vcpu_keeps_to_its_pair(&self) {
        for cpu in [1, 0] {
            let before = self.work();
            self.talk(cpu, Network::CLIENT);
            let after = self.work();
            let [bytes, first, second] = [0, 1, 2].map(|index| after[index] - before[index]);
            // An answer is 55 bytes with its headers. Neighbours' messages may take either pair.
            let counts = [bytes / 55, first, second];
            let are_busy = counts.map(|count| count > ROUNDS / 2);
            assert_eq!(are_busy, [cpu == 1, cpu == 0, cpu == 1], "{counts:?}");
        }
    }
}

#[test]
fn a_vcpu_sends_and_receives_by_its_own_pair_also_after_a_restore() {
    let Some(mut scene) = Scene::new() else {
        skip!("the host has one CPU");
    };
    scene.assert_each_vcpu_keeps_to_its_pair();

    scene.container.command(&["checkpoint"]).run().ok();
    scene.running.wait().exits_with(137);
    scene.running = scene.container.command(&["restore"]).start();
    wait_until("the restore", || scene.container.status() == "running");
    scene.assert_each_vcpu_keeps_to_its_pair();
}

#[test]
fn a_later_interface_has_its_pairs_each_time_that_it_comes() {
    let Some(scene) = Scene::new() else {
        skip!("the host has one CPU");
    };
    let has_it = || scene.container.exec("ip address").ok().contains("10.7.0.2");
    for _ in 0..2 {
        let mut add = scene.network.client("sh");
        let script = r#"ip link add late type veth peer net1 netns "$0"
            ip address add 10.7.0.1/24 dev late; ip link set late up
            nsenter --net="$0" sh -ec 'ip address add 10.7.0.2/24 dev net1; ip link set net1 up'"#;
        add.args(["-ec", script])
            .arg(scene.network.server_namespace());
        add.run().ok();
        wait_until("net1", has_it);
        // Its first pair shares an interrupt with the second, so the counts would not tell them apart.
        for (cpu, address) in [(0, "10.7.0.1"), (1, "10.7.0.1"), (1, Network::CLIENT)] {
            scene.talk(cpu, address);
        }
        let mut delete = scene.network.client("ip");
        delete.args(["link", "delete", "late"]).run().ok();
        wait_until("net1 to go", || !has_it());
    }
    scene.assert_each_vcpu_keeps_to_its_pair();
}
