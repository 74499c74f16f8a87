//! Unmodified programs do real work in ring 0.
