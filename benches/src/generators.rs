//! Load generators. Each opens 64 connections, but for iperf3, and returns how much it got done.

use runxc_tests::workloads::{MEMCACHED, Server};
use runxc_tests::{Network, Run};

use crate::meter;

const TCP_KIB: u64 = 32 * 1024;

pub fn wrk(network: &Network) -> f64 {
    let mut wrk = network.client("wrk");
    wrk.args(["--threads=1", "--connections=64", "--timeout=60"]);
    wrk.arg(format!("--duration={}", meter::scaled(1)));
    let report = wrk.arg(format!("http://{}/0", Network::SERVER)).run().ok();
    let is_clean = !report.contains("Non-2xx") && !report.contains("Socket errors");
    let total = report.lines().find(|line| line.contains(" requests in "));
    let total = total.and_then(|line| meter::number(line, ""));
    total.filter(|_| is_clean).expect(&report)
}

fn redis_command(host: &str, requests: u64) -> String {
    format!(
        "redis-benchmark -h {host} -c 64 -q -t set,get -n {}",
        requests / 2
    )
}

pub fn redis_benchmark(server: &Server, requests: u64) -> f64 {
    let command = redis_command(Network::SERVER, requests);
    server
        .network
        .client("sh")
        .args(["-c", &command])
        .run()
        .ok();
    requests as f64
}

pub fn redis_benchmark_inside(server: &Server, requests: u64) -> f64 {
    let command = redis_command("127.0.0.1", requests);
    server.container.exec(&command).ok();
    requests as f64
}

/// Reads the row that the server's first request wrote.
pub fn pgbench(server: &Server, requests: u64) -> f64 {
    let command = format!(
        "echo 'SELECT body FROM item WHERE id = 0' | pgbench --host={} --username=test \
         --no-vacuum --protocol=prepared --client=64 --transactions={} --file=- postgres",
        Network::SERVER,
        requests / 64
    );
    let report = server
        .network
        .client("sh")
        .args(["-c", &command])
        .run()
        .ok();
    let done = report.replace('/', " ");
    meter::number(&done, "number of transactions actually processed").expect(&report)
}

pub fn memcaslap(server: &Server, requests: u64) -> f64 {
    let mut client = server.network.client("memcaslap");
    client.args(["--threads=1", "--concurrency=64", "--win_size=1k"]);
    client.arg(format!("--servers={}:{}", Network::SERVER, MEMCACHED.port));
    client.arg(format!("--execute_number={requests}"));
    let report = client.arg("--fixed_size=100").run().ok();
    let count = |name| meter::number(&report, name).expect(&report);
    assert!(!report.contains("ERROR"), "{report}");
    count("cmd_get") + count("cmd_set")
}

pub fn iperf(network: &Network, options: &[&str]) -> f64 {
    let mut client = network.client("iperf3");
    client.args(["--json", "--client", Network::SERVER, "--bytes"]);
    let size = format!("{}K", meter::scaled(TCP_KIB));
    let report = client.arg(size).args(options).run().json();
    let received = report["end"]["sum_received"]["bytes"].as_f64();
    received.unwrap_or_else(|| panic!("iperf3: {}", report["error"])) / 1024.0
}
