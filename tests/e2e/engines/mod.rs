//! Podman and Docker, with nothing changed but the runtime.

mod podman_commands;
mod podman_pods;
mod refusals;
mod scripts;
