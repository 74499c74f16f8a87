//! A file that is opened often is opened without asking the host, and nobody can tell.

use std::fs::{self, File};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use runxc_tests::workloads::Connection;
use runxc_tests::{Runtime, on_both, scratch};
use rustix::fs::{XattrFlags, setxattr};

use super::busybox;

on_both!(a_leased_file_shows_each_change_at_once_and_can_be_locked);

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
        let interrupts: u32 = ask("count", name).parse().unwrap();
        assert!(runtime == Runtime::Runc || interrupts < 500, "{interrupts}");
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
    // A write takes them away, and need not ask for them each time.
    let interrupts: u32 = ask("write", "program").parse().unwrap();
    assert!(
        runtime == Runtime::Runc || interrupts < 1500,
        "{interrupts}"
    );
    assert_eq!(ask("capabilities", "program"), "-1");

    ask("count", "lock");
    let file = File::open(on_host("lock")).unwrap();
    assert_eq!(ask("lock", "lock"), "locked");
    assert!(file.try_lock_shared().is_err());
    assert_eq!(ask("close", "lock"), "closed");
    file.try_lock().unwrap();
}
