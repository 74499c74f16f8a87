//! A private network for a container and its client.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::process::clean_up;
use crate::{Run, sh, unique_name};

/// A network namespace that reaches nothing, removed when dropped.
pub struct Namespace(String);

impl Namespace {
    pub fn create() -> Self {
        let namespace = Self(unique_name());
        let mut add = sh(r#"ip netns add "$1"; ip -netns "$1" link set lo up"#);
        add.arg(&namespace.0).run().ok();
        namespace
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/run/netns").join(&self.0)
    }

    /// A host program in it.
    pub fn command(&self, program: &str) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.arg(format!("--net={}", self.path().display()));
        nsenter.arg(program);
        nsenter
    }

    /// Runs `work` in it. Sockets that it opens stay there.
    pub fn within<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(self.path()).unwrap();
        let enter = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        clean_up(Command::new("ip").args(["netns", "delete", &self.0]));
    }
}

/// Two network namespaces whose `eth0`s are the ends of a veth pair.
pub struct Network {
    server: Namespace,
    client: Namespace,
}

impl Network {
    pub const SERVER: &str = "10.0.0.2";
    pub const CLIENT: &str = "10.0.0.1";

    pub fn create() -> Self {
        let (server, client) = (Namespace::create(), Namespace::create());
        sh(
            r#"ip -netns "$1" link add eth0 type veth peer eth0 netns "$2"
            up='address add %s/24 dev eth0\nlink set eth0 up\n'
            printf "$up" "$3" | ip -netns "$1" -batch -
            printf "$up" "$4" | ip -netns "$2" -batch -"#,
        )
        .args([&server.0, &client.0, Self::SERVER, Self::CLIENT])
        .run()
        .ok();
        Self { server, client }
    }

    /// Another container's namespace, at 10.0.`subnet`.2, whose gateway is this one's server.
    pub fn behind_server(&self, subnet: u8) -> Namespace {
        let namespace = Namespace::create();
        sh(r#"ip -netns "$1" link add "eth$3" type veth peer eth0 netns "$2"
            printf '%s\n' "address add 10.0.$3.1/24 dev eth$3" "link set eth$3 up" | ip -netns "$1" -batch -
            printf '%s\n' "address add 10.0.$3.2/24 dev eth0" "link set eth0 up" \
                "route add default via 10.0.$3.1" | ip -netns "$2" -batch -"#)
        .args([&self.server.0, &namespace.0, &subnet.to_string()])
        .run()
        .ok();
        namespace
    }

    /// The container's side, for `Container::namespace("network", ..)`.
    pub fn server_namespace(&self) -> PathBuf {
        self.server.path()
    }

    /// A host program on the client's side.
    pub fn client(&self, program: &str) -> Command {
        self.client.command(program)
    }

    /// Runs `work` on the client's side.
    pub fn as_client<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.client.within(work)
    }
}
