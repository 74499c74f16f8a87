//! `--copy-files`, between hosts that share no storage.

use std::fs;
use std::path::Path;

use runxc_tests::{Container, Counter, Hosts, Run, scratch, sh, wait_until};

const FILL: &str = "cd /data; mkdir -p dir/deep; head -c 3m /dev/urandom >dir/big; ln dir/big link; ln -s ../none symlink
    dd if=/dev/urandom of=sparse bs=4k seek=9999 count=1; mkfifo fifo; touch -d 2001-01-01 owned
    chown 7:8 owned; chmod 4751 owned; rm /bin/vi; echo changed >/etc/passwd.new";

/// All that must be equal, but for the times of what is still being written.
fn describe(top: &Path) -> String {
    let script = r#"cd "$1"
        find . ! -name count -printf '%p %y %m %U:%G %T@ %l\n' | sort
        find . -type f ! -name count -printf '%p %n %s %b\n' -exec md5sum {} + | sort
        getfattr --no-dereference --recursive --dump . | sort"#;
    sh(script).arg(top).run().ok()
}

#[test]
fn the_root_and_a_volume_arrive_exact_there_and_back() {
    let script = "echo deleted >/data/gone; exec 5</data/gone; rm /data/gone; exec /programs/witness lock /count";
    let container = Counter::in_container(Container::busybox(), "lock")
        .0
        .sh(script);
    let container = ["CAP_CHOWN", "CAP_FOWNER", "CAP_FSETID", "CAP_DAC_OVERRIDE"]
        .into_iter()
        .fold(container, Container::capability);
    let dirs = [(); 2].map(|()| scratch());
    let hosts = Hosts::around(container)
        .apart()
        .with_volume(dirs.each_ref().map(|dir| dir.path()), "rw");
    let mut output = hosts.sides[0].spawn();
    output.wait_for("ready");
    hosts.sides[0].exec(FILL).ok();
    sh("setfattr --name user.note --value kept $1/dir")
        .arg(dirs[0].path())
        .run()
        .ok();
    fs::write(dirs[1].path().join("stale"), "").unwrap();

    for side in [1, 0] {
        let (_, _output) = hosts.move_to(side, &[]);
        let counter = Counter(hosts.sides[side].rootfs.join("count"));
        counter.assert_goes_on();
        assert!(fs::File::open(&counter.0).unwrap().try_lock().is_err());
        assert_eq!(describe(dirs[0].path()), describe(dirs[1].path()));
        assert_eq!(
            describe(hosts.sides[0].rootfs.path()),
            describe(hosts.sides[1].rootfs.path())
        );
        let deleted = "cat /proc/1/fd/5; echo more >>/data/link; mv /data/dir /data/new; mv /data/new /data/dir";
        assert_eq!(hosts.sides[side].exec(deleted).ok(), "deleted");
    }
    assert!(
        !dirs[0].path().join("stale").exists() && !hosts.sides[1].rootfs.join("bin/vi").exists()
    );
}

/// A store raises no event and need not move the file's times, and the last pass goes by those.
#[test]
fn the_last_store_to_a_shared_mapping_arrives() {
    let dirs = [(); 2].map(|()| scratch());
    fs::write(dirs[0].path().join("memory"), [0; 8]).unwrap();
    let script = "(echo map 1; echo load 0; echo count 0 999999999999) | shared_memory /data &
        exec sleep 1d";
    let container = Container::busybox().install("shared_memory").sh(script);
    let hosts = Hosts::around(container).apart();
    let hosts = hosts.with_volume(dirs.each_ref().map(|dir| dir.path()), "rw");
    let _output = hosts.sides[0].spawn();
    let count = |side: usize| {
        let bytes = fs::read(dirs[side].path().join("memory")).unwrap();
        u64::from_le_bytes(bytes.try_into().unwrap())
    };
    wait_until("it counts", || count(0) > 0);
    let _output = hosts.move_to(1, &[]);
    wait_until("it counts on", || count(1) > count(0));
}

fn refusal(hosts: &Hosts, cause: &str) {
    let mut receiver = hosts.receive(1);
    let to = format!("unix:{}", hosts.socket(1).display());
    hosts
        .migrate(0, &["send", "--to", &to])
        .run()
        .fails_with(cause);
    assert_ne!(receiver.wait().status, 0);
    assert_eq!(hosts.statuses(), ["running", "absent"]);
}

#[test]
fn a_volume_that_lacks_room_or_is_read_only_and_differs_is_refused_untouched() {
    let dirs = [(); 2].map(|()| scratch());
    let hosts = Hosts::around(Container::busybox().sh("echo up; exec sleep 1d")).apart();
    let hosts = hosts.with_volume(dirs.each_ref().map(|dir| dir.path()), "ro");
    fs::write(dirs[0].path().join("file"), vec![1; 3 << 20]).unwrap();
    let mut output = hosts.sides[0].spawn();
    output.wait_for("up");
    fs::write(dirs[1].path().join("file"), "its own").unwrap();
    refusal(&hosts, "\"file\": it is not the same on both hosts");
    assert_eq!(
        fs::read_to_string(dirs[1].path().join("file")).unwrap(),
        "its own"
    );

    sh("mount -t tmpfs -o size=1m small $1")
        .arg(dirs[1].path())
        .run()
        .ok();
    let refused =
        std::panic::catch_unwind(|| refusal(&hosts, "needs 3 MiB of space, and 1 MiB are free"));
    let left = fs::read_dir(dirs[1].path()).unwrap().count();
    sh("umount --lazy $1").arg(dirs[1].path()).run().ok();
    assert!(refused.is_ok() && left == 0);
}
