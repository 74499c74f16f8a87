//! inotify tells a container of the host's changes, and of its own only once.

use runxc_tests::{Run, Runtime, on_both, scratch, sh};

use super::busybox;

on_both!(a_watcher_hears_each_change_of_the_host_and_its_own);

fn a_watcher_hears_each_change_of_the_host_and_its_own(runtime: Runtime) {
    let volume = scratch();
    let on_host = |script| sh(script).current_dir(&volume).run().ok();
    on_host("mkdir dir sub; touch file");
    let container = busybox(runtime).bind(&volume, "/v", "rw");
    let container = container.program(&["all_file_events", "/v/dir", "/v/file", "/v/sub"]);
    let mut watcher = container.spawn();
    let mut expected = "watching\n".to_owned();
    watcher.wait_for(&expected);
    for (is_own, script, events) in [
        (
            false,
            "echo >dir/a",
            "dir CREATE a,dir MODIFY a,dir CLOSE_WRITE a",
        ),
        (
            true,
            "echo >dir/b",
            "dir CREATE b,dir MODIFY b,dir CLOSE_WRITE b",
        ),
        (false, "mv dir/a dir/c", "dir MOVED_FROM a,dir MOVED_TO c"),
        (false, "chmod 600 dir/b", "dir ATTRIB b"),
        (true, "rm dir/b", "dir DELETE b"),
        (false, "echo >>file", "file MODIFY,file CLOSE_WRITE"),
        (
            false,
            "mv dir/c file",
            "dir MOVED_FROM c,file ATTRIB,file DELETE_SELF,file IGNORED",
        ),
        (false, "rmdir sub", "sub DELETE_SELF,sub IGNORED"),
    ] {
        match is_own {
            true => container.exec(&format!("cd /v; {script}")).ok(),
            false => on_host(script),
        };
        let events = events.replace(',', "\n") + "\n";
        expected += &events;
        watcher.wait_for(events.lines().last().unwrap());
        assert_eq!(watcher.stdout().trim_end(), expected.trim_end(), "{script}");
    }
}
