//! One file for each thing that can be done to a container.

mod checkpoint;
mod create;
mod delete;
mod exec;
mod inspect;
mod kill;
mod migrate;
mod pause;
mod restore;
mod start;
mod update;

pub use update::read_resources;
