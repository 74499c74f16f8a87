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
use crate::{meter, servers};

/// Each has at least two workers.
const SERVICES: [&Service; 3] = [&NGINX, &MEMCACHED, &POSTGRESQL];

pub fn run(selection: &Selection) -> Vec<Table> {
    if available_parallelism().is_ok_and(|cpus| cpus.get() < 2) {
        eprintln!("bench: scaling is left out of this run, as it needs two CPUs");
        return Vec::new();
    }
    let unit = meter::unit();
    let mut costs = Table::new(format!("{unit} per request"));
    let mut threads = Table::new(format!(
        "{unit} per request in each of the monitor's threads"
    ));
    let mut contenders = selection.contenders.clone();
    contenders.retain(|contender| matches!(contender, Contender::Ring0 | Contender::Runc));
    let is_wanted = |name| selection.wants(name) && SERVICES.iter().any(|it| it.name == name);
    for (service, generator) in servers::LOADS.iter().filter(|it| is_wanted(it.0.name)) {
        for (contender, cpus) in contenders.iter().flat_map(|&it| [(it, 1), (it, 2)]) {
            let row = format!("{}, --cpus {cpus}", service.name);
            selection.attempt(&format!("{row} on {}", contender.name()), || {
                let server = service.start(contender.runs(Container::system().cpus(cpus)));
                let _one_cpu = meter::counts_instructions().then(SecondCpu::stop);
                meter::let_files_settle();
                generator.run(&server);
                for _ in 0..meter::rounds() {
                    let short = Run::of(&server, || generator.only_start(&server));
                    let long = Run::of(&server, || generator.run(&server));
                    let requests = long.requests - short.requests;
                    costs.add(&row, contender.name(), (long.cost - short.cost) / requests);
                    for (name, time) in &long.threads {
                        threads.add(&row, name, (time - short.threads[name]) / requests);
                    }
                }
            });
        }
    }
    vec![costs, threads]
}

struct Run {
    requests: f64,
    cost: f64,
    threads: BTreeMap<String, f64>,
}

impl Run {
    fn of(server: &Server, load: impl FnOnce() -> f64) -> Self {
        let before = thread_times(server);
        let (requests, cost) = meter::measure(load);
        let mut threads = thread_times(server);
        (threads.iter_mut()).for_each(|(name, time)| *time -= before[name]);
        Self {
            requests,
            cost: cost.amount,
            threads,
        }
    }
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
