//! strace and gdb work on a process that is patched already.

use runxc_tests::*;

/// Starts `dd` as $pid, and waits until it has stubs.
const BUSY: &str = "dd if=/dev/zero of=/dev/null bs=1 & pid=$!
    until grep -q abom /proc/$pid/maps; do sleep 0.2; done";

fn attach(command: &str) -> String {
    let container = Container::system().capability("CAP_SYS_PTRACE");
    container.sh(&format!("{BUSY}\n{command}")).run().ok()
}

#[test]
fn strace() {
    let trace = attach("strace -s 1 -p $pid 2>&1 | head -n 20 & wait $!");
    assert!(trace.contains(r#"read(0, "\0", 1)"#), "{trace}");
    assert!(trace.contains(r#"write(1, "\0", 1)"#), "{trace}");
}

#[test]
#[ignore = "long"]
fn gdb() {
    let session = attach(
        "gdb -q -batch -nx -p $pid -ex 'catch syscall write' -ex continue -ex 'x/i $pc - 2' \
         -ex delete -ex 'break read' -ex continue -ex 'stepi 10' -ex backtrace 2>&1",
    );
    for expected in [
        "call to syscall write",
        ":\tsyscall",
        "Breakpoint 2,",
        "#1 ",
    ] {
        assert!(session.contains(expected), "no {expected:?} in:\n{session}");
    }
}
