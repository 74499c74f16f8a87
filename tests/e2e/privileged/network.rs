//! Firewalls and tunnels, which need only `CAP_NET_ADMIN`.

use runxc_tests::wait_until;

use super::{PODMAN, with_programs};

const NET_ADMIN: &str = "--cap-add=NET_ADMIN,NET_RAW";

#[test]
fn each_front_end_of_netfilter_redirects_a_port() {
    let script = "mkdir -p /www /run && echo served >/www/index.html
        /bin/busybox httpd -p 80 -h /www
        nft 'add table inet own; add chain inet own out { type nat hook output priority 0; }
             add rule inet own out tcp dport 81 redirect to 80'
        iptables-nft -t nat -A OUTPUT -p tcp --dport 82 -j REDIRECT --to-ports 80
        iptables-legacy -t nat -A OUTPUT -p tcp --dport 83 -j REDIRECT --to-ports 80
        for port in 81 82 83 84; do
            /bin/busybox wget -qO- 127.0.0.1:$port || echo refused
        done";
    let output = PODMAN.run(&with_programs(&[NET_ADMIN], script));
    assert_eq!(output.ok(), "served\nserved\nserved\nrefused");
}

#[test]
#[ignore = "long"]
fn wireguard_joins_two_containers() {
    let start = |address: &str| {
        let script = format!(
            "ip link add wg0 type wireguard && wg genkey >/key
            wg set wg0 listen-port 51820 private-key /key
            ip address add {address}/24 dev wg0 && ip link set wg0 up && exec sleep 999"
        );
        PODMAN.detach(&with_programs(&[NET_ADMIN, "--network=bridge"], &script))
    };
    let ends = ["10.77.0.1", "10.77.0.2"].map(start);
    for (end, peer) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
        wait_until("the tunnel is up", || {
            peer.exec("ip link show wg0 | grep UP").status == 0
        });
        let key = peer.exec("wg show wg0 public-key").ok();
        let address = peer.inspect("{{.NetworkSettings.IPAddress}}");
        let set =
            format!("wg set wg0 peer {key} endpoint {address}:51820 allowed-ips 10.77.0.0/24");
        wait_until("the peer is set", || end.exec(&set).status == 0);
    }
    ends[0].exec("/bin/busybox ping -c 1 -W 60 10.77.0.2").ok();
}
