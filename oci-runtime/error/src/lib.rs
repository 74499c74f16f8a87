//! What can go wrong. Engines match on some of these words, which are runc's.

#![forbid(unsafe_code)]

mod status;

use std::fmt::Display;
use std::io;

pub use status::Status;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is complete: it includes its causes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("container {0} does not exist")]
    NotFound(String),
    #[error("container with given ID already exists: {0}")]
    Exists(String),
    #[error("invalid container ID {0:?}: use 1 to 255 letters, digits and `_+-.`")]
    InvalidId(String),
    #[error("container not running")]
    NotRunning,
    #[error("cannot {verb} a container that is {status}")]
    WrongStatus { verb: &'static str, status: Status },
    /// A field of the configuration is wrong.
    #[error("invalid {field}: {problem}")]
    Invalid { field: String, problem: String },
    /// A field of the configuration asks for what a VM cannot give.
    #[error("{field} is not supported: {reason}")]
    Refused { field: String, reason: String },
    #[error("{what}: {cause}")]
    Io { what: String, cause: io::Error },
    /// A migration was committed, and the destination did not say that the container runs.
    #[error(
        "it is not known whether container {id} runs at the destination ({cause}), so it stays \
         paused here. Run `runxc state` there. If it is running, or has the annotation \
         io.runxc.received, run `runxc delete --force {id}` here. If not, run \
         `runxc delete --force` there, and then `runxc resume {id}` here"
    )]
    Unsettled { id: String, cause: String },
    /// The failure of a hook, a helper process, the VM or the guest.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn invalid(field: impl Display, problem: impl Display) -> Self {
        Self::Invalid {
            field: field.to_string(),
            problem: problem.to_string(),
        }
    }

    pub fn refused(field: impl Display, reason: impl Display) -> Self {
        Self::Refused {
            field: field.to_string(),
            reason: reason.to_string(),
        }
    }

    /// Flattens another crate's error and its sources.
    pub fn flatten(error: impl std::error::Error) -> Self {
        let mut message = error.to_string();
        let mut source = error.source();
        while let Some(cause) = source {
            message = format!("{message}: {cause}");
            source = cause.source();
        }
        Self::Failed(message)
    }

    pub fn os_code(&self) -> Option<i32> {
        match self {
            Self::Io { cause, .. } => cause.raw_os_error(),
            _ => None,
        }
    }
}

impl From<runxc_vmm::Error> for Error {
    fn from(error: runxc_vmm::Error) -> Self {
        Self::flatten(error)
    }
}

/// Says what was being done when a system call failed.
pub trait Context<T> {
    fn context(self, what: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> Result<T> {
        self.map_err(|cause| Error::Io {
            what: what.to_string(),
            cause: cause.into(),
        })
    }
}

/// Bounds and escapes text from a process that the guest may have taken over.
pub fn printable(text: &str) -> String {
    const MAX_CHARS: usize = 8192;
    let mut shown = String::new();
    for c in text.chars().take(MAX_CHARS) {
        if c.is_control() && c != '\n' {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// For a step whose failure leaves something behind, but must not stop the rest.
pub fn warn_of<T>(result: Result<T>) {
    if let Err(error) = result {
        log::warn!("{error}");
    }
}

#[test]
fn a_monitor_s_text_is_bounded_and_escaped() {
    assert_eq!(printable("a\x1b[2J\n"), "a\\u{1b}[2J\n");
    assert_eq!(printable(&"x".repeat(99_999)).len(), 8192);
}
