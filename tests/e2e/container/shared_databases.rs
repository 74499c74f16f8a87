//! SQLite in WAL mode keeps an index in a shared mapping, and guards it with file locks. LMDB maps
//! all of its data, and has a mutex in a mapping.

use std::fs;
use std::process::Command;

use runxc_tests::workloads::Connection;
use runxc_tests::{Container, Run, Runtime, on_both, scratch, sh};

on_both!(
    the_host_and_a_container_take_turns,
    the_host_joins_a_container_that_has_been_committing_alone,
    #[ignore = "long"]
    two_containers_join_in_and_the_index_grows,
    #[ignore = "long"]
    the_host_and_two_containers_share_lmdb,
    #[ignore = "long"]
    a_container_follows_a_large_lmdb_that_it_only_reads,
);

const CREATE: &str = r#"
import sqlite3
sqlite3.connect("db").executescript("""
    PRAGMA page_size=512; PRAGMA journal_mode=WAL;
    CREATE TABLE moves (number INTEGER PRIMARY KEY, filler);
    CREATE TABLE total AS SELECT 0 AS rows; CREATE TABLE polls AS SELECT 0 AS count""")
"#;

/// There is a container for each value of `io.runxc.dax`.
fn play(runtime: Runtime, dax: &[&str], turns: u32, row_bytes: u32) {
    let containers = dax.len() as u32;
    let volume = scratch();
    let script = include_str!("programs/wal_player.py");
    fs::write(volume.path().join("player"), script).unwrap();
    let on_host = |words: &[&str]| {
        let mut python = Command::new("python3");
        python.arg("-IS").args(words).current_dir(&volume);
        python
    };
    on_host(&["-c", CREATE]).run().ok();
    let numbers = |player| format!("{player} {} {turns} {row_bytes}", containers + 1);
    let container = |player| {
        let container = Container::system().runtime(runtime);
        let container = container.annotation("io.runxc.dax", dax[player as usize]);
        let script = format!("cd /v; exec python3 -IS player db {}", numbers(player));
        container.bind(&volume, "/v", "rw").sh(&script)
    };
    let inside = Vec::from_iter((0..containers).map(container));
    let mut players = Vec::from_iter(inside.iter().map(Container::spawn));
    let mut host = on_host(&["player", "db"]);
    players.push(host.args(numbers(containers).split(' ')).start());
    for mut player in players {
        let rows = (containers + 1) * turns;
        assert_eq!(player.wait().ok(), format!("{rows} ok"));
    }
}

fn the_host_and_a_container_take_turns(runtime: Runtime) {
    play(runtime, &["auto"], 20, 3000);
}

#[test]
fn the_same_with_a_copy_of_the_index() {
    play(Runtime::Runxc, &["off"], 20, 3000);
}

fn the_host_joins_a_container_that_has_been_committing_alone(runtime: Runtime) {
    let volume = scratch();
    let alone = "import sqlite3, time
db = sqlite3.connect('/v/db', timeout=600, isolation_level=None)
db.executescript('PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF; CREATE TABLE t(who)')
count = lambda who: db.execute('SELECT count(*) FROM t WHERE who = ?', [who]).fetchone()[0]
rows = 0
while count('host') < 20:
    db.execute('INSERT INTO t VALUES (1)')
    if (rows := rows + 1) == 300: print('busy', flush=True)
print(count(1) == rows, count('host'), *db.execute('PRAGMA integrity_check').fetchone())";
    let container = Container::system().runtime(runtime);
    let container = container.bind(&volume, "/v", "rw");
    let container = container.args(&["/usr/bin/python3", "-ISc", alone]);
    let mut running = container.spawn();
    running.wait_for("busy");
    let joins = "import sqlite3
db = sqlite3.connect('db', timeout=600, isolation_level=None)
for _ in range(20): db.execute('INSERT INTO t VALUES (?)', ['host'])";
    let mut python = Command::new("python3");
    python.args(["-ISc", joins]).current_dir(&volume).run().ok();
    assert_eq!(running.wait().ok(), "busy\nTrue 20 ok");
}

fn two_containers_join_in_and_the_index_grows(runtime: Runtime) {
    for dax in [["auto", "auto"], ["auto", "off"]] {
        play(runtime, &dax, 60, 3000);
        // A part of the index holds 4,096 pages.
        play(runtime, &dax, 2, 3 << 20);
    }
}

fn the_host_and_two_containers_share_lmdb(runtime: Runtime) {
    const TURNS: u32 = 300;
    let volume = scratch();
    let script = include_str!("programs/lmdb_player.py");
    fs::write(volume.path().join("player"), script).unwrap();
    let command = format!("/usr/bin/python3 -I player 3 {TURNS}");
    // LMDB tells its readers apart by their PIDs, so the containers' must differ.
    let inside = ["exec", "/bin/true; /bin/true; timeout 999"].map(|before| {
        let container = Container::system().runtime(runtime);
        let script = format!("cd /v; {before} {command}");
        container.bind(&volume, "/v", "rw").sh(&script)
    });
    let mut players = Vec::from_iter(inside.iter().map(Container::spawn));
    players.push(sh(&command).current_dir(&volume).start());
    for mut player in players {
        assert_eq!(player.wait().ok(), (3 * TURNS + 3 + 2).to_string());
    }
}

fn a_container_follows_a_large_lmdb_that_it_only_reads(runtime: Runtime) {
    let volume = scratch();
    let put = |value: &str| {
        let script = "import lmdb, os, sys
with lmdb.open('.', map_size=1 << 31).begin(write=True) as it: it.put(b'key', sys.argv[1].encode())
os.truncate('data.mdb', 1 << 30)";
        let mut python = Command::new("/usr/bin/python3");
        (python
            .args(["-Ic", script, value])
            .current_dir(&volume)
            .run())
        .ok();
    };
    put("first");
    let reader = "import lmdb, sys
database = lmdb.open('/v', readonly=True)
for _ in sys.stdin:
    with database.begin() as it: print(it.get(b'key').decode(), flush=True)";
    let container = Container::system()
        .runtime(runtime)
        .bind(&volume, "/v", "rw");
    let container = container.args(&["/usr/bin/python3", "-Ic", reader]);
    let mut reader = Connection::through(&mut container.command(&["run"])).unwrap();
    for value in ["first", "second", "third", "fourth"] {
        put(value);
        reader.ask("\n", &[value]).unwrap();
    }
}
