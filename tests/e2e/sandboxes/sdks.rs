//! E2B's SDKs, unchanged. The scripts beside this file hold the assertions.

use std::process::Command;
use std::time::Duration;

use runxc_tests::{Run, SandboxHost, checkout, missing, prepared, scratch, sh};

const URL: &str = "http://127.0.0.1:3000";
const LIMIT: Duration = Duration::from_secs(900);

fn finishes(script: &mut Command) {
    assert_eq!(
        script
            .env("E2B_API_KEY", SandboxHost::KEY)
            .run_within(LIMIT)
            .ok(),
        "done"
    );
}

fn by_url(script: &mut Command) -> &mut Command {
    script.envs([("E2B_API_URL", URL), ("E2B_SANDBOX_URL", URL)])
}

fn has_node() -> bool {
    sh("[ $(node --version | tr -d v | cut -d . -f 1) -ge 20 ]")
        .run()
        .status
        == 0
}

#[test]
fn python() {
    let host = SandboxHost::start("", "");
    let mut python = host.command("/usr/bin/python3");
    python.arg(checkout().join("tests/e2e/sandboxes/sdk.py"));
    finishes(by_url(&mut python).env("PYTHONPATH", prepared("sandboxes").join("python")));
}

#[test]
fn javascript() {
    if !has_node() {
        missing!("E2B's SDK needs Node.js 20");
    }
    let host = SandboxHost::start("", "");
    finishes(by_url(
        host.command("node")
            .arg(prepared("sandboxes").join("sdk.mjs")),
    ));
}

#[test]
#[ignore = "long"]
fn javascript_by_domain_with_tls() {
    if !has_node() {
        missing!("E2B's SDK needs Node.js 20");
    }
    let dir = scratch();
    let mut make = sh(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test \
        -addext 'subjectAltName=DNS:*.example.test' -keyout key -out certificate",
    );
    make.current_dir(dir.path()).run().ok();
    let [certificate, key] = ["certificate", "key"].map(|name| dir.path().join(name));
    let settings =
        format!("listen = '127.0.0.1:443'; tls = {{certificate = {certificate:?}, key = {key:?}}}");
    let host = SandboxHost::start(&settings, "");
    std::fs::write(host.path("hosts"), "127.0.0.1 api.example.test\n").unwrap();
    let mut node = host.command("node");
    node.env("E2B_DOMAIN", "example.test")
        .env("NODE_EXTRA_CA_CERTS", certificate);
    finishes(node.arg(prepared("sandboxes").join("sdk.mjs")));
}
