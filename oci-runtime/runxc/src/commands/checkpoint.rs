//! `checkpoint` and `restore`, with the options that runc passes to CRIU.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use runxc_lifecycle::Runtime;

use super::create::{Members, Run};
use crate::global::Global;

#[derive(Args)]
struct Common {
    /// Directory of the snapshot
    #[arg(long, value_name = "DIR", default_value = "checkpoint")]
    image_path: PathBuf,
    // A VM is saved whole, so these have nothing to choose.
    #[arg(long, hide = true)]
    work_path: Option<PathBuf>,
    #[arg(long, hide = true)]
    tcp_established: bool,
    #[arg(long, hide = true)]
    tcp_skip_in_flight: bool,
    #[arg(long, hide = true)]
    tcp_close: bool,
    #[arg(long, hide = true)]
    ext_unix_sk: bool,
    #[arg(long, hide = true)]
    shell_job: bool,
    #[arg(long, hide = true)]
    file_locks: bool,
    #[arg(long, hide = true)]
    link_remap: bool,
    #[arg(long, hide = true)]
    auto_dedup: bool,
    #[arg(long, hide = true)]
    manage_cgroups_mode: Option<String>,
    #[arg(long, hide = true)]
    empty_ns: Vec<String>,
    #[arg(long, hide = true)]
    lazy_pages: bool,
}

#[derive(Args)]
pub struct Checkpoint {
    #[command(flatten)]
    common: Common,
    /// Let the container go on afterwards
    #[arg(long)]
    leave_running: bool,
    /// Take the other containers of its pod too
    #[arg(long)]
    pod: bool,
    /// Accepted for runc's sake: each snapshot is whole
    #[arg(long, hide = true)]
    parent_path: Option<PathBuf>,
    /// Writes a whole snapshot, and leaves the container running
    #[arg(long, hide = true)]
    pre_dump: bool,
    #[arg(long, hide = true)]
    page_server: Option<String>,
    #[arg(long, hide = true)]
    status_fd: Option<i32>,
    id: String,
}

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    run: Run,
    #[command(flatten)]
    members: Members,
    /// Accepted for runc's sake: the guest has no security modules
    #[arg(long, hide = true)]
    lsm_profile: Option<String>,
    #[arg(long, hide = true)]
    lsm_mount_context: Option<String>,
}

impl Checkpoint {
    pub fn run(self, runtime: &Runtime) -> Result<()> {
        if self.common.lazy_pages || self.page_server.is_some() || self.status_fd.is_some() {
            bail!("CRIU's page server is not supported: use `runxc migrate`");
        }
        let leave_running = self.leave_running || self.pre_dump;
        let mut container = runtime.open(&self.id)?;
        Ok(match self.pod {
            true => container.checkpoint_pod(&self.common.image_path, leave_running),
            false => container.checkpoint(&self.common.image_path, leave_running),
        }?)
    }
}

impl Restore {
    pub fn run(self, global: &Global) -> Result<u8> {
        self.run
            .run(global, Some((&self.common.image_path, &self.members)))
    }
}
