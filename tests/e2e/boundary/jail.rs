//! What the monitor can reach, as the host's /proc tells it.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use runxc_tests::{Container, Run, json, scratch, sh};

use super::interrupted::processes_of;

fn names_in(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

#[test]
fn the_monitor_has_only_its_containers_files() {
    let (volume, outside) = (scratch(), scratch());
    for name in ["hidden", "proc"] {
        fs::create_dir(volume.path().join(name)).unwrap();
    }
    fs::write(volume.path().join("hidden/secret"), "").unwrap();
    fs::write(volume.path().join("masked"), "secret").unwrap();
    let container = Container::busybox()
        .privileged()
        .sh("echo up; sleep 999")
        .set("/root/readonly", true)
        .bind(volume.path(), "/data", "ro")
        .bind(volume.path(), "/link/volume", "rw")
        .push(
            "/mounts",
            json!({"type": "tmpfs", "source": "tmpfs", "destination": "/data/hidden"}),
        )
        .push("/linux/maskedPaths", "/data/masked");
    // An image whose links point at the host.
    symlink(outside.path(), container.rootfs.join("link")).unwrap();
    fs::remove_dir(container.rootfs.join("dev")).unwrap();
    symlink(
        Path::new("../../..")
            .join(outside.path().strip_prefix("/").unwrap())
            .join("dev"),
        container.rootfs.join("dev"),
    )
    .unwrap();

    // The caller leaks a descriptor and a group, and the volume holds a /proc.
    let run = container.command(&["run"]);
    let script = r#"mount -t proc proc "$0/proc"; exec setpriv --groups=4242 "$@" 7</etc"#;
    let mut running = sh(r#"exec unshare --mount sh -ec "$@""#)
        .arg(script)
        .arg(volume.path())
        .arg(run.get_program())
        .args(run.get_args())
        .current_dir(container.bundle())
        .start();
    running.wait_for("up");
    assert!(
        running
            .stderr()
            .contains("/data/proc is the host kernel's proc")
    );
    assert_eq!(names_in(&outside), [] as [PathBuf; 0]);

    let processes = processes_of(&container);
    let named = |wanted: &str| {
        let (pid, _) = processes
            .iter()
            .find(|(_, name)| name == wanted)
            .expect(wanted);
        PathBuf::from(format!("/proc/{pid}"))
    };
    let (monitor, proxy) = (named("runxc:monitor"), named("runxc:stand-in"));
    for kind in ["mnt", "net", "pid", "ipc", "uts", "cgroup"] {
        let of = |process: &Path| fs::read_link(process.join("ns").join(kind)).unwrap();
        assert!(
            of(&monitor) != of(&proxy) && of(&monitor) != of(Path::new("/proc/self")),
            "{kind}"
        );
    }
    for thread in names_in(monitor.join("task")) {
        let status = fs::read_to_string(thread.join("status")).unwrap();
        // KVM's own workers run no code of the monitor's.
        if !status.starts_with("Name:\tkvm-") {
            for line in [
                "NoNewPrivs:\t1\n",
                "Seccomp:\t2\n",
                "CapBnd:\t00000000800000db\n",
                "CapPrm:\t00000000800000db\n",
                "Groups:\t \n",
            ] {
                assert!(status.contains(line), "no {line:?} in {status}");
            }
        }
    }
    assert!(
        fs::read_to_string(proxy.join("status"))
            .unwrap()
            .contains("CapPrm:\t0000000000001000\n")
    );

    let limits = fs::read_to_string(monitor.join("limits")).unwrap();
    let core = limits.lines().find(|line| line.starts_with("Max core"));
    let core: Vec<_> = core.unwrap().split_whitespace().skip(4).collect();
    assert_eq!(core, ["0", "0", "bytes"]);

    let [tree] = &names_in(monitor.join("root"))[..] else {
        panic!("the jail holds more than one tree");
    };
    for empty in ["proc", "sys", "data/hidden", "data/proc"] {
        assert_eq!(names_in(tree.join(empty)), [] as [PathBuf; 0]);
    }
    assert_eq!(fs::read(tree.join("data/masked")).unwrap(), b"");
    for path in ["../new", "new", "data/new", "data/hidden/new"] {
        let error = fs::write(tree.join(path), "").unwrap_err();
        assert_eq!(
            error.kind(),
            std::io::ErrorKind::ReadOnlyFilesystem,
            "{path}"
        );
    }
    for line in fs::read_to_string(monitor.join("mountinfo"))
        .unwrap()
        .lines()
    {
        assert!(
            line.split(' ').nth(5).unwrap().contains("nosuid,nodev"),
            "{line}"
        );
    }
    let tree_name = format!("/{}", tree.file_name().unwrap().display());
    for descriptor in names_in(monitor.join("fd")) {
        let target = fs::read_link(&descriptor)
            .unwrap_or("/".into())
            .display()
            .to_string();
        let allowed = ["anon_inode:", "socket:", "/memfd:", &tree_name];
        let known = ["/", "/mountinfo", "/null", "/pagemap"].contains(&&*target)
            || allowed.iter().any(|start| target.starts_with(start));
        assert!(known, "{} is {target}", descriptor.display());
    }

    container.command(&["delete", "--force"]).run().ok();
    running.wait().exits_with(137);
    assert_eq!(names_in(&outside), [] as [PathBuf; 0]);
    assert_eq!(names_in(&volume).len(), 3);
}

#[test]
fn a_container_without_rights_gets_a_monitor_without_them() {
    let volume = scratch();
    sh("cd $1; mkdir own; chown 7 own; echo shared >group; chgrp 9 group; chmod 640 group")
        .arg(volume.path())
        .run()
        .ok();
    let container = Container::busybox()
        .sh("cp /data/group /data/own/copy; echo up; sleep 999")
        .set(
            "/process/user",
            json!({"uid": 7, "gid": 8, "additionalGids": [9]}),
        )
        .set("/process/capabilities", json!({}))
        .bind(volume.path(), "/data", "rw");
    let mut running = container.spawn();
    running.wait_for("up");
    let processes = processes_of(&container);
    let (pid, _) = processes
        .iter()
        .find(|(_, name)| name == "runxc:monitor")
        .unwrap();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    for line in [
        "Uid:\t7\t7\t7\t7\n",
        "Groups:\t9 \n",
        "CapPrm:\t0000000000000000\n",
    ] {
        assert!(status.contains(line), "no {line:?} in {status}");
    }

    // The guest kernel lets its root write, so the refusal is the host's.
    let mut as_root = container.command(&["exec", "--user=0:0", "--cap=CAP_DAC_OVERRIDE"]);
    as_root
        .args(["sh", "-c", "echo changed >/data/group"])
        .run()
        .fails_with("Permission denied");
    assert_eq!(fs::read(volume.path().join("group")).unwrap(), b"shared\n");
    assert_eq!(
        fs::read(volume.path().join("own/copy")).unwrap(),
        b"shared\n"
    );
}

/// The proxy runs the hook, so finding the secret there shows that the search works.
#[test]
fn the_monitor_has_no_copy_of_the_config() {
    const SECRET: &str = "TOKEN=only-for-the-hook";
    let hook = json!({"path": "/bin/true", "env": [SECRET]});
    let container = Container::busybox()
        .sh("echo up; sleep 999")
        .set("/hooks", json!({"createContainer": [hook]}));
    let mut running = container.spawn();
    running.wait_for("up");
    let heap_has_it = |name| {
        let process = format!("/proc/{}", container.helper(name).unwrap());
        let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
        let heap = maps.lines().find(|line| line.ends_with("[heap]")).unwrap();
        let mut ends = heap.split([' ', '-']);
        let [start, end] = [(); 2].map(|()| u64::from_str_radix(ends.next().unwrap(), 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        let memory = fs::File::open(format!("{process}/mem")).unwrap();
        memory.read_exact_at(&mut bytes, start).unwrap();
        String::from_utf8_lossy(&bytes).contains(SECRET)
    };
    assert!(heap_has_it("runxc:stand-in"));
    assert!(!heap_has_it("runxc:monitor"));
}
