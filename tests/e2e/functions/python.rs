use std::fs;

use runxc_tests::{FunctionHost, Namespace, Rootfs, Run, checkout, sh};

/// Runs the commands of the manual's example as they stand there.
#[test]
fn the_manuals_example_serves_state_from_before_the_snapshot() {
    let manual = fs::read_to_string(checkout().join("docs/functions.md")).unwrap();
    let script = manual.split("```sh\n").nth(1).unwrap();
    let (dir, script) = (Rootfs::system(), script.split("```").next().unwrap());
    sh(script).current_dir(dir.path()).run().ok();
    let config = fs::read_to_string(dir.join("functions.toml")).unwrap();
    let config = format!("{config}timeout = '4m'\nstart_timeout = '4m'");
    let host = FunctionHost::with_config(Namespace::create(), dir, &config);
    assert_eq!(host.ok("/primes/1000"), "7919\n");
    assert_eq!(host.ok("/primes/5000"), "48611\n");
    assert_eq!(host.process.stderr().matches("sieving").count(), 1);
}
