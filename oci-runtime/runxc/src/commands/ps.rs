use anyhow::{Result, ensure};
use clap::Args;
use runxc_lifecycle::{ProcessInfo, Runtime};

use super::{Format, print, print_table};

#[derive(Args)]
pub struct Ps {
    /// `table` has the guest's processes. `json` has the host's process ID of the proxy
    #[arg(short, long, value_enum, default_value = "table")]
    format: Format,
    id: String,
    #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
    ps_options: Vec<String>,
}

impl Ps {
    pub fn run(self, runtime: &Runtime) -> Result<()> {
        ensure!(
            self.ps_options.iter().all(|option| option == "-ef"),
            "options for ps(1) are not supported: run `ps` in the container with `exec`"
        );
        let container = runtime.open(&self.id)?;
        match self.format {
            // Engines look these up, and signal them, on the host. A guest's IDs must not get there.
            Format::Json => {
                let pid = Some(container.state().pid).filter(|&pid| pid != 0);
                print(serde_json::json!(pid.as_slice()))
            }
            Format::Table => print_table(
                ["UID", "PID", "PPID", "TIME", "CMD"],
                container.processes()?.iter().map(row),
            ),
        }
    }
}

fn row(process: &ProcessInfo) -> [String; 5] {
    let seconds = process.cpu_time.as_secs();
    let time = format!(
        "{:02}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    );
    let command = String::from_utf8_lossy(&process.command);
    let command = command
        .chars()
        .take(1024)
        .map(|c| if c.is_control() { '?' } else { c });
    let [uid, pid, parent] = [process.uid, process.pid, process.parent].map(|id| id.to_string());
    [uid, pid, parent, time, command.collect()]
}
