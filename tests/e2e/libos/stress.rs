//! stress-ng finds nothing, and the kernel has nothing to say.

use std::time::Duration;

use runxc_tests::*;

use super::{privileged, with_tmpfs};

const SIGNALS: &str = "alarm kill sigabrt sigchld sigfd sigfpe sigio signal signest sigpending \
    sigpipe sigq sigrt sigsegv sigsuspend sigtrap";
const SCHEDULER: &str = "affinity futex mutex nanosleep nice rseq schedpolicy sem switch yield";
const PROCESSES: &str = "clone daemon exit-group fork pidfd pthread ptrace session vfork wait";
const MEMORY: &str = "brk fault madvise malloc mincore mmap mmapfixed mprotect mremap \
    munmap stack vm vm-rw";

/// What the kernel prints at any level when it has met a fault of its own.
const KERNEL_TROUBLE: [&str; 5] = ["WARNING", "BUG", "Oops", "Call Trace", "rcu:"];

/// Runs all the stressors at once.
fn stress(mode: Mode, stressors: &[&str], seconds: u64) {
    let names = stressors.iter().flat_map(|group| group.split_whitespace());
    let workers: String = names.map(|name| format!(" --{name} 1")).collect();
    let script = format!(
        "cd /tmp; stress-ng --verify --metrics-brief --timeout {seconds}{workers} \
         --clone-max 32 --pthread-max 16 --brk-notouch --malloc-max 256 --mmap-bytes 16M \
         --mremap-bytes 16M --vm-bytes 16M --vm-rw-bytes 4M 2>&1
         dmesg; cat /proc/xlibos/stats"
    );
    let container = privileged(with_tmpfs(Container::system()));
    let container = container.mode(mode).cpus(2).memory_mib(1024).sh(&script);
    let limit = Duration::from_secs(seconds + 900);
    let output = container.spawn().wait_within(limit).ok();
    println!("{output}");
    assert!(output.contains("] successful run completed"));
    assert!(!output.contains("stress-ng: fail"));
    assert!(!KERNEL_TROUBLE.iter().any(|word| output.contains(word)));
    assert!(Stats::parse(&output).calls_direct > 0);
}

#[test]
fn briefly() {
    let some = "sigsegv signest sigq futex switch fork pthread vfork mmap mprotect";
    stress(Mode::Eager, &[some], 10);
}

#[test]
#[ignore = "long"]
fn for_ten_minutes() {
    stress(Mode::Ring0, &[SIGNALS, SCHEDULER, PROCESSES, MEMORY], 600);
}
