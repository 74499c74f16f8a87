//! A guest that drives its network device itself can send only in its own name.

use std::net::UdpSocket;

use runxc_tests::{Container, Network, TIME_LIMIT};

/// The words of the datagrams that reach the other end of the container's link.
fn arrivals(container: Container) -> Vec<String> {
    let network = Network::create();
    let socket = network.as_client(|| UdpSocket::bind((Network::CLIENT, 7000)).unwrap());
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let container = container.namespace("network", network.server_namespace());
    let container = container.program(&["boundary_frames"]);
    let running = container.spawn();
    let mut words = Vec::new();
    while words.last().is_none_or(|word| word != "last") {
        let mut word = [0; 8];
        assert!(
            socket.recv(&mut word).is_ok(),
            "got only {words:?}: {}",
            running.stderr()
        );
        words.push(String::from_utf8_lossy(&word).replace('\0', ""));
    }
    words
}

#[test]
fn forged_sources_pass_only_with_cap_net_raw() {
    assert_eq!(arrivals(Container::busybox()), ["first", "last"]);
    let privileged = Container::busybox().capability("CAP_NET_RAW");
    assert_eq!(arrivals(privileged), ["first", "ip", "mac", "last"]);
}
