//! How a helper process says what went wrong, once the command that made it has gone.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::SystemTime;
use std::{mem, ptr};

use serde::{Deserialize, Serialize};

use crate::{fork, signals};

const PREFIX: &str = "runxc: ";

static LOG: OnceLock<(OwnedFd, LogFormat)> = OnceLock::new();
static SUBJECT: OnceLock<(&str, Role)> = OnceLock::new();

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Passes on the signals that it is sent.
    Proxy,
    Other,
}

/// The values of runc's `--log-format`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum LogFormat {
    Text,
    Json,
}

impl LogFormat {
    /// A line of a log file, with its newline.
    pub fn line(self, level: &str, message: &str) -> String {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        match self {
            Self::Text => format!("time={time:?} level={level} msg={message:?}\n"),
            Self::Json => {
                let entry = serde_json::json!({"level": level, "msg": message, "time": time});
                format!("{entry}\n")
            }
        }
    }
}

/// Has this helper's complaints logged there too.
pub fn log_to(log: OwnedFd, format: LogFormat) {
    LOG.get_or_init(|| (log, format));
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

fn log_error(message: impl Display) {
    if let Some((log, format)) = LOG.get() {
        // A log that cannot be written is no reason to end the container.
        let _ = rustix::io::write(log, format.line("error", &message.to_string()).as_bytes());
    }
}

/// Has a panic or a fault in this helper reported. `subject` names the process.
pub fn crashes_of(subject: &'static str, role: Role) {
    SUBJECT.get_or_init(|| (subject, role));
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
    if role == Role::Proxy {
        signals::handle_faults();
    }
}

extern "C" fn on_fault(signal: i32, info: *const libc::siginfo_t, _: *const libc::c_void) {
    let (subject, role) = *SUBJECT.wait();
    // SAFETY: the kernel passes a whole siginfo_t.
    if role == Role::Proxy && signals::is_from_another_process(unsafe { &*info }) {
        return signals::requeue(signal);
    }
    let cause = format_args!("{subject} was killed by {}", signals::Name(signal));
    let mut line = io::Cursor::new([0; 128]);
    if writeln!(line, "{PREFIX}{cause}").is_ok() {
        say(&line.get_ref()[..line.position() as usize]);
    }
    // Logging allocates. An abort may come from the allocator, and a panic is logged already.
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
