use serde::{Deserialize, Serialize};

/// Answered once the guest has every change that was made to the network namespace.
#[derive(Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SyncRequest {
    /// Lets the guest send from any address from now on.
    pub allow_spoofing: bool,
}

pub type SyncReply = Result<(), String>;
