//! Whether a large container pays for having started from a template.

use std::fs;

use runxc_tests::Container;
use runxc_tests::workloads::Connection;

use crate::contender::Contender;
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const MIB: &str = "1024";
/// Eight for each page, so that hardly one stays untouched.
const STEPS: u64 = 2 << 20;

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut table = Table::new("Writing to 1 GiB at random");
    if !selection.contenders.contains(&Contender::Ring0) {
        return Vec::new();
    }
    for (column, boot) in [("from a template", "auto"), ("cold boot", "cold")] {
        selection.attempt(column, || {
            (0..meter::rounds_of_long_work()).for_each(|_| walk(&mut table, column, boot));
        });
    }
    vec![table]
}

fn walk(table: &mut Table, column: &str, boot: &str) {
    let container = (Contender::Ring0.runs(Container::busybox()))
        .annotation("io.runxc.boot", boot)
        .program(&["random_walk", MIB, &meter::scaled(STEPS).to_string()]);
    let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
    assert_eq!(program.line().unwrap(), "ready");
    let ((), cost) = meter::measure(|| {
        program.send("\n").unwrap();
        assert_eq!(program.line().unwrap(), "done");
    });
    let row = format!("{}, in millions", meter::unit());
    table.add(&row, column, cost.amount / 1e6);
    let monitor = container.helper("runxc:monitor").unwrap();
    let sizes = fs::read_to_string(format!("/proc/{monitor}/smaps_rollup")).unwrap();
    let huge = meter::number(&sizes, "AnonHugePages:").unwrap() / 2048.0;
    table.add("Huge pages on the host", column, huge);
}
