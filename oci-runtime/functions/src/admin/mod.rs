//! The API that changes functions, and the commands that use it. openapi.json describes it.

mod client;
mod commands;
mod server;

use runxc_image::Progress;
use serde::{Deserialize, Serialize};

pub use self::commands::Command;
pub use self::server::router;
use crate::functions::Summary;

/// A client that accepts this follows a deployment as it goes.
const STEPS: &str = "application/x-ndjson";

/// One line of such an answer.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Step {
    Pulling(Progress),
    Output(String),
    Deployed(Summary),
    Failed(String),
}
