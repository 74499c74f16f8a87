//! stress-ng finds nothing, and the kernel has nothing to say.

use std::time::Duration;

use runxc_tests::*;

use super::{both_cpus, with_tmpfs};

const SIGNALS: &str = "alarm kill sigabrt sigchld sigfd sigfpe sigio signal signest sigpending \
    sigpipe sigq sigrt sigsegv sigsuspend sigtrap";
const SCHEDULER: &str = "affinity futex mutex nanosleep nice schedpolicy sem switch yield";
const PROCESSES: &str = "clone daemon exit-group fork pidfd pthread ptrace session vfork wait";
const MEMORY: &str = "brk fault madvise malloc mincore mmap mmapfixed mprotect mremap \
    munmap stack vm vm-rw";

/// What the kernel prints when it has met a fault of its own.
const KERNEL_TROUBLE: [&str; 5] = ["WARNING", "BUG", "Oops", "Call Trace", "rcu:"];

/// Runs one group after another, and each group's stressors at once.
fn stress(mode: Mode, groups: &[&str], seconds_each: usize) {
    let _turn = both_cpus();
    let mut script = String::from("cd /tmp\n");
    for group in groups {
        let workers = group.split_whitespace().map(|name| format!(" --{name} 1"));
        script += &format!(
            "stress-ng --verify --metrics-brief --timeout {seconds_each}{} --clone-max 32 \
             --pthread-max 16 --brk-notouch --malloc-max 256 --mmap-bytes 4M --mremap-bytes 4M \
             --vm-bytes 4M --vm-rw-bytes 4M 2>&1\n",
            String::from_iter(workers)
        );
    }
    script += "dmesg --level=emerg,alert,crit,err,warn; cat /proc/xlibos/stats";
    // Without CAP_SYS_NICE, no stressor can starve the others.
    let container = with_tmpfs(Container::system()).capability("CAP_SYSLOG");
    let container = container.mode(mode).cpus(2).memory_mib(1024).sh(&script);
    let limit = Duration::from_secs((groups.len() * seconds_each + 900) as u64);
    let output = container.spawn().wait_within(limit).ok();
    println!("{output}");
    assert_eq!(output.matches("] successful run").count(), groups.len());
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
    stress(Mode::Ring0, &[SIGNALS, SCHEDULER, PROCESSES, MEMORY], 150);
}
