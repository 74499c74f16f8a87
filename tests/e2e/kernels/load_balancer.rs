//! A container balances load in its own kernel, which the host's could not do for it.

use std::path::Path;

use runxc_tests::workloads::{Balancer, Cluster};
use runxc_tests::{Container, Network, Run};

#[test]
#[ignore = "long"]
fn ipvs_spreads_requests_over_three_servers() {
    let has_ipvs = || Path::new("/proc/net/ip_vs").exists();
    let host_had_it = has_ipvs();
    let cluster = Cluster::start();
    let _balancer = cluster.balance(Balancer::Ipvs);

    let fetch = |_| {
        let url = format!("http://{}/name", Network::SERVER);
        cluster
            .network
            .client("busybox")
            .args(["wget", "-Y", "off", "-qO-", &url])
            .run()
            .ok()
    };
    let mut answers: Vec<_> = (0..9).map(fetch).collect();
    answers.sort();
    assert_eq!(answers, ["1", "1", "1", "2", "2", "2", "3", "3", "3"]);
    assert_eq!(has_ipvs(), host_had_it);

    let plain = Container::busybox().sh("test ! -e /proc/net/ip_vs");
    plain.run().ok();
}
