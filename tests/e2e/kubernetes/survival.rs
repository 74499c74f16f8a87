use runxc_tests::cri::{self, Pod, exec, exit, log, volume};
use runxc_tests::{Containerd, Run, sh, wait_until};

#[test]
fn a_pod_outlives_containerd_but_not_its_shim() {
    let mut node = Containerd::start();
    let (pod, cues) = (Pod::run(&node, 256), node.path("cues"));
    std::fs::create_dir(&cues).unwrap();
    let (wait, settings) = (
        "until test -e /cues/go; do sleep 1; done",
        [volume(&cues, "/cues", false)],
    );
    let script =
        format!("echo kept >/dev/shm/note; {wait}; echo unheard; touch /cues/said; sleep 1d");
    let stays = pod.start(&node, "stays", &script, &settings);
    let ends = pod.start(&node, "ends", &format!("{wait}; exit 5"), &settings);

    node.kill();
    std::fs::write(cues.join("go"), "").unwrap();
    wait_until("its output", || cues.join("said").exists());
    node.launch();
    assert_eq!(exec(&node, &stays, "cat /dev/shm/note"), "kept");
    assert_eq!(exit(&node, &ends).0, 5);
    wait_until("the log", || log(&node, "stays") == "stdout F unheard");

    // A guest that does not answer makes the clean-up take longer than containerd waits for it.
    let stop = r#"for pid in $(cat "/sys/fs/cgroup/k8s.io/$1/cgroup.procs"); do
        if grep -q monitor "/proc/$pid/comm"; then kill -STOP "$pid"; echo stopped; fi
    done"#;
    assert_eq!(sh(stop).arg(&pod.id).run().ok(), "stopped");
    sh("kill -9 $1").args(node.shims()).run().ok();
    assert_ne!(exit(&node, &stays).0, 0);
    cri::assert_gone(&node, &[&pod.id, &stays]);
    pod.remove(&node);
}

#[test]
fn a_hung_guest_has_no_statistics_until_it_answers_again() {
    let (node, id) = (Containerd::start(), runxc_tests::unique_name());
    let start = [
        "run",
        "--detach",
        "--cpus=1",
        "--runtime=io.containerd.runxc.v2",
    ];
    node.ctr(&start).args([Containerd::IMAGE, &id]).run().ok();
    let signal_monitor = |signal| {
        let script = r#"pkill "-$2" --cgroup "/k8s.io/$1" monitor"#;
        sh(script).args([&*id, signal]).run().ok()
    };
    let has_metrics = || node.ctr(&["tasks", "metrics", &id]).run().status == 0;
    signal_monitor("STOP");
    assert!(!has_metrics() && !has_metrics());
    assert_eq!(node.log().matches("VM does not answer").count(), 2);
    signal_monitor("CONT");
    wait_until("its statistics", has_metrics);
}
