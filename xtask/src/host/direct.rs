//! Sets up podman on this machine, apart from the user's own storage and settings.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;

use super::podman;
use crate::command::{Run, script};
use crate::{files, paths};

/// Returns the `NAME=VALUE` pairs that point podman at this checkout's storage.
pub fn prepare() -> Result<Vec<OsString>> {
    // Podman limits the length of its run directory, so neither can lie in the checkout.
    let id = &files::cache_key([paths::checkout().as_os_str().as_bytes()])[..8];
    let (data, run) = (
        format!("/var/lib/runxc-xtask/{id}"),
        format!("/run/runxc-xtask/{id}"),
    );
    let _lock = files::lock(&Path::new(&run).join("lock"))?;

    let settings = format!(
        "{}tmp_dir = \"{run}/libpod\"\nlock_type = \"file\"\n\n\
         [network]\nnetwork_config_dir = \"{data}/networks\"\n",
        podman::settings()
    );
    let storage = format!(
        "[storage]\ndriver = \"overlay\"\ngraphroot = \"{data}/storage\"\nrunroot = \"{run}/storage\"\n"
    );
    let mut env = Vec::new();
    for (name, file, text) in [
        ("CONTAINERS_CONF", "containers.conf", settings),
        ("CONTAINERS_STORAGE_CONF", "storage.conf", storage),
    ] {
        files::update(&Path::new(&run).join(file), text.as_bytes(), 0o644)?;
        env.push(format!("{name}={run}/{file}").into());
    }
    script(
        r#"image=$1; shift; export "$@"
        podman image exists localhost/busybox ||
            podman import --quiet --change 'CMD ["sh"]' "$image" localhost/busybox >/dev/null"#,
    )
    .arg(paths::target("podman/busybox.tar"))
    .args(&env)
    .run()?;
    Ok(env)
}
