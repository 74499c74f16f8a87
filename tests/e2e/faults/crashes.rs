//! The abnormal end of a monitor or a proxy leaves its cause on the container's stderr and in the log.

use std::{fs, ptr};

use runxc_tests::{Container, HeldThread, Run, Running, sh, signal, skip, thread_of};
use rustix::process::Signal;

fn start(container: &Container) -> Running {
    let mut running = container.command(&["--log", "log", "run"]).start();
    running.wait_for("ready");
    running
}

fn idler() -> Container {
    Container::busybox()
        .sh("trap 'echo trapped' SEGV; echo ready; while :; do sleep 1d & wait || :; done")
}

#[track_caller]
fn assert_told(container: &Container, mut running: Running, status: i32, cause: &str) {
    let ended = running.wait();
    ended.exits_with(status);
    ended.fails_with(cause);
    let log = fs::read_to_string(container.bundle().join("log")).unwrap();
    assert!(log.contains("level=error") && log.contains(cause), "{log}");
}

/// Changes the registers of a thread that is in a system call.
fn derail(thread: u32, change: fn(&mut libc::user_regs_struct)) {
    let held = HeldThread::new(thread);
    let (thread, none) = (held.0, ptr::null_mut::<libc::c_void>());
    // SAFETY: the requests read and write only `registers`, for which all zeros is a value.
    unsafe {
        let mut registers: libc::user_regs_struct = std::mem::zeroed();
        assert_eq!(
            libc::ptrace(libc::PTRACE_GETREGS, thread, none, &raw mut registers),
            0
        );
        // Otherwise the kernel would start the call again.
        registers.orig_rax = u64::MAX;
        change(&mut registers);
        assert_eq!(
            libc::ptrace(libc::PTRACE_SETREGS, thread, none, &raw const registers),
            0
        );
        assert_eq!(libc::ptrace(libc::PTRACE_DETACH, thread, none, none), 0);
    }
    // Its drop would detach again.
    std::mem::forget(held);
}

fn jump_to_nowhere(registers: &mut libc::user_regs_struct) {
    registers.rip = 0;
}

#[test]
fn of_a_monitor() {
    type Blow = fn(u32);
    let blows: [(Blow, &str); 4] = [
        (|pid| signal(pid, Signal::SYS), "killed by SIGSYS"),
        (|pid| signal(pid, Signal::KILL), "killed by SIGKILL"),
        (
            |pid| derail(thread_of(pid, "devices"), jump_to_nowhere),
            "killed by SIGSEGV",
        ),
        (
            |pid| {
                derail(pid, |r| {
                    (r.rip, r.rax) = (r.rip - 2, libc::SYS_getuid as u64)
                })
            },
            "tried system call 102, which it may not make",
        ),
    ];
    for (blow, cause) in blows {
        let container = idler();
        let running = start(&container);
        blow(container.helper("runxc:monitor").unwrap());
        let cause = match cause.starts_with("killed") {
            true => format!("the VM's monitor was {cause}"),
            false => format!("the VM's monitor {cause}"),
        };
        assert_told(&container, running, 137, &cause);
    }
}

#[test]
fn by_the_host_s_oom_killer() {
    if !fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap() {
        skip!("this host has cgroup v1");
    }
    // The kubelet has the whole cgroup killed, and the proxy with it.
    for (whole_group, victim) in [("0", "the VM's monitor"), ("1", "a helper of container ID")] {
        let script = "echo ready; read -r go; dd if=/dev/zero of=/dev/null bs=200M count=1";
        let container = Container::busybox().memory_mib(256).sh(script);
        let mut running = start(&container);
        let file = |name| format!("/sys/fs/cgroup/{}/memory.{name}", container.id);
        let used: u64 = fs::read_to_string(file("current"))
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        fs::write(file("oom.group"), whole_group).unwrap();
        fs::write(file("max"), (used + (16 << 20)).to_string()).unwrap();
        std::io::Write::write_all(&mut running.take_stdin(), b"\n").unwrap();
        let victim = victim.replace("ID", &container.id);
        let cause = format!("{victim} was killed by the host's OOM killer");
        assert_told(&container, running, 137, &cause);
    }
}

#[test]
fn of_a_proxy() {
    let container = idler();
    let mut running = start(&container);
    let proxy = container.helper("runxc:stand-in").unwrap();
    // The same signal from a process is the container's.
    container.kill("SEGV");
    running.wait_for("trapped");
    derail(thread_of(proxy, "clock"), jump_to_nowhere);
    assert_told(&container, running, 255, "proxy was killed by SIGSEGV");

    let running = start(&container);
    signal(container.helper("runxc:stand-in").unwrap(), Signal::KILL);
    assert_told(&container, running, 137, "proxy was killed by SIGKILL");
}

/// Newer hosts return EAGAIN at the limit on processes.
#[test]
fn of_a_vcpu_that_kvm_will_not_run() {
    let container = Container::busybox().sh("echo ready; while :; do :; done");
    let running = start(&container);
    let vcpu = thread_of(container.helper("runxc:monitor").unwrap(), "vcpu0");
    // The call that strace makes in its place must be on the allowlist.
    let mut strace =
        sh("exec strace -qq --trace=ioctl --inject=ioctl:error=EAGAIN:syscall=getpid -p $1");
    let mut strace = strace.arg(vcpu.to_string()).start();
    assert_told(&container, running, 255, "pids.max");
    let tries = strace.wait().stderr.matches("KVM_RUN").count();
    assert!((2..1000).contains(&tries), "{tries} tries");
}
