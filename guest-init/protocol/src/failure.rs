use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

/// Why the guest could not do something, in runc's words where engines match
/// on them ("executable file not found", "permission denied").
///
/// It displays as one line of bounded length without control characters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure(String);

impl Failure {
    const MAX_SHOWN: usize = 2048;

    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().take(Self::MAX_SHOWN).try_for_each(|c| {
            if c.is_control() {
                write!(f, "{}", c.escape_default())
            } else {
                f.write_char(c)
            }
        })
    }
}

impl std::error::Error for Failure {}
