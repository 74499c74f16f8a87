//! The case study of the X-Containers paper: three web servers behind a load balancer.

use std::process::Command;

use super::NGINX;
use crate::{Container, Namespace, Network, Run, Running, wait_until};

const BACKENDS: [&str; 3] = ["10.0.1.2", "10.0.2.2", "10.0.3.2"];

#[derive(Clone, Copy)]
pub enum Balancer {
    /// In the guest's kernel, by address translation.
    Ipvs,
    Haproxy,
}

/// The balancer's place is the server's side of `network`. Each web server has a link to it.
pub struct Cluster {
    _servers: Vec<(Running, Container, Namespace)>,
    pub network: Network,
}

impl Cluster {
    pub fn start() -> Self {
        let network = Network::create();
        let start = |number: u8| {
            let link = network.behind_server(number);
            let container = NGINX.install(Container::system().memory_mib(128));
            let container = container.namespace("network", link.path());
            container.rootfs.write("/www/name", number.to_string());
            (container.spawn(), container, link)
        };
        let _servers = (1..=BACKENDS.len() as u8).map(start).collect();
        for address in BACKENDS {
            let mut inside = Command::new("nsenter");
            inside.arg(format!("--net={}", network.server_namespace().display()));
            await_answer(inside.arg("busybox"), address);
        }
        Self { _servers, network }
    }

    /// Balances the requests to port 80 until the result is dropped.
    pub fn balance(&self, balancer: Balancer) -> (Running, Container) {
        let container = Container::system().memory_mib(128);
        let container = container.namespace("network", self.network.server_namespace());
        let container = match balancer {
            Balancer::Ipvs => with_ipvs(container),
            Balancer::Haproxy => with_haproxy(container),
        };
        let mut running = container.spawn();
        running.wait_for("configured");
        await_answer(&mut self.network.client("busybox"), Network::SERVER);
        (running, container)
    }
}

fn await_answer(busybox: &mut Command, address: &str) {
    busybox.args([
        "wget",
        "-Y",
        "off",
        "-qO-",
        &format!("http://{address}/name"),
    ]);
    wait_until(address, || busybox.run().status == 0);
}

fn with_ipvs(container: Container) -> Container {
    let script = format!(
        "ipvsadm --add-service --tcp-service {service} --scheduler rr
        for server in {servers}; do
            ipvsadm --add-server --tcp-service {service} --real-server $server:80 --masquerading
        done
        echo configured; exec sleep 1d",
        service = format_args!("{}:80", Network::SERVER),
        servers = BACKENDS.join(" "),
    );
    container
        .annotation("io.runxc.kernel", "ipvs")
        .capability("CAP_NET_ADMIN")
        .capability("CAP_NET_RAW")
        .set("/linux/sysctl/net.ipv4.ip_forward", "1")
        .sh(&script)
}

/// It passes bytes on without reading them, as IPVS does.
fn with_haproxy(container: Container) -> Container {
    let mut settings = "global\nmaxconn 256\nlisten web\nbind :80\nmode tcp\nbalance roundrobin\n\
        timeout connect 60s\ntimeout client 60s\ntimeout server 60s\n"
        .to_owned();
    settings.extend(BACKENDS.map(|address| format!("server {address} {address}:80\n")));
    container.rootfs.write("/etc/haproxy.cfg", settings);
    container.sh("echo configured; exec haproxy -f /etc/haproxy.cfg")
}
