//! Builds guest-init for the feature `embedded-guest-init`.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_EMBEDDED_GUEST_INIT").is_none() {
        return;
    }
    let source = "../../guest-init";
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args([
            "rustc",
            "--profile=guest",
            "--bin=guest-init",
            "--target-dir",
        ])
        .arg(&out)
        .args(["--", "-C", "target-feature=+crt-static"])
        .current_dir(source)
        // These are meant for the host's programs.
        .env_remove("CARGO_BUILD_TARGET")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "guest-init does not compile");
    let program = out.join("guest/guest-init");
    println!("cargo::rerun-if-changed={source}");
    println!("cargo::rustc-env=GUEST_INIT={}", program.display());
}
