use std::path::Path;

use runxc_error::Result;
use runxc_protocol::MountSource;
use runxc_sys::mount::Depth;
use serde_json::{Value, json};

use crate::json::*;
use crate::*;

/// Plans a small valid configuration with the value at one path replaced.
fn plan(path: &str, value: Value) -> Result<Plan> {
    plan_under(&Settings::default(), path, value)
}

fn plan_under(settings: &Settings, path: &str, value: Value) -> Result<Plan> {
    let namespaces = ["pid", "network", "ipc", "uts"].map(|kind| json!({"type": kind}));
    let mut config = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "/usr"},
        "process": {"args": ["true"], "cwd": "/"},
        "linux": {"namespaces": namespaces},
    });
    *path
        .split('/')
        .fold(&mut config, |value, key| &mut value[key]) = value;
    Plan::new(
        parse(config.to_string().as_bytes(), "config.json")?,
        Path::new("/"),
        settings,
    )
}

fn bind(source: &str, destination: &str, options: &[&str]) -> Value {
    json!([{"type": "bind", "source": source, "destination": destination, "options": options}])
}

#[test]
fn errors_name_the_field() {
    let device = json!([{"path": "/dev/sda", "type": "b", "major": 8}]);
    let cases = [
        ("ociVersion", json!("2.0"), "ociVersion"),
        ("root", Value::Null, "root.path"),
        ("root/path", json!("/etc/passwd"), "root.path"),
        ("process/args", json!([]), "process.args"),
        ("process/args", json!(["a\0b"]), "process.args"),
        ("process/args", json!(7), "process.args"),
        ("process/cwd", json!("here"), "process.cwd"),
        ("process/env", json!(["A=1", "B"]), "process.env[1]"),
        ("process/user/uid", json!(-1), "process.user.uid"),
        (
            "process/rlimits",
            json!([{"type": "RLIMIT_X"}]),
            "process.rlimits[0].type",
        ),
        (
            "process/scheduler/policy",
            json!("FAST"),
            "process.scheduler",
        ),
        ("annotations/io.runxc.mood", json!("ring3"), "io.runxc.mood"),
        (
            "annotations/io.runxc.sysctl.vm..a",
            json!("1"),
            "sysctl.NAME",
        ),
        ("annotations/io.runxc.mode", json!("ring1"), "io.runxc.mode"),
        (
            "annotations/io.runxc.kernel",
            json!("../x"),
            "io.runxc.kernel",
        ),
        (
            "hooks/poststop",
            json!([{"path": "true"}]),
            "hooks.poststop[0]",
        ),
        (
            "linux/namespaces",
            json!([{"type": "pid"}]),
            "--network host",
        ),
        (
            "linux/namespaces",
            json!([{"type": "network"}]),
            "--pid host",
        ),
        (
            "linux/namespaces",
            json!([{"type": "user"}]),
            "linux.uidMappings",
        ),
        ("linux/devices", device, "linux.devices /dev/sda"),
        ("linux/resources/memory/limit", json!(-2), "memory.limit"),
        ("linux/resources/cpu/cpus", json!("3-1"), "cpu.cpus"),
        ("linux/resources/unified", json!({"../x.y": "1"}), "unified"),
        ("mounts", bind("/proc", "/host", &[]), "host kernel's proc"),
        ("mounts", bind("/dev", "/dev", &[]), "host's devices"),
        (
            "mounts",
            bind("/no/such/source", "/x", &[]),
            "mounts[0] (/x)",
        ),
        (
            "mounts",
            json!([{"type": "nfs", "destination": "/x"}]),
            "\"nfs\"",
        ),
    ];
    for (path, value, expected) in cases {
        let message = plan(path, value).err().expect(path).to_string();
        assert!(message.contains(expected), "{path}: {message}");
    }
}

#[test]
fn unknown_standard_fields_and_capabilities_are_ignored() {
    plan("linux/future", json!({"a": [1]})).unwrap();
    let names = json!(["CAP_FUTURE", "CAP_KILL"]);
    let plan = plan("process/capabilities/bounding", names).unwrap();
    assert_eq!(plan.guest.process.capabilities.bounding, 1 << 5);
}

#[test]
fn files_are_bounded_and_whole() {
    let endless = read_from(std::io::repeat(b' '), "config.json").unwrap_err();
    assert!(endless.to_string().contains("limit of 8 MiB"));
    for text in ["", "[]", "{", "{} {}", "null"] {
        assert!(
            parse::<Spec>(text.as_bytes(), "config.json").is_err(),
            "{text}"
        );
    }
}

#[test]
fn arguments_keep_bytes_that_are_not_utf8() {
    let process: ProcessSpec = parse(b"{\"args\": [\"\xff\\n\"]}", "process").unwrap();
    assert_eq!(process.args.unwrap()[0].as_slice(), b"\xff\n");
}

#[test]
fn rlimits_get_linuxs_numbers() {
    let limits =
        ["CPU", "NOFILE", "AS", "RTTIME"].map(|name| json!({"type": format!("RLIMIT_{name}")}));
    let rlimits = plan("process/rlimits", json!(limits))
        .unwrap()
        .guest
        .process
        .rlimits;
    let numbers: Vec<_> = rlimits.iter().map(|limit| limit.resource).collect();
    let expected = [
        libc::RLIMIT_CPU,
        libc::RLIMIT_NOFILE,
        libc::RLIMIT_AS,
        libc::RLIMIT_RTTIME,
    ];
    assert_eq!(numbers, expected);
}

#[test]
fn the_last_access_option_counts() {
    let read_only = |options| match plan("mounts", bind("usr", "x", options))
        .unwrap()
        .rootfs
        .mounts[0]
    {
        HostMount::Volume { read_only, .. } => read_only,
        _ => panic!("not a volume"),
    };
    assert_eq!(read_only(&["ro", "rw"]), None);
    assert_eq!(read_only(&["rw", "ro"]), Some(Depth::Top));
    assert_eq!(read_only(&["rro", "rw"]), Some(Depth::Recursive));
}

#[test]
fn a_bound_sys_becomes_the_guests() {
    let plan = plan("mounts", bind("/sys", "/sys", &["rbind", "ro"])).unwrap();
    assert_eq!(plan.rootfs.mounts, [HostMount::Cover]);
    let source = &plan.guest.mounts[0].source;
    assert!(matches!(source, MountSource::Kernel { fs_type, .. } if fs_type == "sysfs"));
}

#[test]
fn the_settings_give_defaults_and_can_forbid_annotations() {
    let text = b"memory = '96m'\nvcpus = 1\nmode = 'ring3'\nkernel = 'own'\nallowed_annotations = ['io.runxc.kernel']";
    let settings = Settings::parse(text, Path::new("settings")).unwrap();
    let shape = |path, value| VmResources::of(&plan_under(&settings, path, value)?, &settings);

    let VmResources { size, boot, .. } = shape("hostname", json!("plain")).unwrap();
    assert_eq!(
        (size.vcpus, size.capacity, &*boot.kernel),
        (1, 96 << 20, "own")
    );
    assert!(boot.command_line().contains("ring3"));
    let limited = shape("linux/resources/memory/limit", json!(32 << 20));
    assert_eq!(limited.unwrap().size.capacity, 32 << 20);
    let chosen = shape("annotations/io.runxc.kernel", json!("other"));
    assert_eq!(chosen.unwrap().boot.kernel, "other");
    let error = shape("annotations/io.runxc.mode", json!("ring0")).unwrap_err();
    assert!(error.to_string().contains("allowed_annotations"), "{error}");
}

/// A configuration is planned or refused, and a plan fits the protocol.
#[test]
fn fuzz_config_json() {
    let mut config: Value =
        serde_json::from_str(include_str!("../../../tests/src/config.json")).unwrap();
    config["root"]["path"] = json!("/usr");
    config["process"]["args"] = json!(["true"]);
    config["annotations"] = json!({"io.runxc.mode": "ring3", "io.runxc.max-memory": "1g"});
    config["linux"]["resources"] = json!({
        "memory": {"limit": 67108864, "swap": 134217728},
        "cpu": {"quota": 150000, "period": 100000, "shares": 512, "cpus": "0-1,3"},
        "pids": {"limit": 99},
    });
    let (config, settings) = (config.to_string(), Settings::default());
    let planned = |text: &[u8]| {
        let plan = Plan::new(parse(text, "config.json")?, Path::new("/"), &settings)?;
        plan.for_guest("name", &VmResources::of(&plan, &settings)?)
    };
    planned(config.as_bytes()).unwrap();
    runxc_fuzz::run(2000, |rng| {
        if let Ok(container) = planned(&runxc_fuzz::mutate_text(rng, &config)) {
            runxc_protocol::encode(&runxc_protocol::Request::Create(container.into())).unwrap();
        }
    });
}
