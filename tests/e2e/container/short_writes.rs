//! Short TCP segments cost few frames and interrupts, and arrive as they were written.

use std::net::TcpStream;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, Network, Run, Running, sh};

fn serve(network: &Network) -> (Container, Running) {
    // On one CPU with the monitor, the guest has written more by the time that a frame is taken.
    let container = Container::busybox()
        .set("/linux/resources/cpu/cpus", "0")
        .namespace("network", network.server_namespace())
        .program(&["short_writes"]);
    let mut running = container.spawn();
    running.wait_for("ready");
    (container, running)
}

fn fetch(server: &mut Connection, count: usize) {
    server.send(&format!("{count}\n")).unwrap();
    for number in 0..count {
        let dots = ".".repeat(number % 7 * number % 900);
        assert_eq!(server.line().unwrap(), format!("{dots}{number}"));
    }
}

fn number(container: &Container, script: &str) -> u64 {
    container.exec(script).ok().parse().unwrap()
}

#[test]
fn those_that_wait_together_are_one_frame_that_a_card_can_split_again() {
    let network = Network::create();
    let beside_server = |script: &str| {
        let mut command = sh(r#"nsenter --net="$1" sh -ec "$2""#);
        command
            .arg(network.server_namespace())
            .arg(script)
            .run()
            .ok()
    };
    // The host's kernel then does a card's work, and the client's checks it.
    beside_server("ethtool -K eth0 tx off; ip address add fd00::2/64 dev eth0 nodad");
    // The client's link carries less than the container's, and drops what is too long.
    let link = "link set eth0 mtu 1280\naddress add fd00::1/64 dev eth0 nodad\n";
    let mut ip = network.client("ip");
    ip.args(["-batch", "-"]).run_with_input(link).ok();
    let (container, _running) = serve(&network);
    let sent = || number(&container, "cat /sys/class/net/eth0/statistics/tx_packets");
    let taken = || -> u64 {
        let frames = beside_server("awk '/runxc/ { sum += $3 } END { print sum }' /proc/net/dev");
        frames.parse().unwrap()
    };
    for address in [Network::SERVER, "fd00::2"] {
        let stream = network.as_client(|| TcpStream::connect((address, 7000)));
        let mut server = Connection::over(stream.unwrap()).unwrap();
        let before = (sent(), taken());
        (0..20).for_each(|_| fetch(&mut server, 300));
        let (taken, sent) = (taken() - before.1, sent() - before.0);
        assert!(taken < sent * 9 / 10, "{address}: {taken} of {sent}");
    }
    // Retransmission would hide these.
    let mut dropped = network.client("awk");
    dropped.args(["/eth0/ { print $5 }", "/proc/net/dev"]);
    assert_eq!(dropped.run().ok(), "0");
    let mut nstat = network.client("nstat");
    nstat.args(["-as", "*CsumErrors", "*InHdrErrors", "*InTruncatedPkts"]);
    assert_eq!(nstat.run().ok(), "#kernel");
}

#[test]
fn only_a_frame_that_arrives_is_an_interrupt() {
    let network = Network::create();
    let (container, _running) = serve(&network);
    let counts = || {
        let interrupts = "awk '$1 == \"5:\" { print $2 }' /proc/interrupts";
        let frames = "cat /sys/class/net/eth0/statistics/rx_packets";
        [interrupts, frames].map(|script| number(&container, script))
    };
    let mut server = Connection::tcp(&network, 7000).unwrap();
    let before = counts();
    (0..200).for_each(|_| fetch(&mut server, 1));
    let after = counts();
    let [interrupts, frames] = [0, 1].map(|index| after[index] - before[index]);
    let expected = 1..frames + 50;
    assert!(expected.contains(&interrupts), "{interrupts} for {frames}");
}
