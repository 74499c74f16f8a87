//! Stops a command after one of the steps that `--debug` traces, and strikes there.

use std::fs;
use std::process::Command;

use runxc_tests::{Container, Output, Run, Running, signal, wait_until};
use rustix::process::Signal;
use tempfile::NamedTempFile;

/// Each fails once.
const FALLIBLE: &str = "connect,fsync,mkdir,pwrite64,rename,renameat2,sendmsg,sendto";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    /// The command's next system calls fail.
    Error,
    KillCommand,
    KillVm,
    /// For the caller to arrange.
    Silence,
}

pub struct Traced {
    pub running: Running,
    log: NamedTempFile,
    strace_log: NamedTempFile,
    _injector: Option<Running>,
}

impl Traced {
    /// Steps count from 1. With `None` it only traces.
    pub fn start(command: &Command, stop_after: Option<usize>) -> Self {
        let [log, strace_log] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let mut words: Vec<_> = [command.get_program()]
            .into_iter()
            .chain(command.get_args())
            .collect();
        let options = words.iter().position(|word| *word == "--root").unwrap();
        let logging = ["--debug".as_ref(), "--log".as_ref(), log.path().as_os_str()];
        words.splice(options..options, logging);
        // With -D the command keeps this process as its parent.
        let mut strace = Command::new("strace");
        strace
            .args(["-D", "-qq", "--trace=write", "-P"])
            .arg(log.path());
        strace.args(stop_after.map(|step| format!("--inject=write:signal=STOP:when={step}")));
        strace.arg("-o").arg(strace_log.path()).args(words);
        Self {
            running: strace
                .current_dir(command.get_current_dir().unwrap())
                .start(),
            log,
            strace_log,
            _injector: None,
        }
    }

    /// The names of those done so far.
    pub fn steps(&self) -> Vec<String> {
        let log = fs::read_to_string(&self.log).unwrap();
        let step = |line: &str| {
            let (name, times) = line.split_once(": ")?.1.split_once(" (")?;
            times.contains(" ms, ").then(|| name.to_owned())
        };
        log.lines().filter_map(step).collect()
    }

    /// Waits for its step. False if it ends first.
    pub fn stops(&mut self) -> bool {
        let log = &self.strace_log;
        let is_stopped = || (fs::read_to_string(log).unwrap()).contains("stopped by SIGSTOP");
        wait_until("the step", || self.running.has_ended() || is_stopped());
        is_stopped()
    }

    /// It must have stopped.
    pub fn strike(&mut self, blow: Blow, container: &Container) {
        match blow {
            Blow::Error => self.inject_errors(),
            Blow::KillCommand => signal(self.running.pid(), Signal::KILL),
            Blow::KillVm => {
                let monitor = container.helper("runxc:monitor");
                monitor.inspect(|&pid| signal(pid, Signal::KILL));
                wait_until("its end", || container.helper("runxc:monitor").is_none());
            }
            Blow::Silence => {}
        }
        signal(self.running.pid(), Signal::CONT);
    }

    fn inject_errors(&mut self) {
        let pid = self.running.pid();
        let tracer = || {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let line = status
                .lines()
                .find_map(|line| line.strip_prefix("TracerPid:"));
            line.unwrap().trim().parse::<u32>().unwrap()
        };
        signal(tracer(), Signal::KILL);
        wait_until("strace to go", || tracer() == 0);
        let mut strace = Command::new("strace");
        strace.args([
            format!("--trace={FALLIBLE}"),
            format!("--inject={FALLIBLE}:error=EIO:when=1"),
        ]);
        let mut strace = strace.args(["-p", &pid.to_string()]).start();
        strace.wait_for("stopped by SIGSTOP");
        self._injector = Some(strace);
    }

    pub fn wait(&mut self) -> Output {
        let output = self.running.wait_within(2 * runxc_tests::TIME_LIMIT);
        assert!(!output.stderr.contains("panicked"), "{output}");
        output
    }
}

#[test]
fn debug_names_each_step_with_its_time() {
    let container = Container::busybox().args(&["sleep", "1d"]);
    let steps = |command: &mut Command| {
        let mut traced = Traced::start(command, None);
        traced.wait().ok();
        traced.steps().join(", ")
    };
    assert_eq!(
        steps(&mut container.command(&["create"])),
        "configuration checked, state written, cgroup made, helpers started, VM started, \
         root and volumes mounted, hooks run, files given to the VM, network copied, \
         container set up in the guest"
    );
    container.command(&["start"]).run().ok();
    assert_eq!(
        steps(container.command(&["exec"]).arg("true")),
        "guest reached, proxy started, process started"
    );
    assert_eq!(
        steps(&mut container.command(&["checkpoint"])),
        "container suspended, files written back, mapped files noted, VM paused, \
         snapshot written, snapshot on disk, VM ended"
    );
}
