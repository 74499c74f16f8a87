//! What real programs do with files, on podman's overlay root and on a volume.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use runxc_tests::workloads::Connection;
use runxc_tests::{LoopMount, Run, checkout, scratch, sh};

use crate::contender::Contender::{self, Ring0, Runc};
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

/// The tree is a part of Python's library. It comes as an archive and as a Debian package.
const MAKE_INPUTS: &str = r#"
    mkdir -p package/DEBIAN package/tree
    library=$(/usr/bin/python3 -c 'import os; print(os.path.dirname(os.__file__))')
    for name in asyncio email http json logging unittest urllib xml; do
        cp -rp "$library/$name" package/tree
    done
    tar -C package -cf tree.tar tree
    printf '%s\n' 'Package: tree' 'Version: 1' 'Architecture: all' 'Maintainer: none' \
        'Description: files' >package/DEBIAN/control
    dpkg-deb -Znone --build package tree.deb
    cp "$1" program.c
    for round in $(seq "$2"); do cp -rp package/tree "unseen$round"; done"#;

const WAL: &str = "python3 -c 'import sqlite3; db = sqlite3.connect(\"wal\", isolation_level=None); \
    db.executescript(\"pragma journal_mode=wal; pragma synchronous=normal; create table t(n)\"); \
    [db.execute(\"insert into t values(?)\", [n]) for n in range(1000)]'";

/// In this order, because each needs what the earlier ones have left.
const WORK: [(&str, &str); 11] = [
    ("untar", "tar xf /input/tree.tar"),
    ("grep -r", "grep -rl import tree >/dev/null"),
    ("grep -r again", "grep -rl import tree >/dev/null"),
    (
        "Python with many imports",
        "PYTHONPATH=tree python3 -Bc 'import asyncio, http.server, json, unittest, xml.dom.minidom'",
    ),
    ("git add", "git init -q . && git add tree"),
    ("git status", "git status --short >/dev/null"),
    ("gcc", "gcc -o program /input/program.c"),
    (
        "SQLite, 100 commits",
        "python3 -c 'import sqlite3; db = sqlite3.connect(\"db\", isolation_level=None); \
         db.execute(\"create table t(n)\"); \
         [db.execute(\"insert into t values(?)\", [n]) for n in range(100)]'",
    ),
    ("SQLite in WAL mode, 1,000 commits", WAL),
    (
        "dpkg --install",
        "mkdir system && dpkg --root=$PWD/system --log=/dev/null -i /input/tree.deb >/dev/null",
    ),
    ("rm -r", "rm -r tree system .git"),
];

/// Of a copy of the tree that is in the host's cache, and not in the guest's.
const UNSEEN: &str = "grep -r, files never seen";
/// The guest then cannot queue its unlocks, as when another has the database open.
const HOSTS_INDEX: &str = "SQLite in WAL mode, with an index that the host has made";

/// The column, the directory, and the value of `io.runxc.root`.
type Place = (&'static str, &'static str, &'static str);
const PLACES: [Place; 4] = [
    ("root", "/root", "shared"),
    ("private root", "/root", "private"),
    ("volume", "/volume", "shared"),
    ("ext4 volume", "/ext4", "shared"),
];

pub fn run(selection: &Selection) -> Table {
    let mut table = Table::new(format!("{}, in millions", meter::unit()));
    let rows = WORK.map(|(row, _)| row).into_iter();
    if !(rows.chain([UNSEEN, HOSTS_INDEX])).any(|row| selection.wants(row)) {
        return table;
    }
    let input = scratch();
    let source = checkout().join("benches/programs/operations.c");
    let rounds = meter::rounds_of_long_work().to_string();
    (sh(MAKE_INPUTS)
        .arg(source)
        .arg(rounds)
        .current_dir(&input)
        .run())
    .ok();
    for place @ (name, _, root) in PLACES {
        let is_compared = |&&one: &&Contender| one == Ring0 || (one == Runc && root == "shared");
        for &contender in selection.contenders.iter().filter(is_compared) {
            let column = format!("{}, {name}", contender.name());
            selection.attempt(&column, || {
                for (row, cost) in work_in(place, contender, input.path()) {
                    if selection.wants(row) {
                        table.add(row, &column, cost / 1e6);
                    }
                }
            });
        }
    }
    table
}

fn work_in((_, dir, root): Place, contender: Contender, input: &Path) -> Vec<(&'static str, f64)> {
    let (volume, mut podman) = (scratch(), Command::new("podman"));
    podman.args(["--runtime", contender.program(), "run", "--rm", "-i"]);
    podman.args(["--cpus=1", "--network=none"]);
    podman.arg(format!("--annotation=io.runxc.root={root}"));
    podman.args(["/usr", "/lib", "/lib64"].map(|path| format!("--volume={path}:{path}:ro")));
    podman.arg(format!("--volume={}:/input:ro", input.display()));
    podman.arg(format!("--volume={}:/volume", volume.path().display()));
    let disk = (dir == "/ext4").then(LoopMount::ext4);
    podman.args((disk.iter()).map(|disk| format!("--volume={}:/ext4", disk.path().display())));
    let mut shell = Connection::through(podman.args(["busybox", "sh"])).unwrap();
    let mut execute = |command: &str| shell.ask(&format!("{command}; echo $?\n"), &["0"]).unwrap();
    let mut costs = Vec::new();
    // The first round reads the programs in, and is not counted.
    for round in 0..=meter::rounds_of_long_work() {
        execute(&format!("mkdir {dir}/{round} && cd {dir}/{round}"));
        for (row, command) in WORK {
            if round == 0 {
                execute(command);
            } else {
                meter::let_files_settle();
                costs.push((row, meter::measure(|| execute(command)).1.amount));
            }
        }
    }
    for round in 1..=meter::rounds_of_long_work() {
        let command = format!("grep -rl import /input/unseen{round} >/dev/null");
        meter::let_files_settle();
        costs.push((UNSEEN, meter::measure(|| execute(&command)).1.amount));
    }
    let on_host = disk.as_ref().map_or(volume.path(), LoopMount::path);
    for round in (1..=meter::rounds_of_long_work()).filter(|_| dir != "/root") {
        File::create(on_host.join(format!("{round}/wal-shm"))).unwrap();
        execute(&format!("cd {dir}/{round} && rm wal"));
        meter::let_files_settle();
        costs.push((HOSTS_INDEX, meter::measure(|| execute(WAL)).1.amount));
    }
    costs
}
