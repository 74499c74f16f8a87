//! The process has the user, privileges and settings of its spec.

use runxc_tests::{Mode, Podman, Runtime, json, on_both};

use super::busybox;

on_both!(
    the_spec_shapes_the_process,
    #[ignore = "long"]
    podmans_user_is_honoured,
    #[ignore = "long"]
    a_user_namespace_has_root_and_a_network,
    #[ignore = "long"]
    the_seccomp_profile_applies_in_ring_3,
);

fn the_spec_shapes_the_process(runtime: Runtime) {
    let user = json!({"uid": 65534, "gid": 1000, "additionalGids": [5, 6], "umask": 0o27});
    let kill = ["CAP_KILL"];
    let capabilities = json!({"bounding": ["CAP_CHOWN", "CAP_KILL"],
        "effective": kill, "permitted": kill, "inheritable": kill, "ambient": kill});
    let sysctls = json!({"net.ipv4.ip_default_ttl": "77", "kernel.msgmax": "4096"});
    let container = busybox(runtime)
        .set("/process/user", user)
        .set("/process/capabilities", capabilities)
        .set(
            "/process/rlimits",
            json!([{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}]),
        )
        .set("/process/noNewPrivileges", true)
        .set("/process/oomScoreAdj", 300)
        .set("/process/cwd", "/made/here")
        .set("/linux/sysctl", sysctls)
        .sh(r#"echo $(id -u) $(id -G) $(umask) $HOME $PWD $(hostname) $$
            echo $(ulimit -Sn) $(ulimit -Hn) $(cat /proc/self/oom_score_adj)
            echo $(grep -E '^(Cap|NoNewPrivs)' /proc/self/status | sed 's/\t0*/ /')
            echo $(cat /proc/sys/net/ipv4/ip_default_ttl /proc/sys/kernel/msgmax) >/dev/stdout"#);
    container
        .rootfs
        .write("/etc/passwd", "web:x:65534:1::/srv:/bin/sh\n");
    let expected = "65534 1000 5 6 0027 /srv /made/here test 1\n100 200 300\n\
        CapInh: 20 CapPrm: 20 CapEff: 20 CapBnd: 21 CapAmb: 20 NoNewPrivs: 1\n77 4096";
    assert_eq!(container.run().ok(), expected);
}

fn podmans_user_is_honoured(runtime: Runtime) {
    let script = "id -u; id -g; touch /tmp/mine; stat -c %u:%g /tmp/mine; ! touch /etc/theirs";
    let output = Podman(runtime).run(&["--user=1000:1000", "busybox", "sh", "-ec", script]);
    assert_eq!(output.ok(), "1000\n1000\n1000:1000");
}

/// Podman fills this namespace between `create` and `start`.
fn a_user_namespace_has_root_and_a_network(runtime: Runtime) {
    let script = "id -u; stat -c %u /bin/busybox; set -- $(ip route | grep default)
        ping -c 1 -W 60 $3 >/dev/null; echo $5";
    let flags = [
        "--uidmap=0:100000:65536",
        "--network=bridge",
        "--cap-add=NET_RAW",
    ];
    let output = Podman(runtime).run(&[&flags[..], &["busybox", "sh", "-ec", script]].concat());
    assert_eq!(output.ok(), "0\n0\neth0");
}

fn the_seccomp_profile_applies_in_ring_3(runtime: Runtime) {
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW",
        "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28}]});
    let container = || {
        busybox(runtime)
            .set("/linux/seccomp", profile.clone())
            .sh("mkdir /new")
    };
    container()
        .mode(Mode::Ring3)
        .run()
        .fails_with("No space left");
    let in_ring_0 = container().run();
    match runtime {
        Runtime::Runxc => drop(in_ring_0.ok()),
        Runtime::Runc => in_ring_0.fails_with("No space left"),
    }
}
