//! runc's command line.
