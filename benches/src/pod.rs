//! What a Kubernetes pod takes from the host beyond what its container uses. It needs cgroup v2.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use runxc_tests::cri::{self, Pod};
use runxc_tests::{Containerd, program, wait_until};

use crate::contender::Contender;
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const MIB: f64 = (1 << 20) as f64;
const WATCHED: Duration = Duration::from_secs(10);
/// The pod's memory and what its container fills of that, in MiB.
const PODS: [(u64, u64); 3] = [(256, 0), (256, 240), (1024, 1000)];

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut table = Table::new("Overhead of a pod");
    if !selection.contenders.contains(&Contender::Ring0) {
        return Vec::new();
    }
    for (size, filled) in PODS {
        let row = format!("{filled} of {size} MiB in use");
        if selection.wants(&row) {
            selection.attempt(&row, || measure(&mut table, &row, size, filled));
        }
    }
    vec![table]
}

fn measure(table: &mut Table, row: &str, size: u64, filled: u64) {
    let node = &Containerd::start();
    let pod = Pod::run(node, size);
    let programs = program("dirty").with_file_name("");
    let settings = [
        cri::limited_to(size),
        cri::volume(&programs, "/programs", true),
    ];
    let script = format!("/programs/dirty {filled} 0 || echo filled; sleep 1d");
    let id = pod.start(node, "idler", &script, &settings);
    wait_until("its memory", || cri::log(node, "idler").contains("filled"));
    let used: f64 = (cri::exec(node, &id, "cat /sys/fs/cgroup/memory.current").parse()).unwrap();
    sleep(WATCHED);
    let sum = |file: &str, name: &str| {
        let read = |id| fs::read_to_string(format!("/sys/fs/cgroup/k8s.io/{id}/{file}")).unwrap();
        // A workload's cgroup is named by half of its ID.
        let figures = [&pod.id, &id[..32]].map(|id| meter::number(&read(id), name).unwrap());
        figures[0] + figures[1]
    };
    table.add(
        row,
        "In its cgroups, MiB",
        (sum("memory.current", "") - used) / MIB,
    );
    let shim = fs::read_to_string(format!("/proc/{}/smaps_rollup", node.shims()[0])).unwrap();
    table.add(
        row,
        "The shim's PSS, MiB",
        meter::number(&shim, "Pss:").unwrap() / 1024.0,
    );
    let before = sum("cpu.stat", "usage_usec");
    sleep(WATCHED);
    let rate = (sum("cpu.stat", "usage_usec") - before) / WATCHED.as_secs_f64();
    table.add(row, &format!("{} per second", meter::unit()), rate * 1e3);
    pod.remove(node);
}
