//! Choosing among installed kernels, by annotation and in the settings.

use std::fs;

use runxc_tests::{Container, Run, checkout, scratch, sh};

#[test]
fn the_settings_choose_and_a_bad_kernel_names_the_cure() {
    let dir = scratch();
    let (settings, own) = (
        dir.path().join("config.toml"),
        dir.path().join("kernels/own"),
    );
    sh(r#"mkdir -p "$2"; cp "$1"/* "$2""#)
        .args([
            &checkout().join("target/stage/lib/runxc/kernels/default"),
            &own,
        ])
        .run()
        .ok();
    let text = format!(
        "\u{feff}kernel_folder = {:?}\r\nkernel = 'own'\r\nmode = 'ring3'\r\n",
        own.parent().unwrap()
    );
    fs::write(&settings, &text).unwrap();
    let container = Container::busybox().program(&["ring"]);
    let runxc = |words: &[&str]| {
        container
            .cli()
            .args(words)
            .env("RUNXC_CONFIG", &settings)
            .run()
    };
    let run = || runxc(&["run", &container.id]);

    assert_eq!(run().ok(), "3");
    let listed = || runxc(&["kernel", "list", "--format=json"]).json();
    let status = || {
        let is_own = |kernel: &&runxc_tests::Value| kernel["name"] == "own";
        Some(listed().as_array()?.iter().find(is_own)?["status"].clone())
    };
    assert_eq!(status().unwrap(), "ready");

    fs::write(own.join("vmlinux"), "cut short").unwrap();
    run().fails_with("runxc kernel build own");
    fs::write(own.join("interface"), "0").unwrap();
    run().fails_with("another release of runxc: run `runxc kernel build own`");
    assert_eq!(status().unwrap(), "unusable");
    runxc(&["kernel", "remove", "own"]).ok();
    assert_eq!(status(), None);
    run().fails_with("is not installed: run `runxc kernel build own`");
    runxc(&["check"]).fails_with("runxc kernel build own");
    runxc(&["kernel", "build", "own", "--config=ipsv"]).fails_with("one of ipvs, uniprocessor");

    fs::write(&settings, text + "vcpu = 1\r\n").unwrap();
    run().fails_with("config.toml, line 4: unknown field `vcpu`");
    assert_eq!(runxc(&["list", "--quiet"]).ok(), "");
}

#[test]
#[ignore = "long"]
fn the_uniprocessor_kernel_runs_in_ring_0_on_one_cpu() {
    let container = Container::busybox().annotation("io.runxc.kernel", "uniprocessor");
    let container = container
        .cpus(2)
        .install("ring")
        .sh("nproc; ring; uname -v | grep -c SMP || :
        dd if=/dev/zero of=/dev/null count=9999 2>/dev/null; cat /proc/xlibos/stats");
    let output = container.run().ok();
    assert!(output.starts_with("1\n0\n0\n"), "{output}");
    assert!(
        runxc_tests::Stats::parse(&output).calls_direct > 10_000,
        "{output}"
    );
}
