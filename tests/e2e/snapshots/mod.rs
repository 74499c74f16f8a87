//! `checkpoint` and `restore`.

mod command_line;
mod podman;
mod sections;
