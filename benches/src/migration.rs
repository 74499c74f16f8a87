//! Downtime and bytes sent, over a Unix socket.

use std::fs;
use std::io::Read;

use runxc_tests::{Container, Hosts};

use crate::contender::Contender;
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

/// The MiB that the guest fills, of 512, and how many pages it then rewrites every 10 ms.
const GUESTS: [(&str, &str, &str); 4] = [
    ("450 MiB in use", "450", "16"),
    (WITH_FILES, "450", "16"),
    ("1 MiB in use", "1", "16"),
    ("Idle", "", ""),
];
const WITH_FILES: &str = "The same, with 1 GiB in 20,000 files to copy";
const FILES: usize = 20_000;
const STRATEGIES: [(&str, &[&str]); 2] = [("Live", &[]), ("Stop and copy", &["--stop-and-copy"])];

pub fn run(selection: &Selection) -> Vec<Table> {
    let (mut downtime, mut sent) = (Table::new("Downtime, ms"), Table::new("Sent, MiB"));
    if !selection.contenders.contains(&Contender::Ring0) {
        return Vec::new();
    }
    for (row, mib, pages) in GUESTS.into_iter().filter(|(row, ..)| selection.wants(row)) {
        selection.attempt(row, || {
            let container = match mib {
                "" => Container::busybox().sh("echo filled; exec sleep 1d"),
                _ => Container::busybox().program(&["dirty", mib, pages]),
            };
            let mut hosts = Hosts::around(container.memory_mib(512));
            if row == WITH_FILES {
                hosts = with_volume(hosts.apart());
            }
            meter::let_files_settle();
            let mut output = hosts.sides[0].spawn();
            output.wait_for("filled");
            let strategies = STRATEGIES
                .into_iter()
                .take(if row == WITH_FILES { 1 } else { 2 });
            for (side, (column, options)) in [1, 0].into_iter().zip(strategies) {
                let (report, _) = hosts.move_to(side, options);
                let figure = |name: &str| report[name].as_f64().unwrap();
                downtime.add(row, column, figure("downtime_ms"));
                sent.add(row, column, figure("bytes_sent") / f64::from(1 << 20));
            }
        });
    }
    vec![downtime, sent]
}

fn with_volume(hosts: Hosts) -> Hosts {
    let volumes = hosts
        .sides
        .each_ref()
        .map(|side| side.bundle().join("volume"));
    let mut contents = vec![0; (1 << 30) / FILES];
    let mut random = fs::File::open("/dev/urandom").unwrap();
    for number in 0..FILES {
        let dir = volumes[0].join((number / 100).to_string());
        fs::create_dir_all(&dir).unwrap();
        random.read_exact(&mut contents).unwrap();
        fs::write(dir.join(number.to_string()), &contents).unwrap();
    }
    fs::create_dir(&volumes[1]).unwrap();
    hosts.with_volume(volumes.each_ref().map(|dir| dir.as_path()), "rw")
}
