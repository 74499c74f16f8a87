//! runxc under podman and Docker.
