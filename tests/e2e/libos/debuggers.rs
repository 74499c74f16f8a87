//! strace and gdb work on a process that is patched already.

use runxc_tests::*;

/// Starts `dd` as $pid, and waits until it copies, with $awaited among its mappings.
const BUSY: &str = "dd if=/dev/zero of=/dev/null bs=1 & pid=$!
    until grep -q $awaited /proc/$pid/maps && ! grep -qx 'syscw: 0' /proc/$pid/io; do sleep 0.2; done";

fn attach(command: &str, check: impl Fn(&str)) {
    let modes = [Mode::Ring0, Mode::Eager, Mode::NoAbom];
    for &mode in if is_full() { &modes[..] } else { &modes[..1] } {
        let awaited = match mode {
            Mode::NoAbom => "bin/dd",
            _ => "abom",
        };
        let container = Container::system().mode(mode).capability("CAP_SYS_PTRACE");
        let script = format!("awaited={awaited}\n{BUSY}\n{command}");
        check(&container.sh(&script).run().ok());
    }
}

#[test]
fn strace() {
    attach("strace -s 1 -p $pid 2>&1 | head -n 20 & wait $!", |trace| {
        assert!(trace.contains(r#"read(0, "\0", 1)"#), "{trace}");
        assert!(trace.contains(r#"write(1, "\0", 1)"#), "{trace}");
    });
}

#[test]
#[ignore = "long"]
fn gdb() {
    let command = "gdb -q -batch -nx -p $pid -ex 'catch syscall write' -ex continue \
        -ex 'x/i $pc - 2' -ex delete -ex 'break read' -ex continue -ex 'stepi 10' \
        -ex backtrace 2>&1";
    attach(command, |session| {
        for expected in [
            "call to syscall write",
            ":\tsyscall",
            "Breakpoint 2,",
            "#1 ",
        ] {
            assert!(session.contains(expected), "no {expected:?} in:\n{session}");
        }
    });
}
