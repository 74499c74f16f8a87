//! Unmodified programs do real work in ring 0.

mod build;
mod file_systems;
mod servers;
