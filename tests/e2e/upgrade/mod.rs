//! What an earlier release started or stored works with this build. prepare.sh builds that release.

mod running;
mod stored;

use std::path::PathBuf;

use runxc_tests::{Container, prepared};

/// The installed form of the first release.
fn release() -> PathBuf {
    let path = prepared("upgrade").join("1d4b444");
    assert!(path.exists(), "{} has not been built", path.display());
    path
}

/// The same container, with its commands given to that release.
fn on_release(container: Container) -> Container {
    let program = release().join("bin/runxc").into_os_string();
    container.other_runtime(&[program.into_string().unwrap().leak()])
}
