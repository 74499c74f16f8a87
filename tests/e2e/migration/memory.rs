use runxc_tests::{Container, Hosts, Run, Running, sh};

/// The program ends at the first stale page, so two laps show that there is none.
fn assert_intact(output: &mut Running) {
    runxc_tests::wait_until("two laps", || {
        let text = output.stdout();
        assert!(!text.contains("stale"), "{text}");
        text.matches("lap").count() >= 2
    });
}

#[test]
#[ignore = "long"]
fn a_guest_that_outruns_the_link_is_slowed_and_arrives_intact() {
    let container = Container::busybox().program(&["dirty", "32", "8192"]);
    let hosts = Hosts::around(container.annotation("io.runxc.cpu", "x86-64-v2"));
    let mut output = hosts.sides[0].spawn();
    output.wait_for("filled");
    let flags = hosts.sides[0].exec("grep -m 1 flags /proc/cpuinfo").ok();
    assert!(
        flags.contains(" sse4_2") && !flags.contains(" avx"),
        "{flags}"
    );

    let (report, mut output) = hosts.move_to(1, &[]);
    assert!(report["throttle_percent"].as_u64() >= Some(50), "{report}");
    assert_intact(&mut output);
}

#[test]
fn a_generation_has_aes_and_nothing_later() {
    let host = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let (generation, is_v3) = match [" erms ", "AuthenticAMD"].map(|word| host.contains(word)) {
        [_, true] => ("zen", true),
        [true, _] => ("haswell", true),
        // Bochs boots with fast strings off.
        _ => ("westmere", false),
    };
    let container = Container::busybox().sh("grep -m 1 flags /proc/cpuinfo");
    let container = container.annotation("io.runxc.cpu", generation);
    let flags = container.run().ok();
    let has = |name| flags.split_whitespace().any(|flag| flag == name);
    assert_eq!(
        ["aes", "fsgsbase", "avx2", "clwb", "pku"].map(has),
        [true, is_v3, is_v3, false, false]
    );
}

#[test]
fn pages_are_merged_only_for_the_hosts_tenant() {
    let container = Container::busybox().sh("echo up; exec sleep 1d");
    let settings = container.bundle().join("settings.toml");
    std::fs::write(&settings, "merge_pages_for = 'shop'").unwrap();
    let is_mergeable = |container: &Container| {
        let mut running = container
            .command(&["run"])
            .env("RUNXC_CONFIG", &settings)
            .start();
        running.wait_for("up");
        let mut maps =
            sh(r#"cat $(grep -ls "/$1" /proc/[0-9]*/cgroup | sed s/cgroup/smaps/) || true"#);
        let maps = maps.arg(&container.id).run().ok();
        assert!(maps.contains("VmFlags"));
        maps.contains(" mg ")
    };
    let of = |tenant| container.twin().annotation("io.runxc.merge-pages", tenant);
    assert!(!is_mergeable(&container));
    assert!(is_mergeable(&of("shop")));
    let stranger = of("bank");
    let mut run = stranger.command(&["run"]);
    run.env("RUNXC_CONFIG", &settings)
        .run()
        .fails_with("merge_pages_for");
}
