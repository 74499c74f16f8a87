//! The commands that podman carries out itself, or with little help from the runtime.

use std::fs;

use runxc_tests::{Podman, Run, Runtime, on_both, scratch, unique_name};

on_both!(
    #[ignore = "long"]
    on_a_running_container,
    #[ignore = "long"]
    build,
);

/// Removes an image when dropped.
struct Image(Podman, String);

impl Drop for Image {
    fn drop(&mut self) {
        let _ = self.0.command(&["rmi", "--force", &self.1]).run();
    }
}

fn on_a_running_container(runtime: Runtime) {
    let podman = Podman(runtime);
    let image = Image(podman, unique_name());
    let health = ["--health-cmd=test -e /made", "--health-interval=disable"];
    let container = podman.detach(
        &[
            &health[..],
            &["--init", "--memory=128m", "busybox", "sleep", "999"],
        ]
        .concat(),
    );
    let verb = |words: &[&str]| container.command(words).run();
    verb(&["healthcheck", "run"]).exits_with(1);

    let dir = scratch();
    let (inside, outside) = (
        |path| format!("{}:{path}", container.name),
        |name| dir.path().join(name),
    );
    fs::write(outside("in"), "copied").unwrap();
    podman
        .command(&["cp"])
        .arg(outside("in"))
        .arg(inside("/in"))
        .run()
        .ok();
    let first = container
        .exec("tr a-z A-Z </in >/made; rm /bin/vi; cat /proc/1/comm")
        .ok();
    assert!(first.contains("init"), "{first}");
    podman
        .command(&["cp", &inside("/made")])
        .arg(outside("out"))
        .run()
        .ok();
    assert_eq!(fs::read_to_string(outside("out")).unwrap(), "COPIED");
    verb(&["healthcheck", "run"]).ok();

    let mut changes: Vec<_> = verb(&["diff"]).ok().lines().map(str::to_owned).collect();
    changes.retain(|line| !line.starts_with("C "));
    changes.sort();
    assert_eq!(changes, ["A /in", "A /made", "D /bin/vi"]);

    let usage = verb(&[
        "stats",
        "--no-stream",
        "--format={{.ContainerStats.MemUsage}}",
    ])
    .ok();
    assert!(
        (1..256 << 20).contains(&usage.parse::<u64>().unwrap()),
        "{usage}"
    );
    verb(&["update", "--memory=96m"]).ok();
    assert_eq!(
        container.exec("cat /sys/fs/cgroup/memory.max").ok(),
        (96 << 20).to_string()
    );

    container
        .command(&["commit", "--pause"])
        .arg(&image.1)
        .run()
        .ok();
    verb(&["restart", "--time=60"]).ok();
    assert_eq!(container.exec("cat /made").ok(), "COPIED");
    verb(&["stop", "--time=60"]).ok();
    assert_eq!(container.inspect("{{.State.ExitCode}}"), "143");
    assert_eq!(
        podman
            .run(&[&image.1, "sh", "-ec", "test ! -e /bin/vi; cat /made"])
            .ok(),
        "COPIED"
    );
}

fn build(runtime: Runtime) {
    let podman = Podman(runtime);
    let (image, context) = (Image(podman, unique_name()), scratch());
    let steps = "FROM busybox\nRUN id -u >/built; ls /proc >/seen\nUSER 7\nRUN id -u >/tmp/user\n";
    fs::write(context.path().join("Containerfile"), steps).unwrap();
    let build = [
        "build",
        "--network=private",
        "--cpu-quota=100000",
        "--layers=false",
        "--tag",
        &image.1,
    ];
    podman.command(&build).arg(context.path()).run().ok();
    let script = "cat /built /tmp/user; grep -c xlibos /seen || :";
    let in_vm = u8::from(runtime == Runtime::Runxc);
    assert_eq!(
        podman.run(&[&image.1, "sh", "-ec", script]).ok(),
        format!("0\n7\n{in_vm}")
    );
}
