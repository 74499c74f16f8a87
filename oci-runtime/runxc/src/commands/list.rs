use anyhow::Result;
use clap::Args;
use runxc_lifecycle::{Container, Runtime};
use serde_json::{Value, json};

use super::{Format, print, print_table};

#[derive(Args)]
pub struct List {
    #[arg(short, long, value_enum, default_value = "table")]
    format: Format,
    /// Print only the IDs
    #[arg(short, long)]
    quiet: bool,
}

impl List {
    pub fn run(self, runtime: &Runtime) -> Result<()> {
        let all: Vec<_> = runtime.list()?.iter().map(describe).collect();
        let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        match self.format {
            _ if self.quiet => all.iter().try_for_each(|state| print(text(&state["id"]))),
            Format::Json => print(json!(all)),
            Format::Table => {
                let row = |state: &Value| {
                    ["id", "pid", "status", "bundle", "created"].map(|key| text(&state[key]))
                };
                print_table(
                    ["ID", "PID", "STATUS", "BUNDLE", "CREATED"],
                    all.iter().map(row),
                )
            }
        }
    }
}

/// The OCI state, with the fields that runc adds.
pub fn describe(container: &Container) -> Value {
    let mut state = json!(container.state());
    state["rootfs"] = json!(container.rootfs().to_string_lossy());
    state["created"] = json!(humantime::format_rfc3339_nanos(container.created()).to_string());
    state
}
