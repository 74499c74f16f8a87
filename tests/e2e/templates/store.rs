//! The directory of templates, under faults and in an administrator's hands.

use std::fs;
use std::path::Path;
use std::process::Command;

use runxc_tests::{Container, Run, Value, checkout, json, sh};

use super::{Host, monitor_file};

#[test]
fn a_cut_corrupt_or_stale_template_is_made_again() {
    let kernels = runxc_tests::scratch();
    let host = Host::new(&format!("kernel_folder = {:?}", kernels.path()));
    let shipped = checkout().join("target/stage/lib/runxc/kernels/default");
    sh(r#"cp -r "$1" "$2""#)
        .args([&shipped, kernels.path()])
        .run()
        .ok();
    let container = Container::busybox().args(&["echo", "ran"]);
    let path = host.template(&["warm", "--cpus=1"]).ok();
    let overwrite = |place| format!(r#"echo x | dd of="$1" bs=1 seek={place} conv=notrunc"#);
    let keeping_its_time = |damage: &str| format!(r#"{damage}; touch -md @0 "$1""#);
    for (damage, cause) in [
        (keeping_its_time(r#"truncate -s 9M "$1""#), "cut short"),
        (keeping_its_time(&overwrite(5000)), "corrupt"),
        (overwrite(20 << 20), "it has been written to"),
        (
            r#"touch "$2"/default/vmlinux"#.into(),
            "its kernel has changed",
        ),
    ] {
        sh(&damage).arg(&path).arg(kernels.path()).run().ok();
        assert_eq!(host.list("status"), ["unusable"]);
        let output = host.run(&container);
        assert_eq!(output.ok(), "ran");
        let warning = output.stderr;
        assert!(
            warning.contains("is made again") && warning.contains(cause),
            "{warning}"
        );
        assert_eq!(host.list("status"), ["ready"]);
    }
    assert_eq!(host.run(&container).stderr, "");
    assert_eq!(fs::read_dir(host.templates()).unwrap().count(), 2);
}

#[test]
fn the_first_clone_notes_its_working_set_and_a_damaged_one_is_replaced() {
    let (host, container) = (Host::new(""), Container::busybox().args(&["echo", "ran"]));
    let path = Path::new(&host.template(&["warm", "--cpus=1"]).ok()).with_extension("pages");
    let run = || {
        let output = host.run(&container);
        assert_eq!((&*output.ok(), &*output.stderr), ("ran", ""));
        serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap()
    };
    let pages = |noted: &Value| -> u64 {
        let runs = noted["runs"].as_array().unwrap().iter();
        runs.map(|run| run[1].as_u64().unwrap()).sum()
    };
    let mut noted = run();
    assert!((100..1500).contains(&pages(&noted)), "{noted}");

    noted["runs"] = json!([[0, 65535], [u32::MAX, 65535]]);
    fs::write(&path, noted.to_string()).unwrap();
    assert_eq!(run(), noted);
    fs::write(&path, "{").unwrap();
    assert!((100..1500).contains(&pages(&run())));
    host.template(&["prune", "--all"]).ok();
    assert!(!path.exists());
}

#[test]
fn a_full_disk_or_an_unsafe_directory_means_a_cold_boot() {
    let (host, container) = (Host::new(""), Container::busybox().args(&["echo", "ran"]));
    fs::create_dir(host.templates()).unwrap();
    let run = container.command(&["run"]);
    for (options, cause) in [
        ("size=1m,mode=700", "has 1 MiB free"),
        ("mode=1777", "another user"),
    ] {
        let script = format!(r#"mount -t tmpfs -o {options} none "$0"; "$@"; ls "$0""#);
        let mut command = host.configure(Command::new("unshare"));
        command
            .args(["--mount", "sh", "-ec", &script])
            .arg(host.templates());
        command.arg(run.get_program()).args(run.get_args());
        let output = command.current_dir(container.bundle()).run();
        assert_eq!(output.ok(), "ran");
        let warning = output.stderr;
        assert!(
            warning.contains("the VM boots cold") && warning.contains(cause),
            "{warning}"
        );
    }
}

#[test]
fn an_image_cannot_overrule_the_setting_for_a_cold_boot() {
    let host = Host::new("boot = 'cold'");
    let container = Container::busybox().annotation("io.runxc.boot", "auto");
    host.run(&container.args(&["true"])).ok();
    assert!(!host.templates().exists());
}

#[test]
fn the_least_recently_used_is_evicted_and_prune_takes_the_unusable() {
    // Room for two, of 17 to 25 MiB each.
    let host = Host::new("template_limit = '50m'");
    let warm = |mib: u64| {
        host.template(&["warm", "--cpus=1", &format!("--memory={mib}m")])
            .ok()
    };
    for mib in [64, 66, 64, 68] {
        warm(mib);
    }
    assert_eq!(host.list("memory"), [68 << 20, 64 << 20]);
    assert!(host.template(&["list"]).ok().contains("68 MiB"));

    let damaged = warm(64);
    fs::write(&damaged, "").unwrap();
    assert_eq!(host.template(&["prune"]).ok(), damaged);
    assert_eq!(host.list("memory"), [68 << 20]);
    host.template(&["prune", "--all"]).ok();
    assert_eq!(fs::read_dir(host.templates()).unwrap().count(), 0);
    host.template(&["warm", "--annotation=io.runxc.mode=ring1"])
        .fails_with("none of ring0, ring3");
}

#[test]
fn many_at_once_make_one() {
    let host = Host::new("");
    let start = |_| {
        let mut command = host.configure(Command::new("runxc"));
        command
            .args(["--debug", "template", "warm", "--cpus=1"])
            .start()
    };
    let all: Vec<_> = (0..8).map(start).collect();
    let outputs = all.into_iter().map(|mut one| one.wait());
    let makers = outputs
        .filter(|output| !output.ok().is_empty() && output.stderr.contains("made the template"));
    assert_eq!(makers.count(), 1);
}

#[test]
#[ignore = "long"]
fn fifty_starts_at_once_share_one() {
    let host = Host::new("");
    let container = |_| Container::busybox().sh("echo up; sleep 1d");
    let containers: Vec<_> = (0..50).map(container).collect();
    let mut running: Vec<_> = containers.iter().map(|one| host.spawn(one)).collect();
    running.iter_mut().for_each(|one| one.wait_for("up"));
    let [path] = &host.list("path")[..] else {
        panic!("there is not one template");
    };
    let path = path.as_str().unwrap();
    for container in &containers {
        // A second template would have taken the name of the first.
        let maps = monitor_file(container, "maps");
        assert!(maps.lines().any(|line| line.ends_with(path)), "{maps}");
    }
}
