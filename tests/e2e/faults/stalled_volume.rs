//! A volume whose file system has stopped answering holds up only the processes that use it.

use std::fs;
use std::path::PathBuf;

use runxc_tests::{Container, Counter, Run, Running, scratch, sh, signal, wait_until};
use rustix::process::Signal;
use tempfile::TempDir;

/// A FUSE file system that the host's kernel does not cache.
struct Fuse {
    server: Running,
    dir: TempDir,
}

impl Fuse {
    fn mount() -> Self {
        let dir = scratch();
        let script = "mkdir files mount; for n in $(seq 20); do echo $n >files/$n; done
            exec bindfs -f -o attr_timeout=0,entry_timeout=0,direct_io files mount";
        let server = sh(script).current_dir(&dir).start();
        let fuse = Self { server, dir };
        wait_until("the mount", || fuse.path("1").exists());
        fuse
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("mount").join(name)
    }

    /// The server goes on when the result is dropped, so that a failed test can clean up.
    fn stall(&self) -> Stall {
        signal(self.server.pid(), Signal::STOP);
        Stall(self.server.pid())
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        let _ = sh("umount --lazy $1").arg(self.path("")).run();
    }
}

struct Stall(u32);

impl Drop for Stall {
    fn drop(&mut self) {
        signal(self.0, Signal::CONT);
    }
}

fn start(fuse: &Fuse) -> (Container, Counter, Running) {
    let container = Container::busybox()
        .bind(fuse.path(""), "/stalled", "rw")
        .bind(fuse.path("20"), "/etc/single", "ro");
    let (container, counter) = Counter::in_container(container, "count");
    let mut running = container.spawn();
    running.wait_for("ready");
    (container, counter, running)
}

/// Returns once `count` processes wait for the host.
fn use_volume(container: &Container, script: &str, count: usize) -> Running {
    let mut exec = container.command(&["exec"]);
    let users = exec.args(["sh", "-c", script]).start();
    wait_until("the processes to wait", || {
        let list = container
            .exec("cat /proc/[0-9]*/stat 2>/dev/null || :")
            .ok();
        list.matches("(cat) ").count() == count
    });
    users
}

#[test]
fn all_else_goes_on() {
    let fuse = Fuse::mount();
    let (container, counter, mut running) = start(&fuse);
    let stall = fuse.stall();
    // More than there are file threads.
    let script = "for n in $(seq 9); do cat /stalled/$n & done; cat /etc/single; wait";
    let mut readers = use_volume(&container, script, 10);

    counter.assert_goes_on();
    let script = "echo new >/etc/new; sync /etc/new; witness flock 0 </etc/new; cat /etc/new; echo /st* /etc/s*e";
    assert_eq!(container.exec(script).ok(), "new\n/stalled /etc/single");
    assert_eq!(
        fs::read(container.rootfs.join("etc/new")).unwrap(),
        b"new\n"
    );
    let stats = container.command(&["events", "--stats"]).run().json();
    assert!(
        stats["data"]["pids"]["current"].as_u64() > Some(10),
        "{stats}"
    );
    container.command(&["pause"]).run().ok();
    let paused_at = counter.check();
    assert_eq!(container.status(), "paused");
    assert_eq!(counter.check(), paused_at);
    container.command(&["resume"]).run().ok();
    counter.assert_goes_on();

    assert_eq!(readers.stdout(), "");
    drop(stall);
    let mut read: Vec<u32> = (readers.wait().ok().lines()).flat_map(str::parse).collect();
    read.sort_unstable();
    assert_eq!(read, [1, 2, 3, 4, 5, 6, 7, 8, 9, 20]);

    let _stall = fuse.stall();
    let _reader = use_volume(&container, "cat /stalled/10; :", 1);
    container.kill("KILL");
    running.wait().exits_with(137);
}

#[test]
#[ignore = "long"]
fn a_file_that_is_being_closed_or_synced_holds_up_no_other() {
    let fuse = Fuse::mount();
    let (container, counter, _running) = start(&fuse);
    for last_step in [
        "exec 3<&-",
        "witness flock 3",
        "dd of=/dev/fd/4 count=0 conv=fsync,notrunc",
    ] {
        let script =
            format!("exec 3</stalled/1 4>>/stalled/2; echo open; read x; echo go; {last_step}");
        let mut user = container
            .command(&["exec"])
            .args(["sh", "-ec", &script])
            .start();
        let mut stdin = user.take_stdin();
        user.wait_for("open");
        let stall = fuse.stall();
        std::io::Write::write_all(&mut stdin, b"\n").unwrap();
        user.wait_for("go");
        counter.assert_goes_on();
        assert_eq!(
            container
                .exec("echo a >/a; sync /a; witness flock 0 </a; cat /a")
                .ok(),
            "a"
        );
        drop(stall);
        user.wait().ok();
    }
}

#[test]
#[ignore = "long"]
fn a_checkpoint_fails_and_harms_nothing() {
    let fuse = Fuse::mount();
    let (container, counter, _running) = start(&fuse);
    let stall = fuse.stall();
    let mut reader = use_volume(&container, "cat /stalled/1; :", 1);
    let saved = container.command(&["checkpoint"]).run();
    saved.fails_with("it may be waiting for a volume");
    counter.assert_goes_on();
    drop(stall);
    assert_eq!(reader.wait().ok(), "1");
}
