//! What a kernel of its own gains a container: balancing load in it, and leaving out SMP.

use runxc_tests::Container;
use runxc_tests::workloads::{Balancer, Cluster, Connection, NGINX};

use crate::generators::wrk;
use crate::meter;
use crate::operations::{SYSTEM_CALLS, repeat};
use crate::selection::Selection;
use crate::table::Table;

const BALANCED: &str = "three nginx behind a balancer";

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut balancers = Table::new(format!("{} per request", meter::unit()));
    if selection.wants(BALANCED) {
        selection.attempt(BALANCED, || {
            let cluster = Cluster::start();
            for (column, balancer) in [("IPVS", Balancer::Ipvs), ("HAProxy", Balancer::Haproxy)] {
                let _running = cluster.balance(balancer);
                add(&mut balancers, BALANCED, column, || wrk(&cluster.network));
            }
        });
    }

    let mut kernels = Table::new(format!("{} per operation", meter::unit()));
    for name in ["default", "uniprocessor"] {
        let booting = |container: Container| container.annotation("io.runxc.kernel", name);
        selection.attempt(name, || {
            let container = booting(Container::busybox())
                .install("operations")
                .args(&["/programs/operations"]);
            let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
            for (row, operation, count) in SYSTEM_CALLS {
                if selection.wants(row) {
                    add(&mut kernels, row, name, || {
                        repeat(&mut program, operation, meter::scaled(count)).0
                    });
                }
            }
            if selection.wants(NGINX.name) {
                let server = NGINX.start(booting(Container::system()));
                add(&mut kernels, NGINX.name, name, || wrk(&server.network));
            }
        });
    }
    vec![balancers, kernels]
}

/// `work` returns how many operations it has done.
fn add(table: &mut Table, row: &str, column: &str, work: impl FnMut() -> f64) {
    for cost in meter::per_operation(meter::rounds_of_long_work(), work) {
        table.add(row, column, cost.amount);
    }
}
