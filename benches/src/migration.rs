//! Downtime and bytes sent, over a Unix socket.

use runxc_tests::{Container, Hosts};

use crate::contender::Contender;
use crate::selection::Selection;
use crate::table::Table;

/// The MiB that the guest fills, of 512. It then rewrites about 6 MiB a second.
const GUESTS: [(&str, &str); 2] = [("450 MiB in use", "450"), ("1 MiB in use", "1")];
const STRATEGIES: [(&str, &[&str]); 2] = [("Live", &[]), ("Stop and copy", &["--stop-and-copy"])];

pub fn run(selection: &Selection) -> Vec<Table> {
    let (mut downtime, mut sent) = (Table::new("Downtime, ms"), Table::new("Sent, MiB"));
    if !selection.contenders.contains(&Contender::Ring0) {
        return Vec::new();
    }
    for (row, mib) in GUESTS.into_iter().filter(|(row, _)| selection.wants(row)) {
        selection.attempt(row, || {
            let container = Container::busybox().program(&["dirty", mib, "16"]);
            let hosts = Hosts::around(container.memory_mib(512));
            let mut output = hosts.sides[0].spawn();
            output.wait_for("filled");
            for (side, (column, options)) in [1, 0].into_iter().zip(STRATEGIES) {
                let (report, _) = hosts.move_to(side, options);
                let figure = |name: &str| report[name].as_f64().unwrap();
                downtime.add(row, column, figure("downtime_ms"));
                sent.add(row, column, figure("bytes_sent") / f64::from(1 << 20));
            }
        });
    }
    vec![downtime, sent]
}
