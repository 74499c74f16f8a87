//! A FIFO in a volume, or as one, carries data between the host and the container.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use runxc_tests::{Run, Runtime, on_both, scratch, sh};
use rustix::fs::OFlags;

use super::{busybox, idle};

on_both!(
    bytes_cross_either_way_whichever_end_opens_first,
    what_is_written_just_before_the_exit_arrives,
);

fn bytes_cross_either_way_whichever_end_opens_first(runtime: Runtime) {
    let volume = scratch();
    let (container, _running) = idle(busybox(runtime).bind(&volume, "/v", "rw"));
    let on_host = |script: &str| sh(script).current_dir(&volume).start();
    let inside = |script: &str| {
        let script = format!("cd /v; {script}");
        container
            .command(&["exec"])
            .args(["sh", "-ec", &script])
            .start()
    };
    on_host("mkfifo in").wait().ok();
    inside("mkfifo out").wait().ok();

    let mut reader = inside("echo waiting; for _ in 1 2; do wc -l <in; done");
    reader.wait_for("waiting");
    on_host("seq 100000 >in").wait().ok();
    reader.wait_for("100000");
    on_host(": >in").wait().ok();
    assert_eq!(reader.wait().ok(), "waiting\n100000\n0");

    let mut writer = inside("echo waiting; seq 100000 >out");
    writer.wait_for("waiting");
    assert_eq!(on_host("wc -l <out").wait().ok(), "100000");
    writer.wait().ok();

    // Each side opens both before it writes.
    let mut server = inside("exec 3<in 4>out; tr a-z A-Z <&3 >&4");
    let asked = on_host("exec 3>in 4<out; echo word >&3; exec 3>&-; cat <&4").wait();
    assert_eq!(asked.ok(), "WORD");
    server.wait().ok();

    let mut endless = inside("yes >out || echo broken");
    assert_eq!(on_host("head -n 1 out").wait().ok(), "y");
    assert_eq!(endless.wait().ok(), "broken");
    assert_eq!(
        inside("echo local >out & cat out; wait").wait().ok(),
        "local"
    );
}

fn what_is_written_just_before_the_exit_arrives(runtime: Runtime) {
    let dir = scratch();
    sh("mkfifo pipe").current_dir(&dir).run().ok();
    let path = fs::canonicalize(dir.path().join("pipe")).unwrap();
    let mut options = File::options();
    options
        .read(true)
        .custom_flags(OFlags::NONBLOCK.bits() as i32);
    let (mut reader, mut text) = (options.open(&path).unwrap(), String::new());
    let container = busybox(runtime).bind(&path, "/pipe", "ro");
    let output = container.sh("echo one >/pipe; exec echo two >/pipe").run();
    assert_eq!((output.ok(), output.stderr), Default::default());
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text, "one\ntwo\n");
}
