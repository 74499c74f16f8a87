//! The other hosts and engines of the table in docs/compatibility.md, and the tests for each.

use std::ffi::OsString;

use anyhow::Result;

use crate::command::{Run, script_with_debian};
use crate::paths;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Host {
    Intel,
    #[value(name = "linux-6.1")]
    OldLinux,
    #[value(name = "linux-newest")]
    NewLinux,
    CgroupV1,
    #[value(name = "containerd-1.7")]
    Containerd1,
    #[value(name = "containerd-2")]
    Containerd2,
}

impl Host {
    pub fn name(self) -> String {
        let value = clap::ValueEnum::to_possible_value(&self).expect("none is skipped");
        value.get_name().to_owned()
    }

    /// The modules whose quick tests it runs.
    pub fn filters(self) -> &'static [&'static str] {
        match self {
            Self::Intel => &["libos::", "boundary::", "snapshots::", "migration::"],
            Self::OldLinux | Self::NewLinux | Self::CgroupV1 => {
                &["container::", "snapshots::", "functions::", "templates::"]
            }
            Self::Containerd1 | Self::Containerd2 => &["kubernetes::"],
        }
    }

    /// Whether `--full` adds the long ones.
    pub fn runs_long_tests(self) -> bool {
        self == Self::Containerd2
    }

    /// Fetches what it needs, and returns each NAME=VALUE that chooses it.
    pub fn prepare(self) -> Result<Vec<OsString>> {
        let name = match self {
            Self::Intel => return Ok(vec!["RUNXC_TESTBED_CPU=intel".into()]),
            // Debian's later kernels lack version 1's memory controller.
            Self::CgroupV1 => {
                return Ok([
                    Self::OldLinux.prepare()?,
                    vec!["RUNXC_TESTBED_CGROUP=v1".into()],
                ]
                .concat());
            }
            Self::OldLinux | Self::NewLinux => "RUNXC_TESTBED_KERNEL_DEB",
            Self::Containerd1 | Self::Containerd2 => "RUNXC_CONTAINERD",
        };
        let mut fetch = script_with_debian(include_str!("fetch-host.sh"), &paths::cache()?);
        Ok(vec![
            format!("{name}={}", fetch.arg(self.name()).read()?.trim()).into(),
        ])
    }
}
