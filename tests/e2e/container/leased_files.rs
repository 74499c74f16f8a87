//! A file that is opened often is opened without asking the host, and nobody can tell.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt, chown};
use std::path::Path;
use std::thread::{self, sleep};
use std::time::{Duration, UNIX_EPOCH};

use runxc_tests::workloads::Connection;
use runxc_tests::{Runtime, on_both, scratch};
use rustix::fs::{XattrFlags, setxattr};

use super::busybox;

on_both!(
    a_leased_file_shows_each_change_at_once_and_can_be_locked,
    a_write_through_a_name_that_has_gone_shows_at_once,
    a_sticky_directory_goes_by_the_latest_owner,
    only_the_latest_owner_sets_an_acl,
);

fn a_leased_file_shows_each_change_at_once_and_can_be_locked(runtime: Runtime) {
    let replace = |path: &Path| {
        fs::write(path.with_extension("next"), "replaced").unwrap();
        fs::rename(path.with_extension("next"), path).unwrap();
    };
    type Change = fn(&Path);
    let changes: [(&str, Change); 4] = [
        ("new", |path| fs::write(path, "new").unwrap()),
        ("longer", |path| fs::write(path, "longer").unwrap()),
        ("replaced", replace),
        ("ENOENT", |path| fs::remove_file(path).unwrap()),
    ];
    let volume = scratch();
    let on_host = |name| volume.path().join(name);
    for name in changes
        .iter()
        .map(|change| change.0)
        .chain(["lock", "program"])
    {
        fs::write(on_host(name), "old").unwrap();
    }
    let container = busybox(runtime).bind(&volume, "/data", "rw");
    let container = container.program(&["leased_files"]);
    let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
    let mut ask = |verb: &str, name: &str| {
        program.send(&format!("{verb} /data/{name}\n")).unwrap();
        program.line().unwrap()
    };
    // A file that has just changed has only a short lease.
    sleep(Duration::from_secs(3));

    for (name, change) in changes {
        let requests: u32 = ask("count", name).parse().unwrap();
        assert!(runtime == Runtime::Runc || requests < 500, "{requests}");
        change(&on_host(name));
        assert_eq!(ask("read", name), name);
    }

    ask("count", "program");
    assert_eq!(ask("capabilities", "program"), "-1");
    // Revision 2, and CAP_CHOWN permitted.
    let value = [0x0200_0000u32, 1, 0, 0, 0].map(u32::to_le_bytes).concat();
    let name = "security.capability";
    setxattr(on_host("program"), name, &value, XattrFlags::empty()).unwrap();
    assert_eq!(ask("capabilities", "program"), "20");
    ask("write", "program");
    assert_eq!(ask("capabilities", "program"), "-1");

    ask("count", "lock");
    let file = File::open(on_host("lock")).unwrap();
    assert_eq!(ask("lock", "lock"), "locked");
    assert!(file.try_lock_shared().is_err());
    assert_eq!(ask("close", "lock"), "closed");
    file.try_lock().unwrap();
}

#[test]
fn a_write_waits_for_the_host_only_beside_another_writer() {
    let volume = scratch();
    let file = File::create(volume.path().join("log")).unwrap();
    let container = busybox(Runtime::Runxc).bind(&volume, "/data", "rw");
    let container = container.program(&["leased_files"]);
    let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
    let mut answers_for_1000_writes = || -> u32 {
        program.send("write /data/log\n").unwrap();
        program.line().unwrap().parse().unwrap()
    };
    let answers = answers_for_1000_writes();
    assert!(answers < 500, "{answers}");

    file.write_all_at(b"x", 0).unwrap();
    let answers = thread::scope(|scope| {
        let writer = scope.spawn(answers_for_1000_writes);
        while !writer.is_finished() {
            file.write_all_at(b"x", 0).unwrap();
            sleep(Duration::from_millis(200));
        }
        writer.join().unwrap()
    });
    // Each asks what the other has done, and then writes.
    assert!((500..2500).contains(&answers), "{answers}");
}

fn a_write_through_a_name_that_has_gone_shows_at_once(runtime: Runtime) {
    let volume = scratch();
    let [gone, kept] = ["gone", "kept"].map(|name| volume.path().join(name));
    let file = File::create(&gone).unwrap();
    file.write_all_at(b"old", 0).unwrap();
    fs::hard_link(&gone, kept).unwrap();
    fs::remove_file(gone).unwrap();
    // For the longest lease.
    file.set_modified(UNIX_EPOCH).unwrap();
    let container = busybox(runtime).bind(&volume, "/data", "rw");
    let container = container.program(&["leased_files"]);
    let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
    for contents in ["old", "new"] {
        program.send("read /data/kept\n").unwrap();
        assert_eq!(program.line().unwrap(), contents);
        file.write_all_at(b"new", 0).unwrap();
    }
}

fn a_sticky_directory_goes_by_the_latest_owner(runtime: Runtime) {
    let volume = scratch();
    fs::set_permissions(&volume, fs::Permissions::from_mode(0o1777)).unwrap();
    let container = busybox(runtime).bind(&volume, "/data", "rw");
    let container = container.set("/process/user/uid", 1000).args(&["sh"]);
    let mut shell = Connection::through(&mut container.command(&["run"])).unwrap();
    shell.ask("touch /data/file; echo $?\n", &["0"]).unwrap();
    for (owner, status) in [(1001, "1"), (1000, "0")] {
        chown(volume.path().join("file"), Some(owner), None).unwrap();
        // Unlike rm, it does not look at the file first.
        let unlink = "unlink /data/file 2>/dev/null; echo $?\n";
        shell.ask(unlink, &[status]).unwrap();
    }
}

fn only_the_latest_owner_sets_an_acl(runtime: Runtime) {
    let volume = scratch();
    let file = volume.path().join("file");
    fs::write(&file, "").unwrap();
    fs::set_permissions(&volume, fs::Permissions::from_mode(0o755)).unwrap();
    let container = busybox(runtime).bind(&volume, "/data", "rw");
    let container = container.install("set_acl").set("/process/user/uid", 1000);
    let container = container.args(&["/programs/set_acl", "/data/file"]);
    let mut program = Connection::through(&mut container.command(&["run"])).unwrap();
    for (owner, answer) in [(1000, "set"), (1001, "EPERM"), (1000, "set")] {
        chown(&file, Some(owner), None).unwrap();
        program.ask("\n", &[answer]).unwrap();
    }
}
