//! Arguments and the environment arrive byte for byte.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use runxc_tests::{Run, Runtime, on_both};

use super::busybox;

on_both!(awkward_strings_arrive_unchanged);

fn terminated(strings: &[&str]) -> Vec<u8> {
    strings.iter().flat_map(|s| s.bytes().chain([0])).collect()
}

fn awkward_strings_arrive_unchanged(runtime: Runtime) {
    let long = "x".repeat(100_000);
    let awkward = [
        "",
        " two  spaces ",
        "'\"\\$x`*",
        "line\nbreak\r\t",
        "é漢🦀",
        "--",
        &long,
    ];
    let args = [&["sh", "-c", "echo ready; read line", "sh"], &awkward[..]].concat();
    let values = awkward.iter().enumerate().map(|(n, s)| format!("V{n}={s}"));
    let values: Vec<_> = values.collect();
    let mut environment = vec!["PATH=/bin", "EQUALS=a=b", "HOME=/elsewhere"];
    environment.extend(values.iter().map(String::as_str));
    let container = busybox(runtime).args(&args);
    let container = container.set("/process/env", &environment[..]);
    let mut running = container.spawn();
    running.wait_for("ready");

    let seen = container.exec("cat /proc/1/cmdline /proc/1/environ");
    let expected = [terminated(&args), terminated(&environment)].concat();
    assert!(seen.stdout_bytes == expected, "{seen}");

    // config.json cannot hold bytes that are not UTF-8, but a command line can. runc replaces them.
    let words: [&[u8]; 6] = [
        b"V=\xfe",
        container.id.as_bytes(),
        b"sh",
        b"-c",
        br#"echo -n "$V$0""#,
        b"\xff",
    ];
    let mut exec = container.cli();
    let seen = exec
        .args(["exec", "--env"])
        .args(words.map(OsStr::from_bytes))
        .run();
    let expected = match runtime {
        Runtime::Runxc => b"\xfe\xff",
        Runtime::Runc => "\u{fffd}\u{fffd}".as_bytes(),
    };
    assert!(seen.stdout_bytes == expected, "{seen}");
}
