//! X-LibOS behaves as Linux does.
