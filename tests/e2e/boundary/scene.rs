//! What every attack by a guest is checked against: the host's files, a neighbour, and clean-up.

use std::io::Write;
use std::path::Path;
use std::process::ChildStdin;

use runxc_tests::{Container, Run, Running, scratch, sh, wait_until};
use tempfile::TempDir;

pub struct Scene {
    /// Holds the volumes `ro` and `rw`, and `outside`, which no container is given.
    dir: TempDir,
    requests: ChildStdin,
    served: u32,
    answers: Running,
    _neighbour: Container,
}

impl Scene {
    pub fn new() -> Self {
        let dir = scratch();
        sh(r#"mkdir ro rw outside
            echo original | tee ro/file > outside/secret
            mknod rw/null c 1 3
            ln -s "$PWD/outside" rw/link"#)
        .current_dir(&dir)
        .run()
        .ok();
        let neighbour = Container::busybox()
            .bind(dir.path().join("ro"), "/data", "ro")
            .sh("while read -r request; do echo $request $(cat /data/file); done");
        let mut answers = neighbour.spawn();
        let requests = answers.take_stdin();
        Self {
            dir,
            requests,
            served: 0,
            answers,
            _neighbour: neighbour,
        }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A privileged container with a read-only root and the two volumes.
    pub fn attacker(&self) -> Container {
        Container::busybox()
            .privileged()
            .set("/root/readonly", true)
            .bind(self.dir().join("ro"), "/ro", "ro")
            .bind(self.dir().join("rw"), "/rw", "rw")
    }

    #[track_caller]
    pub fn assert_neighbour_serves(&mut self) {
        self.served += 1;
        writeln!(self.requests, "{}", self.served).unwrap();
        self.answers
            .wait_for(&format!("{} original\n", self.served));
    }

    /// Starts the attacker, waits until it prints `cue`, and hands it to `attack`, which must
    /// leave it ended and deleted.
    #[track_caller]
    pub fn play(
        &mut self,
        attacker: &Container,
        cue: &str,
        attack: impl FnOnce(&mut Self, &mut Running),
    ) {
        let before = snapshot(self.dir());
        let mut running = attacker.spawn();
        running.wait_for(cue);
        let processes = processes_of(attacker);
        assert!(!processes.is_empty());

        attack(self, &mut running);

        self.assert_neighbour_serves();
        assert_eq!(snapshot(self.dir()), before);
        assert!(!attacker.rootfs.join("new").exists());
        wait_until("the processes to be reaped", || {
            processes
                .iter()
                .all(|pid| !Path::new("/proc").join(pid).exists())
        });
        let leftovers = sh(
            r#"find /sys/fs/cgroup -maxdepth 2 -name "$1" 2> /dev/null || true
            find "$2/state" -name "*$1*"
            grep -F -e "$2" -e "$3" /proc/self/mountinfo || true"#,
        )
        .arg(&attacker.id)
        .args([attacker.bundle(), attacker.rootfs.path()])
        .run();
        assert_eq!(leftovers.ok(), "");
    }
}

/// The host's processes in the container's cgroup.
pub fn processes_of(container: &Container) -> Vec<String> {
    let mut find = sh(r#"grep -ls "/$1" /proc/[0-9]*/cgroup | cut -d/ -f3 || true"#);
    find.arg(&container.id)
        .run()
        .ok()
        .lines()
        .map(Into::into)
        .collect()
}

/// Names, types, modes, owners, times of change and contents.
fn snapshot(dir: &Path) -> String {
    sh("find . -printf '%p %M %U %n %C@\n' -type f -exec cat {} ';'")
        .current_dir(dir)
        .run()
        .ok()
}
