//! What a container sends just before it ends still arrives.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::thread::{available_parallelism, sleep};
use std::time::Duration;

use runxc_tests::{
    Container, HeldThread, Network, Running, Runtime, TIME_LIMIT, on_both, skip, thread_of,
};
use rustix::net::sockopt::set_socket_recv_buffer_size;

on_both!(
    a_slow_peer_gets_all_that_was_written_to_a_connection,
    a_peer_that_reads_nothing_does_not_keep_the_container_alive,
);

/// The guest's socket takes it at once, and the peer's does not.
const LENGTH: usize = 16_000;
/// Enough for a VM that waits for nothing to end.
const MOMENT: Duration = Duration::from_millis(300);

fn on(network: &Network) -> Container {
    Container::system().namespace("network", network.server_namespace())
}

/// Returns once the container has closed the connection, and has nothing more to do.
fn upload(runtime: Runtime, network: &Network) -> (Container, Running, TcpStream) {
    let listener = network.as_client(|| TcpListener::bind((Network::CLIENT, 7)).unwrap());
    set_socket_recv_buffer_size(&listener, 2048).unwrap();
    let client = Network::CLIENT;
    let script = format!("head -c {LENGTH} /dev/zero >/dev/tcp/{client}/7; echo sent");
    let container = on(network).runtime(runtime).args(&["bash", "-ec", &script]);
    let mut running = container.spawn();
    running.wait_for("sent");
    (container, running, listener.accept().unwrap().0)
}

fn a_slow_peer_gets_all_that_was_written_to_a_connection(runtime: Runtime) {
    let network = Network::create();
    let (_container, mut running, mut stream) = upload(runtime, &network);
    sleep(MOMENT);
    stream.set_read_timeout(Some(TIME_LIMIT / 8)).unwrap();
    assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), LENGTH);
    running.wait().ok();
}

fn a_peer_that_reads_nothing_does_not_keep_the_container_alive(runtime: Runtime) {
    let network = Network::create();
    let (_container, mut running, _stream) = upload(runtime, &network);
    running.wait().ok();
}

#[test]
fn the_exit_status_does_not_overtake_a_datagram_on_another_queue() {
    if available_parallelism().unwrap().get() < 2 {
        skip!("the host has one CPU");
    }
    let network = Network::create();
    let client = network.as_client(|| UdpSocket::bind((Network::CLIENT, 7)).unwrap());
    client.set_read_timeout(Some(TIME_LIMIT / 8)).unwrap();
    // The first waits for ARP, so either vCPU may send it, and its socket then keeps that queue.
    let script = format!(
        "to=/dev/udp/{}/7; echo >$to; read -r; echo last >$to; echo sent",
        Network::CLIENT
    );
    let container = on(&network).cpus(2);
    let container = container.args(&["taskset", "-c", "1", "bash", "-ec", &script]);
    let mut running = container.spawn();
    assert_eq!(client.recv(&mut [0; 8]).unwrap(), 1);

    let monitor = container.helper("runxc:monitor").unwrap();
    let held = HeldThread::new(thread_of(monitor, "net-queue1"));
    running.take_stdin().write_all(b"\n").unwrap();
    running.wait_for("sent");
    sleep(MOMENT);
    drop(held);
    assert_eq!(client.recv(&mut [0; 8]).unwrap(), 5);
    running.wait().ok();
}
