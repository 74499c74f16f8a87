//! The options that come before the command.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use runxc_lifecycle::{CgroupManager, LogFormat, Runtime};

#[derive(Args)]
pub struct Global {
    /// Directory for the state of containers [default: /run/runxc, or $XDG_RUNTIME_DIR/runxc for a user]
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Append messages to this file, not to stderr
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// The form of those messages
    #[arg(long, value_enum, default_value = "text")]
    log_format: Format,
    /// Log more, and show the guest kernel's messages on stderr
    #[arg(long)]
    pub debug: bool,
    /// Let systemd make the cgroup, from a cgroupsPath of the form slice:prefix:name
    #[arg(long)]
    systemd_cgroup: bool,
    /// Who makes the cgroup
    #[arg(long, value_enum, default_value = "cgroupfs")]
    cgroup_manager: Manager,
    /// Accepted for runc's sake: runxc detects it
    #[arg(long, hide = true, value_parser = ["true", "false", "auto"])]
    rootless: Option<String>,
    /// From `migrate receive --podman`, through podman
    #[arg(long, hide = true)]
    pub arrival: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
enum Manager {
    Cgroupfs,
    Systemd,
    Disabled,
}

impl Global {
    pub fn runtime(&self) -> Runtime {
        Runtime {
            root: self.root.clone().unwrap_or_else(Runtime::default_root),
        }
    }

    pub fn log_format(&self) -> LogFormat {
        match self.log_format {
            Format::Text => LogFormat::Text,
            Format::Json => LogFormat::Json,
        }
    }

    pub fn cgroup_manager(&self) -> CgroupManager {
        match self.cgroup_manager {
            Manager::Disabled => CgroupManager::Disabled,
            Manager::Cgroupfs if !self.systemd_cgroup => CgroupManager::Cgroupfs,
            Manager::Cgroupfs | Manager::Systemd => CgroupManager::Systemd,
        }
    }
}
