//! `checkpoint` and `restore`.

mod command_line;
mod deleted_files;
mod podman;
mod sections;
