use std::collections::BTreeMap;
use std::path::PathBuf;

use runxc_error::Status;
use serde::{Deserialize, Serialize};

/// The newest version of the OCI runtime specification that runxc implements.
pub const OCI_VERSION: &str = "1.2.0";

/// The state that the OCI specification defines.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    pub oci_version: String,
    pub id: String,
    /// The proxy's, or 0 if there is none.
    pub pid: i32,
    pub status: Status,
    pub bundle: PathBuf,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}
