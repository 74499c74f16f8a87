pub mod network;
pub mod seccomp;
