//! A private network for a container and its client.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::process::clean_up;
use crate::{Run, sh, unique_name};

/// Two network namespaces whose `eth0`s are the ends of a veth pair. Neither reaches the host.
pub struct Network {
    server: String,
    client: String,
}

/// One more network namespace, removed when dropped.
pub struct Namespace(String);

impl Namespace {
    pub fn path(&self) -> PathBuf {
        namespace_path(&self.0)
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        clean_up(Command::new("ip").args(["netns", "delete", &self.0]));
    }
}

impl Network {
    pub const SERVER: &str = "10.0.0.2";
    pub const CLIENT: &str = "10.0.0.1";

    pub fn create() -> Self {
        let network = Self {
            server: unique_name(),
            client: unique_name(),
        };
        sh(r#"ip netns add "$1"
            ip netns add "$2"
            ip link add eth0 netns "$1" type veth peer eth0 netns "$2"
            up='link set lo up\naddress add %s/24 dev eth0\nlink set eth0 up\n'
            printf "$up" "$3" | ip -netns "$1" -batch -
            printf "$up" "$4" | ip -netns "$2" -batch -"#)
        .args([&network.server, &network.client, Self::SERVER, Self::CLIENT])
        .run()
        .ok();
        network
    }

    /// Another container's namespace, at 10.0.`subnet`.2, whose gateway is this one's server.
    pub fn behind_server(&self, subnet: u8) -> Namespace {
        let namespace = Namespace(unique_name());
        sh(r#"ip netns add "$2"
            ip link add "eth$3" netns "$1" type veth peer eth0 netns "$2"
            printf '%s\n' "address add 10.0.$3.1/24 dev eth$3" "link set eth$3 up" | ip -netns "$1" -batch -
            printf '%s\n' "address add 10.0.$3.2/24 dev eth0" "link set eth0 up" \
                "route add default via 10.0.$3.1" | ip -netns "$2" -batch -"#)
        .args([&self.server, &namespace.0, &subnet.to_string()])
        .run()
        .ok();
        namespace
    }

    /// The container's side, for `Container::namespace("network", ..)`.
    pub fn server_namespace(&self) -> PathBuf {
        namespace_path(&self.server)
    }

    /// A host program on the client's side.
    pub fn client(&self, program: &str) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--net={}", namespace_path(&self.client).display()));
        nsenter.arg(program);
        nsenter
    }

    /// Runs `work` on the client's side. Sockets that it opens stay there.
    pub fn as_client<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(namespace_path(&self.client)).unwrap();
        let enter = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn namespace_path(name: &str) -> PathBuf {
    Path::new("/run/netns").join(name)
}

impl Drop for Network {
    fn drop(&mut self) {
        let script = r#"ip netns delete "$1" || true; ip netns delete "$2""#;
        clean_up(sh(script).args([&self.server, &self.client]));
    }
}
