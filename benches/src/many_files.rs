//! Whether the cost of a file, or the monitor, grows with the size of a volume's tree.

use std::fs::{self, File};
use std::path::Path;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, scratch};

use crate::contender::Contender::{self, Ring0, Runc};
use crate::selection::Selection;
use crate::table::Table;
use crate::{memory, meter};

const TREES: [(&str, u32); 3] = [
    ("10,000 files", 10_000),
    ("100,000 files", 100_000),
    ("1,000,000 files", 1_000_000),
];
const PER_DIRECTORY: u32 = 1000;
const WALK: &str = "find /volume -type f -size 0 | wc -l\n";
const REMOVE: &str = "rm -r /volume/tree; echo $?\n";

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut costs = Table::new(format!("{} per file", meter::unit()));
    let mut sizes = Table::new("The monitor after the walk");
    for (row, count) in TREES.into_iter().filter(|(row, _)| selection.wants(row)) {
        let is_compared = |one: &&Contender| matches!(one, Ring0 | Runc);
        for &contender in selection.contenders.iter().filter(is_compared) {
            let mut measure = |shell: &mut Connection, work: &str, command: &str, answer: &str| {
                meter::let_files_settle();
                let (_, cost) = meter::measure(|| shell.ask(command, &[answer]).unwrap());
                let column = format!("{work}, {}", contender.name());
                costs.add(row, &column, cost.amount / f64::from(count));
            };
            selection.attempt(&format!("{row} on {}", contender.name()), || {
                visit(contender, count, |container, shell| {
                    measure(shell, "First walk", WALK, &count.to_string());
                    if let Some(pid) = container.helper("runxc:monitor") {
                        let maps = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
                        sizes.add(row, "MiB beyond guest RAM", memory::beyond_guest_mib(&maps));
                        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
                        sizes.add(row, "Descriptors", descriptors.count() as f64);
                    }
                    measure(shell, "rm -r", REMOVE, "0");
                });
                // In a tree that fits the watches, the walk has done a part of the removal's work.
                visit(contender, count, |_, shell| {
                    measure(shell, "rm -r without a walk", REMOVE, "0");
                });
            });
        }
    }
    vec![costs, sizes]
}

/// Gives `work` a new container, and a shell in it, with a tree that it has not seen.
fn visit(contender: Contender, count: u32, work: impl FnOnce(&Container, &mut Connection)) {
    let volume = scratch();
    plant(&volume.path().join("tree"), count);
    let container = contender.runs(Container::busybox()).args(&["sh"]);
    let container = container.bind(&volume, "/volume", "rw");
    let mut shell = Connection::through(&mut container.command(&["run"])).unwrap();
    work(&container, &mut shell);
}

fn plant(tree: &Path, count: u32) {
    for number in 0..count / PER_DIRECTORY {
        let directory = tree.join(number.to_string());
        fs::create_dir_all(&directory).unwrap();
        for name in 0..PER_DIRECTORY {
            File::create(directory.join(name.to_string())).unwrap();
        }
    }
}
