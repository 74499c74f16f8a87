//! stress-ng finds nothing, and the kernel has nothing to say.

use std::time::Duration;

use runxc_tests::*;

use super::{both_cpus, with_tmpfs};

const SIGNALS: &str = "alarm kill sigabrt sigchld sigfd sigfpe sigio signal signest sigpending \
    sigpipe sigq sigrt sigsegv sigsuspend sigtrap";
const SCHEDULER: &str = "affinity futex mutex nanosleep nice schedpolicy sem switch yield";
/// `exit-group` makes the threads. stress-ng 0.15's `pthread` leaves its last one running while the
/// process frees its memory, and so now and then ends in SIGSEGV, under runc too.
const PROCESSES: &str = "clone daemon exit-group fork pidfd ptrace session vfork wait";
const MEMORY: &str = "brk fault madvise malloc mincore mmap mmapfixed mprotect mremap \
    munmap stack vm vm-rw";
const SOME: &str = "sigsegv signest sigq futex switch fork exit-group vfork mmap mprotect";

/// What the kernel prints when it has met a fault of its own.
const KERNEL_TROUBLE: [&str; 5] = ["WARNING", "BUG", "Oops", "Call Trace", "rcu:"];

/// Runs one group after another, and each group's stressors at once.
fn stress(mode: Mode, cpus: u32, groups: &[&str], seconds_each: usize) {
    let _turn = both_cpus();
    let mut script = String::from("cd /tmp\n");
    for group in groups {
        let workers = group.split_whitespace().map(|name| format!(" --{name} 1"));
        // Without --verbose, it does not say which stressor a signal has ended.
        script += &format!(
            "stress-ng --verbose --verify --metrics-brief --timeout {seconds_each}{} --clone-max 32 \
             --brk-notouch --malloc-max 256 --mmap-bytes 4M --mremap-bytes 4M \
             --vm-bytes 4M --vm-rw-bytes 4M 2>&1\n",
            String::from_iter(workers)
        );
    }
    script += "dmesg --level=emerg,alert,crit,err,warn; cat /proc/xlibos/stats";
    // Without CAP_SYS_NICE, no stressor can starve the others.
    let container = with_tmpfs(Container::system()).capability("CAP_SYSLOG");
    let container = container.mode(mode).cpus(cpus).memory_mib(1024).sh(&script);
    let limit = Duration::from_secs((groups.len() * seconds_each + 900) as u64);
    let output = container.spawn().wait_within(limit).ok();
    println!("{output}");
    assert_eq!(output.matches("] successful run").count(), groups.len());
    assert!(!output.contains("stress-ng: fail"));
    assert!(!KERNEL_TROUBLE.iter().any(|word| output.contains(word)));
    let has_direct_calls = Stats::parse(&output).calls_direct > 0;
    assert_eq!(has_direct_calls, !matches!(mode, Mode::NoAbom));
}

#[test]
fn briefly() {
    stress(Mode::Eager, 2, &[SOME], 10);
}

/// The kernel then leaves out its work for other CPUs.
#[test]
#[ignore = "long"]
fn on_one_vcpu() {
    stress(Mode::Ring0, 1, &[SCHEDULER, PROCESSES, MEMORY], 30);
}

#[test]
#[ignore = "long"]
fn without_patching() {
    stress(Mode::NoAbom, 2, &[SOME], 30);
}

#[test]
#[ignore = "long"]
fn for_ten_minutes() {
    let all = [SIGNALS, SCHEDULER, PROCESSES, MEMORY];
    stress(Mode::Ring0, 2, &all, 150);
}
