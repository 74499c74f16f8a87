//! How a helper process says what went wrong, once the command that made it has gone.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{mem, ptr};

use crate::sys::{fork, signals};

const PREFIX: &str = "runxc: ";

static LOG: OnceLock<BorrowedFd<'static>> = OnceLock::new();
static HAS_LOG: AtomicBool = AtomicBool::new(false);
static SUBJECT: OnceLock<(&str, Role)> = OnceLock::new();

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Passes on the signals that it is sent, and has the log.
    StandIn,
    Other,
}

/// Says that the logger writes to this descriptor, and to no other. Stand-ins then keep it open, and
/// log why a container was lost, beside writing that to the container's stderr.
pub fn log_from_stand_ins(descriptor: BorrowedFd<'static>) {
    LOG.get_or_init(|| descriptor);
    HAS_LOG.store(true, Ordering::Relaxed);
}

/// For a stand-in to keep.
pub fn log_descriptor() -> Option<BorrowedFd<'static>> {
    LOG.get().copied()
}

/// Writes to stderr, which is the container's and where its user will look, and to the log.
pub fn complain(message: impl Display) {
    say(format!("{PREFIX}{message}\n").as_bytes());
    log_error(message);
}

/// Undoes the form that [`complain`] gives to each message.
pub fn as_one_line(complaints: &str) -> String {
    let lines = complaints.lines();
    let lines = lines.map(|line| line.strip_prefix(PREFIX).unwrap_or(line));
    lines.collect::<Vec<_>>().join("; ")
}

fn say(line: &[u8]) {
    // Not through the lock of `io::stderr`, which a signal may have interrupted. If it fails, there
    // is nowhere else to say so.
    let _ = rustix::io::write(rustix::stdio::stderr(), line);
}

/// Past the level, which a forked process has turned off.
fn log_error(message: impl Display) {
    if HAS_LOG.load(Ordering::Relaxed) {
        let mut record = log::Record::builder();
        let record = record.level(log::Level::Error).target(module_path!());
        log::logger().log(&record.args(format_args!("{message}")).build());
    }
}

/// Has a panic or a fault in this forked process reported. `subject` names the process.
pub fn crashes_of(subject: &'static str, role: Role) {
    SUBJECT.get_or_init(|| (subject, role));
    HAS_LOG.fetch_and(role == Role::StandIn, Ordering::Relaxed);
    // The standard hook opens files for a backtrace, which a monitor may not.
    std::panic::set_hook(Box::new(move |panic| {
        complain(
            format_args!("{subject} {panic}")
                .to_string()
                .replace('\n', " "),
        );
    }));
    for (signal, _) in signals::FAULTS {
        // SAFETY: all zeros is a valid sigaction, and the handler has the signature of SA_SIGINFO.
        unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            action.sa_sigaction = on_fault as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
            libc::sigaction(signal, &action, ptr::null_mut());
        }
    }
    if role == Role::StandIn {
        signals::handle_faults();
    }
}

extern "C" fn on_fault(signal: i32, info: *const libc::siginfo_t, _: *const libc::c_void) {
    let (subject, role) = *SUBJECT.wait();
    // SAFETY: the kernel passes a whole siginfo_t.
    if role == Role::StandIn && signals::is_from_another_process(unsafe { &*info }) {
        return signals::requeue(signal);
    }
    let cause = format_args!("{subject} was killed by {}", signals::Name(signal));
    let mut line = io::Cursor::new([0; 128]);
    if writeln!(line, "{PREFIX}{cause}").is_ok() {
        say(&line.get_ref()[..line.position() as usize]);
    }
    // The logger allocates. An abort may come from the allocator, and a panic is logged already.
    if signal != libc::SIGABRT {
        log_error(cause);
    }
    fork::exit(fork::FAILED)
}

/// The handlers belong to a whole process, so the test runs itself again to crash.
#[test]
fn a_panic_and_the_abort_that_follows_it_are_both_told() {
    const NAME: &str = "report::a_panic_and_the_abort_that_follows_it_are_both_told";
    if std::env::var_os("RUNXC_CRASH").is_some() {
        crashes_of("the helper", Role::Other);
        std::panic::catch_unwind(|| panic!("a bug")).unwrap_err();
        std::process::abort();
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    let output = again.args(["--exact", NAME]).env("RUNXC_CRASH", "1");
    let output = output.output().unwrap();
    let told = as_one_line(&String::from_utf8_lossy(&output.stderr));
    assert!(told.starts_with("the helper panicked at "), "{told}");
    assert!(
        told.ends_with(" a bug; the helper was killed by SIGABRT"),
        "{told}"
    );
    assert_eq!(output.status.code(), Some(fork::FAILED.into()));
}
