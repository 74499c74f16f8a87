//! One file for each thing that can be done to a container.

mod arrival;
mod checkpoint;
mod create;
mod delete;
mod engine;
mod exec;
mod group;
mod inspect;
mod kill;
mod migrate;
mod pause;
mod restore;
mod start;
mod update;

pub use self::engine::Engine;
pub use update::read_resources;
