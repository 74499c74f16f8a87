//! Whenever runxc or its helpers are killed, and when the disk is full, `delete --force` removes
//! all that is left, and the ID can be used again.

use std::fs;
use std::path::Path;
use std::process::Command;

use runxc_tests::{Container, Network, Output, Run, sh, wait_until};
use rustix::process::{Pid, Signal, kill_process};

/// The system calls with which a command changes something, or hands work to another process.
const STEPS: [&str; 10] = [
    "mkdir",
    "rename",
    "clone",
    "clone3",
    "sendmsg",
    "sendto",
    "pidfd_send_signal",
    "unlink",
    "rmdir",
    "bind",
];

/// The live processes of runxc that have this container's ID among their arguments, with their names.
pub fn processes_of(container: &Container) -> Vec<(i32, String)> {
    let describe = |path: &Path| {
        let pid = path.file_name()?.to_str()?.parse().ok()?;
        let name = fs::read_to_string(path.join("comm"))
            .ok()
            .filter(|name| name.starts_with("runxc"))?;
        let words = fs::read_to_string(path.join("cmdline")).ok()?;
        words
            .contains(&container.id)
            .then(|| (pid, name.trim().to_owned()))
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries
        .filter_map(|entry| describe(&entry.path()))
        .collect()
}

#[track_caller]
pub fn assert_gone(container: &Container, network: &Network) {
    wait_until("the container's processes to end", || {
        processes_of(container).is_empty()
    });
    let id = &container.id;
    for path in [
        container.bundle().join("state"),
        "/sys/fs/cgroup".into(),
        "/sys/fs/cgroup/memory".into(),
    ] {
        assert!(
            !path.join(id).exists(),
            "{id} is left in {}",
            path.display()
        );
    }
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert!(
        !mounts.contains(container.rootfs.path().to_str().unwrap()),
        "{mounts}"
    );
    assert_eq!(traces_in(network), (false, false));
}

/// Whether the container's namespace has a tap, and whether it has traffic filters.
fn traces_in(network: &Network) -> (bool, bool) {
    let mut list = Command::new("nsenter");
    list.arg(format!("--net={}", network.server_namespace().display()));
    let script = "ip -details link; tc qdisc";
    let left = list.args(["sh", "-ec", script]).run().ok();
    assert!(left.contains("eth0"), "{left}");
    (left.contains("tun type tap"), left.contains("ffff:"))
}

struct Subject {
    container: Container,
    network: Network,
}

impl Subject {
    fn new() -> Self {
        let network = Network::create();
        let container = Container::busybox().memory_mib(32).args(&["sleep", "9999"]);
        let container = container.namespace("network", network.server_namespace());
        Self { container, network }
    }

    fn subcommand(&self, words: &[&str]) -> Output {
        self.container.command(words).run()
    }

    #[track_caller]
    fn clean(&self) {
        self.subcommand(&["delete", "--force"]).ok();
        assert_gone(&self.container, &self.network);
    }

    fn reuse(&self) {
        self.subcommand(&["run", "--detach"]).ok();
        assert_eq!(self.container.exec("echo again").ok(), "again");
        assert_eq!(traces_in(&self.network), (true, true));
        self.clean();
    }

    /// strace follows runxc itself, and not its helpers.
    fn traced(&self, subcommand: Command, options: &[String]) -> Command {
        let mut strace = Command::new("strace");
        strace
            .arg("-qq")
            .args(options)
            .arg(subcommand.get_program())
            .args(subcommand.get_args());
        strace.current_dir(self.container.bundle());
        strace
    }

    /// Raises `signal` at the `nth` use of a system call.
    fn signalled(&self, subcommand: &str, call: &str, nth: usize, signal: &str) -> Command {
        let inject = format!("--inject={call}:signal={signal}:when={nth}");
        self.traced(
            self.command(subcommand),
            &[format!("--trace={call}"), inject],
        )
    }

    fn command(&self, subcommand: &str) -> Command {
        let mut command = self
            .container
            .command(&subcommand.split(' ').collect::<Vec<_>>());
        command.args((subcommand == "exec").then_some("true"));
        command
    }

    /// Runs `subcommand` once to learn its steps, and then once to `interrupt` each.
    fn at_each_step(
        &self,
        before: &[&str],
        subcommand: &str,
        interrupt: fn(&Self, &str, &str, usize) -> bool,
    ) {
        let prepare = || {
            if !before.is_empty() {
                self.subcommand(before).ok();
            }
        };
        prepare();
        let trace = self
            .traced(
                self.command(subcommand),
                &[format!("--trace={}", STEPS.join(","))],
            )
            .run();
        trace.ok();
        self.clean();

        let mut reached = 0;
        for call in STEPS {
            let uses = trace
                .stderr
                .lines()
                .filter(|line| line.starts_with(&format!("{call}(")));
            for nth in 1..=uses.count() {
                prepare();
                reached += usize::from(interrupt(self, subcommand, call, nth));
                self.clean();
            }
        }
        println!("{subcommand} was interrupted at {reached} steps");
        assert!(reached >= 3, "{trace}");
        self.reuse();
    }

    fn kill_runxc(&self, subcommand: &str, call: &str, nth: usize) -> bool {
        let output = self.signalled(subcommand, call, nth, "KILL").run();
        assert!([0, 137].contains(&output.status), "{output}");
        output.status == 137
    }

    /// Stops runxc at the step, kills the monitor if there is one yet, and lets runxc go on.
    fn kill_monitor(&self, subcommand: &str, call: &str, nth: usize) -> bool {
        let mut running = self.signalled(subcommand, call, nth, "STOP").start();
        let stopped =
            |running: &runxc_tests::Running| running.stderr().contains("stopped by SIGSTOP");
        wait_until("the step", || running.has_ended() || stopped(&running));
        let reached = stopped(&running);
        if reached {
            self.signal("runxc:monitor", Signal::KILL);
            self.signal("runxc", Signal::CONT);
        }
        let output = running.wait();
        assert!(!output.stderr.contains("panicked"), "{output}");
        reached
    }

    fn signal(&self, wanted: &str, signal: Signal) {
        for (pid, _) in processes_of(&self.container)
            .iter()
            .filter(|(_, name)| name == wanted)
        {
            let _ = kill_process(Pid::from_raw(*pid).unwrap(), signal);
        }
    }
}

#[test]
fn a_few_kills_and_a_full_disk() {
    let subject = Subject::new();
    assert!(subject.kill_runxc("create", "sendmsg", 3));
    subject.clean();

    let state = subject.container.bundle().join("state");
    // Each size lets `create` get further.
    let script = r#"state=$1; shift
        for limit in nr_inodes=1 nr_inodes=2 nr_inodes=3 nr_inodes=5 size=4k size=8k; do
            mount -t tmpfs -o $limit full "$state"
            if "$@" 2>errors; then exit 1; fi
            grep -i 'no space left' errors
            test -z "$(ls -A "$state")"
            umount "$state"
        done"#;
    let create = subject.command("create");
    let mut full = sh(r#"exec unshare --mount sh -exc "$@""#);
    full.args([script, "sh"])
        .arg(state)
        .arg(create.get_program())
        .args(create.get_args());
    full.current_dir(subject.container.bundle()).run().ok();
    assert_gone(&subject.container, &subject.network);

    let mut running = subject.container.spawn();
    wait_until("it to run", || {
        subject.subcommand(&["state"]).stdout.contains("running")
    });
    assert_eq!(subject.container.exec("echo again").ok(), "again");
    assert_eq!(traces_in(&subject.network), (true, true));
    subject.signal("runxc:monitor", Signal::KILL);
    running.wait().exits_with(137);
    assert_gone(&subject.container, &subject.network);
}

macro_rules! at_each_step {
    ($($name:ident: $before:expr, $subcommand:literal;)+) => {$(
        mod $name {
            use super::Subject;

            #[test]
            #[ignore = "long"]
            fn runxc_is_killed() {
                Subject::new().at_each_step($before, $subcommand, Subject::kill_runxc);
            }

            #[test]
            #[ignore = "long"]
            fn the_monitor_is_killed() {
                Subject::new().at_each_step($before, $subcommand, Subject::kill_monitor);
            }
        }
    )+};
}

at_each_step! {
    create: &[], "create";
    start: &["create"], "start";
    exec: &["run", "--detach"], "exec";
    delete: &["run", "--detach"], "delete --force";
}
