//! A fault after each step of a checkpoint and of a restore.

use std::sync::Mutex;
use std::time::Instant;
use std::{fs, thread};

use runxc_tests::{Container, Counter, Output, Run, TIME_LIMIT, signal};
use rustix::process::Signal;

use super::steps::{Blow, Traced};

/// Silences are waited out side by side, but only one VM at a time has work to do.
static TURN: Mutex<()> = Mutex::new(());

struct Subject {
    container: Container,
    counter: Counter,
}

impl Subject {
    fn start() -> Self {
        let (container, counter) = Counter::in_container(Container::busybox(), "lock");
        counter.reset();
        container.command(&["run", "--detach"]).run().ok();
        counter.assert_goes_on();
        Self { container, counter }
    }

    fn verb(&self, words: &[&str]) {
        self.container.command(words).run().ok();
    }

    fn restore(&self) {
        self.verb(&["delete", "--force"]);
        self.verb(&["restore", "--detach"]);
    }

    /// `meanwhile` is called when a silence has begun.
    fn strike(&self, words: &[&str], step: usize, blow: Blow, meanwhile: impl FnOnce()) -> Output {
        let mut traced = Traced::start(&self.container.command(words), Some(step));
        assert!(traced.stops(), "{}", traced.wait());
        println!("{}: {blow:?} after {:?}", words[0], traced.steps().last());
        let silent = self.container.helper("runxc:monitor");
        let silent = silent.filter(|_| blow == Blow::Silence);
        silent.inspect(|&pid| signal(pid, Signal::STOP));
        traced.strike(blow, &self.container);
        meanwhile();
        let output = traced.wait();
        silent.inspect(|&pid| signal(pid, Signal::CONT));
        output
    }

    fn checkpoint(step: usize, blow: Blow) {
        let turn = (blow == Blow::Silence).then(|| TURN.lock());
        let subject = Self::start();
        let output = subject.strike(&["checkpoint"], step, blow, || drop(turn));
        let snapshot = subject.container.bundle().join("checkpoint/runxc.snapshot");
        let has_vm = subject.container.helper("runxc:monitor").is_some();
        match (has_vm, fs::exists(snapshot).unwrap()) {
            (true, _) => assert!(output.status != 0, "{output}"),
            (false, true) => subject.restore(),
            (false, false) => {
                assert!(blow == Blow::KillVm && output.status != 0, "{output}");
                subject.counter.check();
                return;
            }
        }
        subject.assert_well();
    }

    fn restore_once(step: usize, blow: Blow) {
        let turn = (blow == Blow::Silence).then(|| TURN.lock());
        let subject = Self::start();
        subject.verb(&["checkpoint"]);
        let saved_at = subject.counter.check();
        let output = subject.strike(&["restore", "--detach"], step, blow, || drop(turn));
        // A proxy that has outlived its command finishes, or ends, by itself.
        let start = Instant::now();
        while subject.container.status() == "running" && subject.counter.check() == saved_at {
            assert!(start.elapsed() < TIME_LIMIT, "{output}");
        }
        if subject.container.status() != "running"
            || blow == Blow::KillVm && subject.container.helper("runxc:monitor").is_none()
        {
            if subject.counter.check() > saved_at {
                let is_told = output.stderr.contains("may have run");
                return assert!(blow == Blow::KillVm || is_told, "{output}");
            }
            assert!(output.status != 0 || blow == Blow::KillVm, "{output}");
            subject.restore();
        }
        subject.assert_well();
    }

    fn assert_well(&self) {
        self.counter.assert_goes_on();
        assert_eq!(self.container.exec("pidof witness").ok(), "1");
    }
}

/// Of a checkpoint, and of a restore.
fn count_steps() -> [usize; 2] {
    let subject = Subject::start();
    let counts = [&["checkpoint"][..], &["restore", "--detach"]].map(|words| {
        let mut traced = Traced::start(&subject.container.command(words), None);
        traced.wait().ok();
        traced.steps().len()
    });
    subject.assert_well();
    assert_eq!(counts, [7, 16]);
    counts
}

#[test]
fn a_few() {
    Subject::checkpoint(4, Blow::KillCommand);
    Subject::restore_once(4, Blow::Error);
    Subject::restore_once(12, Blow::KillCommand);
}

fn after_each_step(blow: Blow) {
    let [saving, restoring] = count_steps();
    (1..=saving).for_each(|step| Subject::checkpoint(step, blow));
    (1..=restoring).for_each(|step| Subject::restore_once(step, blow));
}

#[test]
#[ignore = "long"]
fn errors() {
    after_each_step(Blow::Error);
}

#[test]
#[ignore = "long"]
fn killed_commands() {
    after_each_step(Blow::KillCommand);
}

#[test]
#[ignore = "long"]
fn killed_vms() {
    after_each_step(Blow::KillVm);
}

#[test]
#[ignore = "long"]
fn silences() {
    let [saving, restoring] = count_steps();
    thread::scope(|scope| {
        for step in 1..=saving {
            scope.spawn(move || Subject::checkpoint(step, Blow::Silence));
        }
        for step in 1..=restoring {
            scope.spawn(move || Subject::restore_once(step, Blow::Silence));
        }
    });
}
