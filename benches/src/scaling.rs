//! Servers with one CPU and with two.
//!
//! Instructions are counted on one CPU, where nothing runs side by side. A server with a CPU for
//! each thread can answer no faster than its busiest thread, so that one's share is reported too.

use std::collections::BTreeMap;
use std::fs;
use std::thread::available_parallelism;

use runxc_tests::Container;
use runxc_tests::workloads::{MEMCACHED, NGINX, POSTGRESQL, Server, Service};

use crate::contender::Contender;
use crate::selection::Selection;
use crate::table::Table;
use crate::{generators, meter};

type Load = fn(&Server) -> f64;

/// Each has at least two workers.
const LOADS: [(&Service, Load); 3] = [
    (&NGINX, |server| generators::wrk(&server.network)),
    (&MEMCACHED, |server| {
        generators::memcaslap(server, meter::scaled(10_000))
    }),
    (&POSTGRESQL, |server| {
        generators::pgbench(server, meter::scaled(19_200))
    }),
];

pub fn run(selection: &Selection) -> Vec<Table> {
    if available_parallelism().is_ok_and(|cpus| cpus.get() < 2) {
        eprintln!("bench: scaling is left out of this run, as it needs two CPUs");
        return Vec::new();
    }
    let unit = meter::unit();
    let mut costs = Table::new(format!("{unit} per request, with the client's start"));
    let mut threads = Table::new(format!(
        "{unit} per request in each of the monitor's threads"
    ));
    let mut contenders = selection.contenders.clone();
    contenders.retain(|contender| matches!(contender, Contender::Ring0 | Contender::Runc));
    for (service, load) in LOADS.iter().filter(|it| selection.wants(it.0.name)) {
        for (contender, cpus) in contenders.iter().flat_map(|&it| [(it, 1), (it, 2)]) {
            let row = format!("{} with {cpus}", service.name);
            selection.attempt(&format!("{row} on {}", contender.name()), || {
                let server = service.start(contender.runs(Container::system().cpus(cpus)));
                let _one_cpu = meter::counts_instructions().then(SecondCpu::stop);
                let mut rounds = Vec::new();
                let measured = meter::per_operation(meter::rounds(), || {
                    let before = thread_times(&server);
                    let requests = load(&server);
                    rounds.push((before, thread_times(&server), requests));
                    requests
                });
                // The first round only warmed the server up.
                for (cost, (before, after, requests)) in measured.iter().zip(&rounds[1..]) {
                    costs.add(&row, contender.name(), cost.amount);
                    for (name, time) in after {
                        threads.add(&row, name, (time - before[name]) / requests);
                    }
                }
            });
        }
    }
    vec![costs, threads]
}

/// The CPU time of the vCPUs, and of the threads that move packets.
fn thread_times(server: &Server) -> BTreeMap<String, f64> {
    let Some(monitor) = server.container.helper("runxc:monitor") else {
        return BTreeMap::new();
    };
    let threads = fs::read_dir(format!("/proc/{monitor}/task")).unwrap();
    let times = threads.flatten().map(|thread| {
        let read = |file| fs::read_to_string(thread.path().join(file)).unwrap();
        let time = meter::number(&read("schedstat"), "").unwrap();
        (read("comm").trim().to_owned(), time)
    });
    let kinds = ["vcpu", "devices", "net-queue"];
    let is_wanted = |name: &str| kinds.iter().any(|kind| name.starts_with(kind));
    times.filter(|(name, _)| is_wanted(name)).collect()
}

/// The testbed's. Its one clock would charge each CPU for the other's instructions too.
struct SecondCpu;

impl SecondCpu {
    const ONLINE: &str = "/sys/devices/system/cpu/cpu1/online";

    fn stop() -> Self {
        fs::write(Self::ONLINE, "0").unwrap();
        Self
    }
}

impl Drop for SecondCpu {
    fn drop(&mut self) {
        // Without it, every later VM would have one vCPU under the name of two.
        fs::write(Self::ONLINE, "1").unwrap();
    }
}
