use std::io;

use crate::state::StateError;

/// Why a VM could not be made, started or changed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Config(String),
    #[error("cannot load the guest kernel: {0}")]
    Kernel(String),
    #[error(transparent)]
    State(#[from] StateError),
    #[error("cannot {action}: {cause}")]
    Os {
        action: &'static str,
        cause: io::Error,
    },
}

/// Names the action that a failed call was part of.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::Os {
            action,
            cause: cause.into(),
        })
    }
}

/// The result of a libc call that returns -1 and sets errno.
pub(crate) fn os_result<T: Default + PartialOrd>(value: T) -> io::Result<T> {
    if value < T::default() {
        return Err(io::Error::last_os_error());
    }
    Ok(value)
}
