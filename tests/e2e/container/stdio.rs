//! Standard input and output carry every byte, and end when they should.

use std::io::Read;
use std::process::Stdio;

use runxc_tests::{Podman, Run, Runtime, on_both, sh, wait_until};

use super::{busybox, idle};

on_both!(
    piped_input_is_read_and_all_output_precedes_the_exit,
    the_streams_of_exec_behave_as_pipes,
    #[ignore = "long"]
    podman_carries_every_byte,
);

fn numbers(count: u32) -> String {
    (1..=count).map(|n| format!("{n}\n")).collect()
}

fn piped_input_is_read_and_all_output_precedes_the_exit(runtime: Runtime) {
    let container = busybox(runtime).args(&["sh"]);
    let script = "echo hi >/dev/stdout; seq 200000 >&2";
    let output = container.command(&["run"]).run_with_input(script);
    assert_eq!(output.ok(), "hi");
    assert!(output.stderr == numbers(200_000), "{output}");
}

fn the_streams_of_exec_behave_as_pipes(runtime: Runtime) {
    let (container, _running) = idle(busybox(runtime));
    let exec = |script: &str| {
        let mut exec = container.command(&["exec"]);
        exec.args(["sh", "-c", script]);
        exec
    };
    let counted = exec("wc -c").run_with_input(vec![0; 9_999_999]);
    assert_eq!(counted.ok(), "9999999");

    // Input that nobody reads holds nothing up.
    let unread = exec("head -c 1; exit 5").run_with_input(vec![b'x'; 2 << 20]);
    assert_eq!(unread.exits_with(5), "x");

    // A reader that stalls holds the writer back, and loses nothing.
    let mut writer = exec("touch /begun; head -c 3000000 /dev/zero; touch /finished");
    let writer = writer.stdin(Stdio::null()).stdout(Stdio::piped());
    let mut writer = writer.spawn().unwrap();
    wait_until("the writer", || container.rootfs.join("begun").exists());
    container.exec("sleep 1; test ! -e /finished").ok();
    let mut bytes = Vec::new();
    writer
        .stdout
        .take()
        .unwrap()
        .read_to_end(&mut bytes)
        .unwrap();
    assert_eq!(bytes.len(), 3_000_000);
    assert!(writer.wait().unwrap().success());

    // A reader that leaves breaks the writer's pipe. With --detach, runc gives it the pipe itself.
    let mut endless = container.command(&["exec", "--detach"]);
    endless.args(["sh", "-c", "yes; echo $? >/status"]);
    let mut pipeline = sh(r#""$@" | head -n 1"#);
    pipeline.arg(endless.get_program()).args(endless.get_args());
    assert_eq!(pipeline.run().ok(), "y");
    let status = || std::fs::read_to_string(container.rootfs.join("status")).unwrap_or_default();
    wait_until("the writer's end", || !status().is_empty());
    assert_eq!(status(), "141\n");
}

fn podman_carries_every_byte(runtime: Runtime) {
    let podman = Podman(runtime);
    for _ in 0..3 {
        let output = podman.run(&["busybox", "sh", "-c", "seq 200000 >&2"]);
        assert!(
            output.status == 0 && output.stderr == numbers(200_000),
            "{output}"
        );
    }
    let shell = podman.reserve();
    let mut run = shell.run_command(&["--interactive", "busybox", "sh"]);
    assert_eq!(run.run_with_input("echo hi\n").ok(), "hi");

    let container = podman.detach(&["busybox", "sleep", "9999"]);
    let mut count = container.command(&["exec", "--interactive"]);
    let counted = count.args(["wc", "-c"]).run_with_input(vec![0; 9_999_999]);
    assert_eq!(counted.ok(), "9999999");
    // A child that keeps the pipe open does not keep the exec open.
    assert_eq!(container.exec("sleep 9999 & echo left").ok(), "left");
}
