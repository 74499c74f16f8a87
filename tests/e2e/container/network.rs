//! The container has the network of its namespace.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use runxc_tests::{
    Container, Network, Output, Podman, Run, Runtime, TIME_LIMIT, Value, json, on_both, sh,
    unique_name, wait_until,
};

use super::{busybox, idle};

on_both!(
    the_namespace_is_mirrored_and_followed,
    #[ignore = "long"]
    podman_connects_and_disconnects_networks,
    #[ignore = "long"]
    a_rootless_engine_can_connect_from_inside_the_namespace,
);

/// Runs `ip` commands, one a line, in the container's namespace.
fn configure(network: &Network, commands: &str) {
    let mut ip = sh(r#"nsenter --net="$1" ip -batch -"#);
    ip.arg(network.server_namespace())
        .run_with_input(commands)
        .ok();
}

const DESCRIBE: &str = "exec ip -json -batch - <<END
address
route show table all
neighbour show nud permanent
END";

/// The facts in `DESCRIBE`'s output that host and guest should agree on.
fn facts(output: &Output) -> BTreeSet<String> {
    let parse = |line| serde_json::from_str::<Vec<Value>>(line).unwrap();
    let [links, routes, neighbours] =
        <[_; 3]>::try_from(output.ok().lines().map(parse).collect::<Vec<_>>()).unwrap();
    let mut facts = BTreeSet::new();
    for link in links {
        let name = &link["ifname"];
        facts.insert(format!("{name} {} {}", link["address"], link["mtu"]));
        for address in link["addr_info"].as_array().unwrap() {
            facts.insert(format!(
                "{name} {}/{}",
                address["local"], address["prefixlen"]
            ));
        }
    }
    let routes = routes.iter().filter(|route| route["table"] != "local");
    facts.extend(routes.chain(&neighbours).map(Value::to_string));
    facts.retain(|fact| !fact.contains("runxc"));
    facts
}

fn the_namespace_is_mirrored_and_followed(runtime: Runtime) {
    let network = Network::create();
    let peer = "link set eth0 mtu 1400\naddress add fd00::1/64 dev eth0 nodad\n";
    network
        .client("ip")
        .args(["-batch", "-"])
        .run_with_input(peer)
        .ok();
    configure(
        &network,
        "link set eth0 mtu 1400
        address add 10.0.0.3/24 dev eth0
        address add fd00::2/64 dev eth0 nodad
        address add 10.9.0.2/24 dev eth0
        route del 10.9.0.0/24 dev eth0
        address add 10.10.0.2/24 dev eth0 noprefixroute
        route add 10.10.0.0/24 dev eth0 proto kernel src 10.10.0.2 metric 100
        route add 10.11.0.0/16 via 10.10.0.1
        route add 169.254.1.1 dev eth0
        route add default via 169.254.1.1
        route add 10.1.0.0/16 via 10.0.0.1 mtu 1300 metric 5 src 10.0.0.3
        route add 10.2.0.0/16 via 10.8.0.1 dev eth0 onlink
        route add 10.3.0.0/16 nexthop via 10.0.0.1 weight 2 nexthop via 10.0.0.9
        route add 10.4.0.0/16 via inet6 fd00::1
        route add blackhole 10.5.0.0/16
        route add 10.6.0.0/16 dev eth0 table 7
        route add default via fd00::1
        route add unreachable fd01::/64
        neighbour add 169.254.1.1 lladdr ee:ee:ee:ee:ee:ee dev eth0\n",
    );
    let container = Container::system().runtime(runtime);
    let (container, _running) = idle(container.namespace("network", network.server_namespace()));
    let converge = || {
        let mut outside = sh(r#"nsenter --net="$1" sh -c "$2""#);
        outside.arg(network.server_namespace()).arg(DESCRIBE);
        let start = std::time::Instant::now();
        loop {
            let (inside, outside) = (facts(&container.exec(DESCRIBE)), facts(&outside.run()));
            if inside == outside || start.elapsed() > TIME_LIMIT / 4 {
                break assert_eq!(inside, outside);
            }
        }
    };
    converge();

    let client = network.as_client(|| UdpSocket::bind("[::]:7").unwrap());
    client.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let receive = || {
        client
            .recv_from(&mut [0; 4096])
            .map(|(len, from)| (len, from.ip().to_canonical().to_string()))
            .unwrap()
    };
    let send = |to| format!("bash -c 'dd if=/dev/zero bs=3000 count=1 >/dev/udp/{to}/7'");
    container.exec(&send("10.0.0.1")).ok();
    assert_eq!(receive(), (3000, "10.0.0.2".into()));
    container.exec(&send("fd00::1")).ok();
    assert_eq!(receive(), (3000, "fd00::2".into()));

    // An interface arrives, and the first one goes.
    let late = format!(
        "link add late type veth peer net1 netns {}\naddress add 10.7.0.1/24 dev late\nlink set late up\n",
        network.server_namespace().display()
    );
    network
        .client("ip")
        .args(["-batch", "-"])
        .run_with_input(late)
        .ok();
    configure(
        &network,
        "address add 10.7.0.2/24 dev net1\nlink set net1 up\nroute add 10.7.1.0/24 dev net1 table 7\nlink del eth0\n",
    );
    converge();
    container.exec(&send("10.7.0.1")).ok();
    assert_eq!(receive(), (3000, "10.7.0.2".into()));
}

fn podman_connects_and_disconnects_networks(runtime: Runtime) {
    let (podman, name) = (Podman(runtime), unique_name());
    // The runs on the two runtimes may overlap.
    let subnet = format!("10.213.{}.", runtime as u8);
    let create = [
        "network",
        "create",
        &format!("--subnet={subnet}0/24"),
        &name,
    ];
    podman.command(&create).run().ok();
    let container = podman.detach(&[
        "--network=bridge",
        "--cap-add=NET_RAW",
        "busybox",
        "sleep",
        "9999",
    ]);
    let addresses = || container.exec("ip -4 -o address").ok();
    container.command(&["network", "connect", &name]).run().ok();
    wait_until("eth1", || {
        addresses().contains(&format!("eth1    inet {subnet}"))
    });
    container.exec(&format!("ping -c 1 -W 60 {subnet}1")).ok();
    container
        .command(&["network", "disconnect", &name])
        .run()
        .ok();
    wait_until("eth1 to go", || !addresses().contains("eth1"));
    assert!(addresses().contains("eth0"));
    podman.command(&["network", "rm", &name]).run().ok();
}

/// That is how rootlessport and pasta publish a port.
fn a_rootless_engine_can_connect_from_inside_the_namespace(runtime: Runtime) {
    let mapping = json!([{"containerID": 0, "hostID": 0, "size": 65536}]);
    let container = busybox(runtime)
        .push("/linux/namespaces", json!({"type": "user"}))
        .set("/linux/uidMappings", mapping.clone())
        .set("/linux/gidMappings", mapping)
        .sh("seq 50000 >/tmp/page; httpd -h /tmp; echo ready; exec sleep 9999");
    let running = container.create();
    let inside = |script: &str| {
        let mut nsenter = sh(r#"nsenter --net --target="$1" sh -ec "$2""#);
        nsenter
            .arg(container.state()["pid"].to_string())
            .arg(script)
            .run()
            .ok()
    };
    inside(
        "ip link set lo up; ip tuntap add tap0 mode tap
        ip address add 10.0.2.100/24 dev tap0; ip link set tap0 up
        ip address add 2001:db8::100/64 dev tap0 nodad",
    );
    container.command(&["start"]).run().ok();
    wait_until("the server", || running.stdout().contains("ready"));
    for address in ["10.0.2.100", "127.0.0.1", "[::1]", "[2001:db8::100]"] {
        let fetch = format!("busybox wget -q -O - http://{address}/page | wc -l");
        assert_eq!(inside(&fetch), "50000", "{address}");
    }
}
