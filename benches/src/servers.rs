//! Servers under their usual load generators, and bulk TCP. The client's cost is included.

use runxc_tests::workloads::{MEMCACHED, NGINX, REDIS, Service};
use runxc_tests::{Container, Network, Run};

use crate::contender::{Contender, with_netstack};
use crate::meter::{self, Cost};
use crate::selection::Selection;
use crate::table::Table;

const REQUESTS: u64 = 10_000;
/// Enough to open every connection.
const FEW_REQUESTS: u64 = 640;
const TCP_KIB: u64 = 32 * 1024;
const TCP_ROW: &str = "TCP into the container, per KiB";
const RUNSC_HOST: &str = "runsc-hostnet";

/// Loads a server from 64 connections, and returns the number of requests that it answered.
#[derive(Clone, Copy)]
enum Generator {
    Timed(fn(&Network) -> f64),
    /// Its start is left out. That of memcaslap costs more than 10,000 requests.
    Counted(fn(&Network, u64) -> f64),
}

impl Generator {
    fn measure(self, rounds: usize, network: &Network) -> Vec<Cost> {
        match self {
            Self::Timed(load) => meter::per_operation(rounds, || load(network)),
            Self::Counted(load) => {
                let counts = [FEW_REQUESTS, meter::scaled(REQUESTS)];
                meter::per_further_operation(rounds, counts, |count| load(network, count))
            }
        }
    }
}

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut results = Results {
        costs: Table::new(format!("{} per request", meter::unit())),
        exits: Table::new("VM exits per request"),
    };
    let loads: [(&'static Service, Generator); 3] = [
        (&NGINX, Generator::Timed(wrk)),
        (&REDIS, Generator::Counted(redis_benchmark)),
        (&MEMCACHED, Generator::Counted(memcaslap)),
    ];
    for column in selection.contenders.iter().flat_map(Column::all_of) {
        for (service, generator) in loads {
            if selection.wants(service.name) {
                selection.attempt(&format!("{} on {}", service.name, column.name), || {
                    let server = service.start(column.container());
                    let costs = generator.measure(column.rounds(), &server.network);
                    results.add(service.name, &column, costs);
                });
            }
        }
        // iperf3 loses its control connection to a server under Debian 12's runsc.
        if selection.wants(TCP_ROW) && column.name != RUNSC_HOST {
            selection.attempt(&format!("TCP on {}", column.name), || {
                let network = Network::create();
                let container = column.container();
                let container = container.namespace("network", network.server_namespace());
                let container = container.args(&["iperf3", "--server", "--forceflush"]);
                let mut server = container.spawn();
                let mut runs = 1..;
                let costs = meter::per_operation(column.rounds(), || {
                    server.wait_for(&format!("(test #{})", runs.next().unwrap()));
                    iperf(&network)
                });
                results.add(TCP_ROW, &column, costs);
            });
        }
    }
    vec![results.costs, results.exits]
}

struct Column {
    name: &'static str,
    contender: Contender,
}

impl Column {
    /// runsc is measured on its own network stack, which is its default, and on the host's.
    fn all_of(&contender: &Contender) -> impl Iterator<Item = Self> {
        let second = (contender == Contender::Runsc).then_some(RUNSC_HOST);
        let names = [contender.name()].into_iter().chain(second);
        names.map(move |name| Self { name, contender })
    }

    fn rounds(&self) -> usize {
        match self.contender {
            Contender::Runsc => meter::rounds_of_long_work(),
            _ => meter::rounds(),
        }
    }

    fn container(&self) -> Container {
        let container = self.contender.runs(Container::system());
        match self.name == Contender::Runsc.name() {
            true => with_netstack(container),
            false => container,
        }
    }
}

struct Results {
    costs: Table,
    exits: Table,
}

impl Results {
    fn add(&mut self, row: &str, column: &Column, costs: Vec<Cost>) {
        for cost in costs {
            self.costs.add(row, column.name, cost.amount);
            if let Some(exits) = cost.exits.filter(|_| column.contender.is_runxc()) {
                self.exits.add(row, column.name, exits);
            }
        }
    }
}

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

fn redis_benchmark(network: &Network, requests: u64) -> f64 {
    let each = requests / 2;
    let mut client = network.client("redis-benchmark");
    client.args(["-h", Network::SERVER, "-c", "64", "-q", "-t", "set,get"]);
    client.args(["-n", &each.to_string()]).run().ok();
    2.0 * each as f64
}

fn memcaslap(network: &Network, requests: u64) -> f64 {
    let mut client = network.client("memcaslap");
    client.args(["--threads=1", "--concurrency=64", "--win_size=1k"]);
    client.arg(format!("--servers={}:{}", Network::SERVER, MEMCACHED.port));
    client.arg(format!("--execute_number={requests}"));
    let report = client.arg("--fixed_size=100").run().ok();
    let count = |name| meter::number(&report, name).expect(&report);
    assert!(!report.contains("ERROR"), "{report}");
    count("cmd_get") + count("cmd_set")
}

fn iperf(network: &Network) -> f64 {
    let mut client = network.client("iperf3");
    client.args(["--json", "--client", Network::SERVER, "--bytes"]);
    let size = format!("{}K", meter::scaled(TCP_KIB));
    let report = client.arg(size).run().json();
    let received = report["end"]["sum_received"]["bytes"].as_f64();
    received.unwrap_or_else(|| panic!("iperf3: {}", report["error"])) / 1024.0
}
