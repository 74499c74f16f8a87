//! runxc-fn, and the clones that it serves from.

mod bounds;
mod clones;
mod deploy;
mod limits;
mod load;
mod python;
mod spare;
mod start_and_stop;
