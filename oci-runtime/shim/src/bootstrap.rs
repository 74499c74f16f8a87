//! The commands with which containerd finds a shim, and cleans up after one that has died.

use std::io::{Write, stdout};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::types::introspection::RuntimeInfo;
use containerd_shim::{DeleteResponse, Flags, StartOpts};

use crate::bundle::{self, Bundle};
use crate::reaper::Exit;
use crate::rootfs;

pub const RUNTIME: &str = "io.containerd.runxc.v2";
pub const EVENTS_VARIABLE: &str = "TTRPC_ADDRESS";
/// Set for the process that cleans up, which outlives a kill of the one that containerd started.
const CHILD_VARIABLE: &str = "RUNXC_SHIM_CLEANS_UP";
/// The kubelet allows only the mounts and namespaces that this document lists.
const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";
/// In the bundle. containerd reads it when it restarts.
const ADDRESS_FILE: &str = "address";

pub fn socket_path(address: &str) -> &Path {
    Path::new(address.strip_prefix("unix://").unwrap_or(address))
}

fn is_served(address: &str) -> bool {
    UnixStream::connect(socket_path(address)).is_ok()
}

/// Prints the address of the pod's shim, which it starts if there is none.
pub async fn start(flags: &Flags) -> Result<()> {
    let events = env::var(EVENTS_VARIABLE);
    let options = StartOpts {
        id: flags.id.clone(),
        address: flags.address.clone(),
        ttrpc_address: events.with_context(|| format!("cannot use {EVENTS_VARIABLE}"))?,
        namespace: flags.namespace.clone(),
        debug: flags.debug,
        ..StartOpts::default()
    };
    let bundle = Bundle::read(Path::new("."))?;
    let group = bundle.pod().unwrap_or(&flags.id);
    let address = options.socket_address(group);
    if !is_served(&address) {
        containerd_shim::spawn(options, group, Vec::new()).await?;
        ensure!(is_served(&address), "the shim did not start");
    }
    fs::write(ADDRESS_FILE, &address).context("cannot write the shim's address")?;
    // A bare address asks for version 2 of the task API, which every containerd speaks.
    Ok(stdout().write_all(address.as_bytes())?)
}

pub fn clean_up(flags: &Flags) -> Result<()> {
    let runtime = bundle::runtime(&flags.namespace);
    // containerd kills this process after 5 s, and a guest may take longer to write its files back.
    if env::var_os(CHILD_VARIABLE).is_none() && runtime.open(&flags.id).is_ok() {
        let mut child = Command::new("/proc/self/exe");
        child.args(env::args_os().skip(1)).env(CHILD_VARIABLE, "1");
        let status = child.status().context("cannot start the clean-up")?;
        ensure!(status.success(), "the clean-up ended with {status}");
        return Ok(());
    }
    let dir = Path::new(".").join(&flags.bundle);
    runtime.delete(&flags.id, true)?;
    rootfs::unmount_root(&dir)?;
    if let Ok(address) = fs::read_to_string(dir.join(ADDRESS_FILE))
        && !is_served(&address)
    {
        let _ = fs::remove_file(socket_path(&address));
    }
    let exit = Exit::killed();
    print(&DeleteResponse {
        exit_status: exit.status,
        exited_at: exit.timestamp(),
        ..DeleteResponse::default()
    })
}

pub fn describe() -> Result<()> {
    let mut info = RuntimeInfo::new();
    info.name = RUNTIME.into();
    info.version.mut_or_insert_default().version = env!("CARGO_PKG_VERSION").into();
    let features = info.features.mut_or_insert_default();
    features.type_url = FEATURES_TYPE.into();
    features.value = runxc_lifecycle::features().to_string().into();
    print(&info)
}

fn print(message: &impl Message) -> Result<()> {
    Ok(stdout().write_all(&message.write_to_bytes()?)?)
}
