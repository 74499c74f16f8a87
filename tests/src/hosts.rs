//! Two hosts, made of network namespaces, between which a container can move.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Container, Namespace, Rootfs, Run, Running, json, sh};

/// Each host has a bridge, and a VXLAN joins the two. The client is on the first one's.
pub struct Hosts {
    /// The other containers of its pod. Each keeps its ID. Their state is in the first's bundle, so
    /// they are dropped before it.
    pub members: Vec<[Container; 2]>,
    /// The container as each host sees it. It starts on the first.
    pub sides: [Container; 2],
    /// Whether each side has a root of its own.
    is_apart: bool,
    pub client: Namespace,
    pub hosts: [Namespace; 2],
    container_namespaces: [Namespace; 2],
}

impl Hosts {
    pub const CONTAINER: &str = "10.0.0.2";
    pub const ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];

    pub fn around(container: Container) -> Self {
        let [a, b, inner_a, inner_b, client] = [(); 5].map(|()| Namespace::create());
        sh(
            r#"run() { printf '%s\n' "${@:2}" | ip -netns "$1" -batch -; }
            host() {
                run "$1" "address add $2/24 dev wan" "link set wan up" \
                    "link add vx type vxlan id 7 remote $3 dstport 4789 dev wan" \
                    "link add br0 type bridge" "link set vx master br0 up" "link set br0 up"
            }
            plug() {
                run "$1" "link add $2 mtu 1450 type veth peer eth0 mtu 1450 netns $3" \
                    "link set $2 master br0 up"
                run "$3" "link set eth0 up" ${4:+"address add $4/24 dev eth0"}
            }
            ip link add wan netns "$1" type veth peer wan netns "$2"
            host "$1" "$6" "$7"
            host "$2" "$7" "$6"
            plug "$1" inner "$3" "$8"
            plug "$2" inner "$4"
            plug "$1" client "$5" 10.0.0.1"#,
        )
        .args([&a, &b, &inner_a, &inner_b, &client].map(Namespace::name))
        .args(Self::ADDRESSES)
        .arg(Self::CONTAINER)
        .run()
        .ok();
        let twin = container.twin().namespace("network", inner_b.path());
        Self {
            sides: [container.namespace("network", inner_a.path()), twin],
            client,
            hosts: [a, b],
            container_namespaces: [inner_a, inner_b],
            members: Vec::new(),
            is_apart: false,
        }
    }

    /// The second side gets a fresh busybox root, so the files must be copied.
    pub fn apart(mut self) -> Self {
        self.is_apart = true;
        let members = self.members.iter_mut().map(|sides| &mut sides[1]);
        for twin in members.chain([&mut self.sides[1]]) {
            twin.rootfs = Rootfs::busybox();
            twin.config["root"]["path"] = json!(twin.rootfs.path());
        }
        self
    }

    /// At /data, with a directory for each side.
    pub fn with_volume(mut self, volumes: [&Path; 2], access: &str) -> Self {
        for (side, volume) in self.sides.iter_mut().zip(volumes) {
            let mount = json!({"type": "bind", "source": volume, "destination": "/data", "options": ["rbind", access]});
            side.config["mounts"].as_array_mut().unwrap().push(mount);
        }
        self
    }

    pub fn with_member(mut self, member: Container) -> Self {
        let mut twin = member.twin();
        twin.id.clone_from(&member.id);
        let mut places = self.sides.iter().zip(&self.container_namespaces);
        self.members.push([member, twin].map(|member| {
            let (first, network) = places.next().unwrap();
            member
                .sharing_state_with(first)
                .namespace("network", network.path())
        }));
        self
    }

    /// The options that name the pod's other bundles on one side.
    pub fn member_options(&self, side: usize) -> Vec<String> {
        let option = |sides: &[Container; 2]| {
            sides[side].cli();
            format!(
                "--member={}={}",
                sides[side].id,
                sides[side].bundle().display()
            )
        };
        self.members.iter().map(option).collect()
    }

    /// `runxc migrate WORDS... ID` on one host.
    pub fn migrate(&self, side: usize, words: &[&str]) -> Command {
        let plain = self.sides[side].command(&[&["migrate"], words].concat());
        let mut command = self.hosts[side].command(plain.get_program().to_str().unwrap());
        command.args(plain.get_args());
        if words[0] == "send" {
            command.args(self.is_apart.then_some("--copy-files"));
            command.args(self.members.first().map(|_| "--pod"));
        } else {
            command.args(self.member_options(side));
        }
        command.current_dir(self.sides[side].bundle());
        command
    }

    pub fn socket(&self, side: usize) -> PathBuf {
        self.sides[side].bundle().join("link")
    }

    /// Starts a receiver on a Unix socket, and returns once it listens.
    pub fn receive(&self, side: usize) -> Running {
        let from = format!("unix:{}", self.socket(side).display());
        let _ = std::fs::remove_file(self.socket(side));
        let receiver = self.migrate(side, &["receive", "--from", &from]).start();
        crate::wait_until("the receiver", || self.socket(side).exists());
        receiver
    }

    /// Moves the container to `side`. Returns the sender's report, and the output from then on.
    #[track_caller]
    pub fn move_to(&self, side: usize, options: &[&str]) -> (crate::Value, Running) {
        let mut receiver = self.receive(side);
        let to = format!("unix:{}", self.socket(side).display());
        let words = [&["send", "--to", &to], options].concat();
        let sent = self
            .migrate(1 - side, &words)
            .run_within(crate::TIME_LIMIT * 4);
        let (report, _) = (sent.json(), receiver.wait().ok());
        assert_eq!(self.statuses()[1 - side], "absent");
        (report, receiver)
    }

    pub fn statuses(&self) -> [String; 2] {
        self.sides.each_ref().map(Container::status)
    }
}
