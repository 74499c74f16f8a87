//! What idle containers take from the host, alone and in numbers. It needs cgroup v2.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use runxc_tests::{Container, Run, Running};

use crate::contender::Contender;
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const KIB_PER_MIB: f64 = 1024.0;
/// Time for a guest to finish booting and to hand back the pages that it freed.
const SETTLING: Duration = Duration::from_secs(5);
const WATCHED: Duration = Duration::from_secs(10);
/// The flag in smaps of what is left out of core dumps, as only guest RAM is.
const GUEST_RAM: &str = " dd ";

pub fn idle(selection: &Selection) -> Vec<Table> {
    let mut table = Table::new("One idle container");
    for &contender in &selection.contenders {
        let column = contender.name();
        selection.attempt(column, || {
            for _ in 0..meter::rounds() {
                let (idler, _) = Idler::start(contender);
                sleep(SETTLING);
                table.add("PSS of its processes, MiB", column, idler.pss_mib());
                if contender.is_runxc() {
                    let row = "Private, beyond guest RAM, MiB";
                    table.add(row, column, idler.overhead_mib());
                }
                let before = idler.cpu_microseconds();
                sleep(WATCHED);
                let rate = (idler.cpu_microseconds() - before) / WATCHED.as_secs_f64();
                table.add(&format!("{} per second", meter::unit()), column, rate * 1e3);
            }
        });
    }
    vec![table]
}

pub fn density(selection: &Selection) -> Vec<Table> {
    let mut table = Table::new("Each of many idle containers");
    if !selection.contenders.contains(&Contender::Ring0) {
        return Vec::new();
    }
    selection.attempt("100 containers", || {
        let mut idlers = Vec::new();
        for count in [10, 100] {
            let column = format!("at {count}");
            while idlers.len() < count {
                let (idler, cost) = Idler::start(Contender::Ring0);
                idlers.push(idler);
                if idlers.len() + 5 > count {
                    let row = format!("{} to start, in millions", meter::unit());
                    table.add(&row, &column, cost / 1e6);
                }
            }
            sleep(SETTLING);
            for idler in &idlers {
                table.add("PSS, MiB", &column, idler.pss_mib());
            }
        }
    });
    vec![table]
}

/// A container that sleeps.
struct Idler {
    container: Container,
    _output: Running,
}

impl Idler {
    /// Also returns the cost of `create` and `start`.
    fn start(contender: Contender) -> (Self, f64) {
        let container = contender.runs(Container::busybox()).args(&["sleep", "1d"]);
        let (_output, cost) = meter::measure(|| {
            let output = container.create();
            container.command(&["start"]).run().ok();
            output
        });
        (Self { container, _output }, cost.amount)
    }

    fn cgroup_file(&self, name: &str) -> String {
        let path = format!("/sys/fs/cgroup/{}/{name}", self.container.id);
        fs::read_to_string(&path).expect(&path)
    }

    fn cpu_microseconds(&self) -> f64 {
        meter::number(&self.cgroup_file("cpu.stat"), "usage_usec").unwrap()
    }

    /// The file /proc/PID/`name` of each of the container's processes on the host.
    fn process_files(&self, name: &str) -> Vec<String> {
        let read = |pid| fs::read_to_string(format!("/proc/{pid}/{name}")).ok();
        let pids = self.cgroup_file("cgroup.procs");
        let files: Vec<_> = pids.lines().filter_map(read).collect();
        assert!(!files.is_empty(), "the container's cgroup is empty");
        files
    }

    fn pss_mib(&self) -> f64 {
        let files = self.process_files("smaps_rollup");
        let sizes = files.iter().filter_map(|text| meter::number(text, "Pss:"));
        sizes.sum::<f64>() / KIB_PER_MIB
    }

    /// Of the monitor and the proxy together.
    fn overhead_mib(&self) -> f64 {
        let maps = self.process_files("smaps").concat();
        let mappings = maps.split("\nSize").skip(1);
        let own = mappings.filter(|text| !text.contains(GUEST_RAM));
        let sizes = own.filter_map(|text| meter::number(text, "Anonymous:"));
        sizes.sum::<f64>() / KIB_PER_MIB
    }
}
