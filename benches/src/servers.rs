//! Servers under their usual load generators, and bulk TCP. The client's cost is included.

use runxc_tests::workloads::{MEMCACHED, NGINX, NODE, POSTGRESQL, REDIS, Server, Service};
use runxc_tests::{Container, Network};

use crate::contender::{Contender, with_netstack};
use crate::cycles::Model;
use crate::generators;
use crate::meter::{self, Cost};
use crate::selection::Selection;
use crate::table::Table;

/// Enough to open every connection.
const FEW_REQUESTS: u64 = 640;
const LONE_REQUESTS: u64 = 300;
const RUNSC_HOST: &str = "runsc-hostnet";

/// Loads a server from 64 connections, and returns the number of requests that it answered.
#[derive(Clone, Copy)]
pub enum Generator {
    /// With how many more runs it takes to warm the server up.
    Timed(fn(&Network) -> f64, usize),
    /// With how many requests. Its start is left out: that of memcaslap costs more than they do.
    Counted(fn(&Server, u64) -> f64, u64),
}
use Generator::*;

impl Generator {
    /// Returns the number of requests.
    pub fn run(self, server: &Server) -> f64 {
        match self {
            Timed(load, _) => load(&server.network),
            Counted(load, requests) => load(server, meter::scaled(requests)),
        }
    }

    /// The same for the short run that shows what its start costs, if it has one.
    pub fn only_start(self, server: &Server) -> f64 {
        match self {
            Timed(..) => 0.0,
            Counted(load, _) => load(server, FEW_REQUESTS),
        }
    }

    fn measure(self, rounds: usize, server: &Server) -> Vec<Cost> {
        match self {
            Timed(load, warm_ups) => {
                (0..warm_ups).for_each(|_| _ = load(&server.network));
                meter::per_operation(rounds, || load(&server.network))
            }
            Counted(load, requests) => {
                let counts = [FEW_REQUESTS, meter::scaled(requests)];
                meter::per_further_operation(rounds, counts, |count| load(server, count))
            }
        }
    }
}

pub const LOADS: [(&Service, Generator); 5] = [
    (&NGINX, Timed(generators::wrk, 0)),
    (&REDIS, Counted(generators::redis_benchmark, 10_000)),
    (&MEMCACHED, Counted(generators::memcaslap, 10_000)),
    (&POSTGRESQL, Counted(generators::pgbench, 19_200)),
    (&NODE, Timed(generators::wrk, 4)),
];

const INSIDE: &str = "redis and its client in one container";

const TRANSFERS: [(&str, &[&str]); 2] = [
    ("TCP into the container, per KiB", &[]),
    ("TCP out of the container, per KiB", &["--reverse"]),
];

pub fn run(selection: &Selection) -> Vec<Table> {
    let unit = meter::unit();
    let mut results = Results {
        costs: Table::new(format!("{unit} per request")),
        servers: Table::new(format!("{unit} per request, without the client")),
        latencies: Table::new(format!("{unit} until a lone request is answered")),
        exits: Table::new("VM exits per request"),
        model: Model::new("request"),
    };
    for column in selection.contenders.iter().flat_map(Column::all_of) {
        let mut attempt = |row: &str, measure: &dyn Fn(&mut Results)| {
            if selection.wants(row) {
                selection.attempt(&format!("{row} on {}", column.name), || {
                    measure(&mut results)
                });
            }
        };
        for (service, generator) in LOADS {
            attempt(service.name, &|results| {
                let mut server = service.start(column.container());
                let costs = generator.measure(column.rounds(), &server);
                results.add(service.name, &column, costs);
                results.add_latencies(service.name, &column, &mut server);
            });
        }
        attempt(INSIDE, &|results| {
            let generator = Counted(generators::redis_benchmark_inside, 10_000);
            let mut costs = generator.measure(column.rounds(), &REDIS.start(column.container()));
            // Whether the client is a child of ours depends on the runtime.
            costs
                .iter_mut()
                .for_each(|cost| cost.without_children = None);
            results.add(INSIDE, &column, costs);
        });
        // iperf3 loses its control connection to a server under Debian 12's runsc.
        for (row, options) in TRANSFERS.into_iter().filter(|_| column.name != RUNSC_HOST) {
            attempt(row, &|results| {
                results.add(row, &column, transfer(&column, options));
            });
        }
    }
    let counted = [
        results.costs,
        results.servers,
        results.latencies,
        results.exits,
    ];
    Vec::from_iter(counted.into_iter().chain(results.model.tables()))
}

fn transfer(column: &Column, options: &[&str]) -> Vec<Cost> {
    let network = Network::create();
    let container = column.container();
    let container = container.namespace("network", network.server_namespace());
    let container = container.args(&["iperf3", "--server", "--forceflush"]);
    let mut server = container.spawn();
    let mut runs = 1..;
    meter::per_operation(column.rounds(), || {
        server.wait_for(&format!("(test #{})", runs.next().unwrap()));
        generators::iperf(&network, options)
    })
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
        let container = self.contender.runs(Container::system().cpus(1));
        match self.name == Contender::Runsc.name() {
            true => with_netstack(container),
            false => container,
        }
    }
}

struct Results {
    costs: Table,
    servers: Table,
    latencies: Table,
    exits: Table,
    model: Model,
}

impl Results {
    fn add(&mut self, row: &str, column: &Column, costs: Vec<Cost>) {
        for cost in costs {
            self.costs.add(row, column.name, cost.amount);
            self.model.add(row, column.name, cost.amount, cost.events);
            if let Some(amount) = cost.without_children {
                self.servers.add(row, column.name, amount);
            }
            if let Some(exits) = cost.exits.filter(|_| column.contender.is_runxc()) {
                self.exits.add(row, column.name, exits);
            }
        }
    }

    fn add_latencies(&mut self, row: &str, column: &Column, server: &mut Server) {
        let mut clients = server.connect(1);
        server.time(&mut clients, LONE_REQUESTS / 10);
        let mut times = server.time(&mut clients, meter::scaled(LONE_REQUESTS));
        times.sort();
        for percentile in [50, 99] {
            let time = times[times.len() * percentile / 100].as_nanos() as f64;
            (self.latencies).add(&format!("{row}, p{percentile}"), column.name, time);
        }
    }
}
