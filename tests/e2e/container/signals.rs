//! Signals reach the container, whose first process is a PID 1.

use runxc_tests::{Podman, Run, Runtime, on_both};

use super::busybox;

on_both!(
    signals_arrive_and_pid_1_ignores_those_it_does_not_handle,
    #[ignore = "long"]
    podman_stop_lets_the_handler_run,
    #[ignore = "long"]
    podmans_init_forwards_signals_and_reaps,
);

fn signals_arrive_and_pid_1_ignores_those_it_does_not_handle(runtime: Runtime) {
    let handled = ["1", "10", "28", "40", "64"];
    let container = busybox(runtime).sh(&format!(
        r#"for n in {}; do trap "echo got $n." $n; done
        trap 'exit 3' TERM
        grep -E '^Sig(Blk|Ign)' /proc/self/status; sleep 9999 & echo ready
        while :; do wait || true; done"#,
        handled.join(" ")
    ));
    let mut running = container.spawn();
    running.wait_for("ready");
    container.kill("USR2");
    for signal in handled {
        container.kill(signal);
        running.wait_for(&format!("got {signal}."));
    }
    container.kill("TERM");
    let output = running.wait().exits_with(3);
    assert!(
        output.starts_with("SigBlk:\t0000000000000000\n"),
        "{output}"
    );
    let ignored = output.lines().find_map(|l| l.strip_prefix("SigIgn:\t"));
    let ignored = u64::from_str_radix(ignored.unwrap(), 16).unwrap();
    assert_eq!(ignored & 1 << (13 - 1), 0, "SIGPIPE is ignored");
}

fn podman_stop_lets_the_handler_run(runtime: Runtime) {
    let script = r#"trap "exit 3" TERM; touch /ready; sleep 9999 & wait"#;
    let container = Podman(runtime).detach(&["busybox", "sh", "-c", script]);
    container
        .exec("until test -e /ready; do sleep 1; done")
        .ok();
    // Longer than the harness waits, so a fall back to SIGKILL cannot pass.
    container.command(&["stop", "--time=9999"]).run().ok();
    assert_eq!(container.inspect("{{.State.ExitCode}}"), "3");
}

fn podmans_init_forwards_signals_and_reaps(runtime: Runtime) {
    let container = Podman(runtime).detach(&["--init", "busybox", "sleep", "9999"]);
    let orphan = "pid=$(sh -c 'sleep 1 & echo $!'); while test -e /proc/$pid; do sleep 1; done";
    container.exec(orphan).ok();
    container.command(&["stop", "--time=9999"]).run().ok();
    assert_eq!(container.inspect("{{.State.ExitCode}}"), "143");
}
