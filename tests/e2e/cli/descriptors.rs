//! `--preserve-fds` passes those descriptors, and no others.

use std::fs;

use runxc_tests::{Container, Run, Runtime, on_both, sh};

on_both!(preserved_descriptors_carry_bytes);

fn preserved_descriptors_carry_bytes(runtime: Runtime) {
    let script = "tr a-z A-Z <&3 >&4; test ! -e /proc/$$/fd/5";
    let container = Container::busybox().runtime(runtime).sh(script);
    let run = container.command(&["run", "--preserve-fds=2"]);
    sh(r#"echo passed >in; exec "$@" 3<in 4>out 5<in"#)
        .arg(run.get_program())
        .args(run.get_args())
        .current_dir(container.bundle())
        .run()
        .ok();
    assert_eq!(
        fs::read_to_string(container.bundle().join("out")).unwrap(),
        "PASSED\n"
    );
}

#[test]
fn a_closed_descriptor_is_an_error() {
    let container = Container::busybox();
    container
        .command(&["run", "--preserve-fds=1"])
        .run()
        .fails_with("descriptor 3 is not open");
}
