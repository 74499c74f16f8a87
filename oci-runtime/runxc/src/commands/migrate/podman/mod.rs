//! Moves a container or a pod from one podman to another. The destination's podman makes each
//! container again, from the command that first made it.

mod command_line;
mod destination;
mod source;

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::destination::Destination;
pub use self::source::Source;

const VERSION: u32 = 1;
/// On what has moved: the command that first made it, in JSON.
const LABEL: &str = "io.runxc.first-command";

/// What the source tells the destination.
#[derive(Default, Serialize, Deserialize)]
struct Description {
    version: u32,
    pod: Option<Recipe>,
    /// Without a pod's infra container.
    containers: Vec<Recipe>,
    /// The names of podman's volumes, and the paths of other mounts.
    volumes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Recipe {
    /// At the source.
    id: String,
    name: String,
    options: Vec<String>,
    /// A container's image and command.
    rest: Vec<String>,
}

fn podman<T: AsRef<std::ffi::OsStr>>(args: impl IntoIterator<Item = T>) -> Result<String> {
    let output = Command::new("podman")
        .args(args)
        .stdin(Stdio::null())
        .output()
        .context("cannot run podman")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "podman: {}",
        said.trim().lines().last().unwrap_or("it failed")
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// Podman 4 prints a pod alone, and all else in a list.
fn inspect(kind: &str, name: &str) -> Result<Value> {
    let mut found: Value = serde_json::from_str(&podman([kind, "inspect", "--", name])?)?;
    Ok(found.get_mut(0).map(Value::take).unwrap_or(found))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}
