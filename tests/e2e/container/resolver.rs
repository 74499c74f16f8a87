//! Docker's resolver, which listens on 127.0.0.11 of the container's namespace. These tests stand in
//! for it, and for the server that it asks in turn.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::thread;

use runxc_tests::{Network, Runtime, TIME_LIMIT, on_both};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::busybox;

on_both!(queries_reach_the_resolver_and_it_reaches_its_upstream);

/// The answer to a query of one question, with an address.
fn answer(query: &[u8], address: [u8; 4]) -> Vec<u8> {
    let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4];
    [&header, &query[12..], &record, &address].concat()
}

fn receive(socket: &UdpSocket) -> (Vec<u8>, std::net::SocketAddr) {
    let mut buffer = [0; 512];
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let (len, from) = socket.recv_from(&mut buffer).unwrap();
    (buffer[..len].to_vec(), from)
}

fn queries_reach_the_resolver_and_it_reaches_its_upstream(runtime: Runtime) {
    let network = Network::create();
    let upstream = network.as_client(|| UdpSocket::bind((Network::CLIENT, 53)).unwrap());
    thread::spawn(move || {
        let (query, from) = receive(&upstream);
        upstream
            .send_to(&answer(&query, [10, 0, 0, 99]), from)
            .unwrap();
    });

    let namespace = File::open(network.server_namespace()).unwrap();
    let (bound, is_bound) = std::sync::mpsc::channel();
    thread::spawn(move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        let udp = UdpSocket::bind("127.0.0.11:53").unwrap();
        let tcp = TcpListener::bind("127.0.0.11:53").unwrap();
        bound.send(()).unwrap();

        let (query, client) = receive(&udp);
        let forward = UdpSocket::bind("0.0.0.0:0").unwrap();
        forward.send_to(&query, (Network::CLIENT, 53)).unwrap();
        udp.send_to(&receive(&forward).0, client).unwrap();

        let (mut stream, mut query) = (tcp.accept().unwrap().0, [0; 5]);
        stream.read_exact(&mut query).unwrap();
        stream.write_all(&query.to_ascii_uppercase()).unwrap();
    });
    is_bound.recv().unwrap();

    let container = busybox(runtime).namespace("network", network.server_namespace());
    let container = container.sh(
        r#"nslookup -type=a -timeout=60 -retry=1 peer | grep 'Address: 10'
        printf '\0\3tcp' | nc 127.0.0.11 53 | tail -c 3"#,
    );
    container
        .rootfs
        .write("/etc/resolv.conf", "nameserver 127.0.0.11\n");
    assert_eq!(container.run().ok(), "Address: 10.0.0.99\nTCP");
}
