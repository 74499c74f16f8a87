//! What a sandbox costs to create, to fork, to wake and to keep.

use std::thread::sleep;
use std::time::Duration;

use runxc_tests::{Namespace, Rootfs, Sandbox, SandboxHost, json, wait_until};

use crate::contender::Contender;
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const REST: Duration = Duration::from_secs(2);
const FURTHER_FORKS: u32 = 4;
const MANY: usize = 500;

type Measurement = fn(&mut Table, &mut Table);

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut costs = Table::new(format!("{}, in millions", meter::unit()));
    let mut sizes = Table::new("MiB of the host's memory");
    let all: [(&str, Measurement); 3] = [("Create", create), ("Fork", fork), ("Idle", idle)];
    for (name, measure) in all {
        if selection.contenders.contains(&Contender::Ring0) && selection.wants(name) {
            selection.attempt(name, || measure(&mut costs, &mut sizes));
        }
    }
    vec![costs, sizes]
}

/// With bash, as the SDKs' commands use it.
fn host(template: &str) -> SandboxHost {
    let rootfs = Rootfs::system();
    rootfs.install("function");
    meter::let_files_settle();
    SandboxHost::with_root(rootfs, Namespace::create(), "max_memory = '1t'", template)
}

fn first_output(host: &SandboxHost, sandbox: &Sandbox) {
    let mut command = host.start_command(sandbox, "echo hello").unwrap();
    assert_eq!(command.output().unwrap(), "hello\n");
}

fn millions<T>(work: impl FnOnce() -> T) -> (T, f64) {
    sleep(REST);
    let (result, cost) = meter::measure(work);
    (result, cost.amount / 1e6)
}

fn create(costs: &mut Table, _: &mut Table) {
    let host = host("");
    let create = || {
        let sandbox = host.create(json!({}));
        first_output(&host, &sandbox);
        sandbox
    };
    host.kill(&create());
    for _ in 0..meter::rounds() {
        let (sandbox, cost) = millions(create);
        costs.add("Create, to the first command's output", "Cost", cost);
        costs.add(
            "A further command",
            "Cost",
            millions(|| first_output(&host, &sandbox)).1,
        );
        costs.add(
            "Pause",
            "Cost",
            millions(|| host.ask(&sandbox, "pause", json!({})).text(204)).1,
        );
        let resume = || {
            host.ask(&sandbox, "connect", json!({})).text(201);
            first_output(&host, &sandbox);
        };
        costs.add("Resume, to a command's output", "Cost", millions(resume).1);
        host.kill(&sandbox);
    }
}

/// A child counts until it has answered a command.
fn fork(costs: &mut Table, sizes: &mut Table) {
    let host = host("");
    let parent = host.create(json!({}));
    let mut server = host
        .start_command(&parent, "exec /programs/function 400")
        .unwrap();
    assert_eq!(server.output().unwrap(), "listening\n");
    let fork = |count: u32| {
        millions(|| {
            let reply = host.ask(&parent, "fork", json!({"count": count}));
            let pause = reply
                .head
                .iter()
                .find_map(|line| line.strip_prefix("server-timing: pause;dur="));
            let pause: f64 = pause.unwrap().parse().unwrap();
            let children = reply.json(201);
            let children = children
                .as_array()
                .unwrap()
                .iter()
                .map(|it| Sandbox::of(&it["sandbox"]));
            (
                pause,
                Vec::from_iter(children.inspect(|child| first_output(&host, child))),
            )
        })
    };
    let ((pause, _), cost) = fork(1);
    costs.add("Fork of 400 MiB, the first child", "Cost", cost);
    costs.add("Fork of 400 MiB, the first child", "Parent's pause", pause);
    for _ in 0..meter::rounds() {
        let ((pause, mut children), one) = fork(1);
        costs.add("A later fork of it", "Cost", one);
        costs.add("A later fork of it", "Parent's pause", pause);
        let before = meter::available_mib();
        let ((_, more), several) = fork(1 + FURTHER_FORKS);
        costs.add(
            "Each further child of one fork",
            "Cost",
            (several - one) / f64::from(FURTHER_FORKS),
        );
        sizes.add(
            "A child of that fork",
            "Each",
            (before - meter::available_mib()) / more.len() as f64,
        );
        children.extend(more);
        children.iter().for_each(|child| host.kill(child));
    }
}

/// Each has run a command.
fn idle(_: &mut Table, sizes: &mut Table) {
    let available = || {
        sleep(REST * 3);
        meter::available_mib()
    };
    let awake = host("idle = '1h'");
    let before = available();
    let all = Vec::from_iter(
        (0..MANY)
            .map(|_| awake.create(json!({})))
            .inspect(|it| first_output(&awake, it)),
    );
    sizes.add(
        &format!("Idle, with {MANY} at once"),
        "Each",
        (before - available()) / MANY as f64,
    );
    assert_eq!(awake.monitors().len(), MANY);
    all.iter().for_each(|sandbox| awake.kill(sandbox));

    let sleepy = host("idle = '1s'");
    first_output(&sleepy, &sleepy.create(json!({})));
    wait_until("a sleeping sandbox to have no process", || {
        sleepy.monitors().is_empty()
    });
    let layer = std::fs::read_dir(sleepy.path("state/layers"))
        .unwrap()
        .next()
        .unwrap();
    let size = layer.unwrap().metadata().unwrap().len() as f64 / f64::from(1 << 20);
    sizes.add("Asleep, with no process", "On disk", size);
}
