use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use runxc_tests::workloads::{Connection, REDIS};
use runxc_tests::{Container, Hosts, wait_until};

/// Ends the writer also when the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn it_moves_there_and_back_under_load_on_one_connection() {
    let hosts = Hosts::around(REDIS.install(Container::system()));
    let mut first = hosts.sides[0].spawn();
    first.wait_for("Ready to accept");
    let address = (Hosts::CONTAINER, REDIS.port);
    let stream = hosts.client.within(|| TcpStream::connect(address));
    let mut redis = Connection::over(stream.unwrap()).unwrap();

    let (written, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = Stop(&is_over);
        let writer = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                let next = written.load(Relaxed) + 1;
                let push = format!("RPUSH list {next}\r\n");
                redis.ask(&push, &[&format!(":{next}")]).unwrap();
                written.store(next, Relaxed);
            }
        });
        let let_it_write = || {
            let goal = written.load(Relaxed) + 50;
            wait_until("writes", || {
                written.load(Relaxed) > goal || writer.is_finished()
            });
        };
        let_it_write();
        for side in [1, 0] {
            let (report, _output) = hosts.move_to(side, &[]);
            assert!(report["passes"].as_u64() > Some(1), "{report}");
            assert_eq!(hosts.statuses()[side], "running");
            let_it_write();
        }
    });
    let written = written.into_inner();
    redis
        .ask("LRANGE list 0 -1\r\n", &[&format!("*{written}")])
        .unwrap();
    for number in (1..=written).map(|number| number.to_string()) {
        redis
            .ask("", &[&format!("${}", number.len()), &number])
            .unwrap();
    }
}
