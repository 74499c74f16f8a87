use std::fs;
use std::io::Write;
use std::time::SystemTime;

use runxc_tests::{Container, Run, Running, scratch, sh};

/// Numbers its lines of input, in a file that it keeps open and on stdout.
const COUNTER: &str = "exec 3>/log; n=0
    while read -r line; do n=$((n + 1)); echo $n $line >&3; echo $n $line; done; exit 7";

fn say(running: &mut Running, line: &str, answer: &str) -> impl Write + use<> {
    let mut stdin = running.take_stdin();
    writeln!(stdin, "{line}").unwrap();
    running.wait_for(answer);
    stdin
}

#[test]
fn a_container_goes_on_where_it_was_saved() {
    let container = Container::busybox().cpus(2).sh(COUNTER);
    let mut first = container.spawn();
    let _stdin = say(&mut first, "before", "1 before");
    container.exec("echo kept >/dev/shm/note").ok();
    container.command(&["pause"]).run().ok();
    // Newer podmans pass this.
    container.command(&["checkpoint", "--tcp-close"]).run().ok();
    container
        .command(&["state"])
        .run()
        .fails_with("does not exist");

    let mut second = container.command(&["restore"]).start();
    let stdin = say(&mut second, "after", "2 after");
    let before = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let seen = container.exec("cat /dev/shm/note; nproc; date +%s").ok();
    let (facts, time) = seen.rsplit_once('\n').unwrap();
    assert!(
        facts == "kept\n2" && time.parse::<u64>().unwrap() + 1 >= before,
        "{seen}"
    );
    drop(stdin);
    second.wait().exits_with(7);
    let log = fs::read_to_string(container.rootfs.join("log")).unwrap();
    assert_eq!(log, "1 before\n2 after\n");
}

#[test]
fn a_bad_snapshot_is_refused_with_the_cause_and_the_original_runs_on() {
    let (container, dir) = (Container::busybox().sh(COUNTER), scratch());
    let mut running = container.spawn();
    let mut stdin = say(&mut running, "before", "1 before");
    let save = |path: &str| {
        container
            .command(&["checkpoint", "--leave-running", "--image-path", path])
            .run()
    };
    save("/proc/nowhere").fails_with("cannot write a snapshot");
    save("good").ok();
    let mut modes = sh("stat -c %a good good/runxc.snapshot");
    assert_eq!(modes.current_dir(container.bundle()).run().ok(), "700\n600");
    writeln!(stdin, "after").unwrap();
    running.wait_for("2 after");

    let twin = container.twin();
    let poke = "printf '\\011' | dd of=$2 bs=1 conv=notrunc status=none seek";
    for (damage, cause) in [
        ("truncate -s -1 $2".to_owned(), "cut short"),
        (format!("{poke}=8"), "version 9"),
        (format!("{poke}=$(($(stat -c %s $2) - 3))"), "corrupt"),
        (
            "printf damage | dd of=$2 bs=4096 seek=9 conv=notrunc status=none".into(),
            "corrupt",
        ),
        ("rm $2".into(), "is missing"),
    ] {
        sh(&format!("cp $1 $2; {damage}"))
            .arg(container.bundle().join("good/runxc.snapshot"))
            .arg(dir.path().join("runxc.snapshot"))
            .run()
            .ok();
        let mut restore = twin.command(&["restore", "--detach"]);
        restore
            .arg("--image-path")
            .arg(dir.path())
            .run()
            .fails_with(cause);
        twin.command(&["state"]).run().fails_with("does not exist");
    }
}

#[test]
fn a_bundle_without_one_of_the_volumes_is_refused() {
    let (volume, plain) = (scratch(), Container::busybox().sh(COUNTER));
    let container = plain.twin().bind(&volume, "/data", "rw");
    let mut running = container.spawn();
    let _stdin = say(&mut running, "before", "1 before");
    container.command(&["checkpoint"]).run().ok();
    let mut restore = plain.command(&["restore", "--detach"]);
    restore
        .arg("--image-path")
        .arg(container.bundle().join("checkpoint"));
    restore
        .run()
        .fails_with("the container has a volume at /data");
}
