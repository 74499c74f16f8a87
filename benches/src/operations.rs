//! Small operations in a loop, done by programs/operations.c.

use runxc_tests::Container;
use runxc_tests::workloads::Connection;

use crate::contender::Contender;
use crate::cycles::Model;
use crate::selection::Selection;
use crate::table::Table;
use crate::{file_work, meter};

/// The row, the name that the program knows, and enough repeats to drown the cost of asking.
type Operation = (&'static str, &'static str, u64);

/// gVisor takes this many times fewer, or it would take hours.
const RUNSC_DIVISOR: u64 = 100;

/// By then the host no longer holds the files open for the guest.
const AFTER_A_PAUSE: &str = "read it again after a pause, per file";

pub const SYSTEM_CALLS: [Operation; 7] = [
    ("getppid", "getppid", 500_000),
    ("dup, close, getpid, getuid, umask", "mix", 30_000),
    ("pipe write and read", "pipe", 20_000),
    ("context switch, there and back", "switch", 3_000),
    ("mmap, touch, munmap", "mmap", 1_000),
    ("fork, exit, wait", "fork", 100),
    ("exec", "exec", 30),
];

pub fn system_calls(selection: &Selection) -> Vec<Table> {
    compare(selection, &SYSTEM_CALLS, Container::busybox)
}

pub fn files(selection: &Selection) -> Vec<Table> {
    let operations = [
        ("copy 1 KiB", "copy", 1_000),
        ("lock and unlock", "lock", 500),
        ("lock and unlock a file of its own", "lock-own", 500),
        ("walk a cached tree, per file", "walk", 400),
        ("read a cached tree, per file", "read", 400),
        (AFTER_A_PAUSE, "read", 400),
    ];
    let mut tables = compare(selection, &operations, Container::system);
    tables.push(file_work::run(selection));
    tables
}

fn compare(
    selection: &Selection,
    operations: &[Operation],
    image: fn() -> Container,
) -> Vec<Table> {
    let mut costs = Table::new(format!("{} per operation", meter::unit()));
    let mut traps = Table::new("`syscall` traps per operation");
    let mut exits = Table::new("VM exits per operation");
    let mut model = Model::new("operation");
    let mut operations = operations.to_vec();
    operations.retain(|(row, ..)| selection.wants(row));
    if operations.is_empty() {
        return Vec::new();
    }
    for &contender in &selection.contenders {
        let column = contender.name();
        selection.attempt(column, || {
            let container = contender.runs(image()).install("operations");
            let container = container.args(&["/programs/operations"]);
            let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
            meter::let_files_settle();
            for &(row, name, count) in &operations {
                let count = match contender {
                    Contender::Runsc => meter::scaled(count).div_ceil(RUNSC_DIVISOR).max(10),
                    _ => meter::scaled(count),
                };
                // These fill the caches, and are not counted.
                for _ in 0..2 {
                    repeat(&mut program, name, count);
                }
                for _ in 0..meter::rounds() {
                    if row == AFTER_A_PAUSE {
                        meter::let_files_settle();
                    }
                    let ((done, trapped), cost) =
                        meter::measure_with_events(|| repeat(&mut program, name, count));
                    let cost = cost.per(done);
                    costs.add(row, column, cost.amount);
                    model.add(row, column, cost.amount, cost.events);
                    if matches!(contender, Contender::Ring0 | Contender::NoAbom) {
                        traps.add(row, column, trapped / done);
                    }
                    if let Some(count) = cost.exits.filter(|_| contender.is_runxc()) {
                        exits.add(row, column, count);
                    }
                }
            }
        });
    }
    Vec::from_iter([costs, traps, exits].into_iter().chain(model.tables()))
}

/// Returns how many operations were done, and how many system calls trapped.
pub fn repeat(program: &mut Connection, name: &str, count: u64) -> (f64, f64) {
    program.send(&format!("{name} {count}\n")).unwrap();
    let answer = program.line().unwrap();
    let numbers = answer.split_once(' ');
    numbers
        .and_then(|(done, trapped)| done.parse().ok().zip(trapped.parse().ok()))
        .unwrap_or_else(|| panic!("{name}: {answer}"))
}
