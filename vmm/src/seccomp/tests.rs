use std::collections::BTreeSet;
use std::env;
use std::process::Command;

use super::*;
use crate::exit::Ending;
use crate::thread::spawn;

const KINDS: [(Kind, &str); 5] = [
    (Kind::Vcpu, "`vcpuN` of a function or sandbox"),
    (Kind::VcpuWithFiles, "`vcpuN` of a container"),
    (Kind::Devices, "`devices`"),
    (Kind::Files, "`files`"),
    (Kind::Disks, "`disks`"),
];

#[test]
fn no_rule_repeats_or_hides_another() {
    for rules in KINDS.map(|(kind, _)| kind.allowlist()) {
        for (index, rule) in rules.iter().enumerate() {
            let covers = |other: &&Rule| *other == rule || **other == allow(rule.call);
            assert_eq!(
                rules.iter().filter(covers).count(),
                1,
                "rule {index}: {rule:?}"
            );
        }
    }
}

/// Each case starts threads in a copy of this test, one of which makes one harmless call.
#[test]
fn a_call_outside_the_list_ends_the_process_and_is_named() {
    const CASE: &str = "RUNXC_SECCOMP_CASE";
    let executable = libc::PROT_EXEC.into();
    let cases = [
        (Kind::Vcpu, libc::SYS_ioctl, [-1, 0xae80, 0], true),
        (Kind::Vcpu, libc::SYS_ioctl, [-1, 0xae01, 0], false),
        (Kind::Vcpu, libc::SYS_mmap, [0, 0, 0], true),
        (Kind::Vcpu, libc::SYS_mmap, [0, 0, executable], false),
        (Kind::Vcpu, libc::SYS_tgkill, [-1, 0, 0], false),
        (Kind::Vcpu, libc::SYS_openat, [-1, 0, 0], false),
        (Kind::VcpuWithFiles, libc::SYS_openat, [-1, 0, 0], true),
        (Kind::VcpuWithFiles, libc::SYS_fsync, [-1, 0, 0], false),
        (Kind::Devices, libc::SYS_openat, [-1, 0, 0], false),
        (Kind::Devices, libc::SYS_socket, [-1, 0, 0], false),
        (
            Kind::Files,
            libc::SYS_mknodat,
            [-1, 0, libc::S_IFIFO.into()],
            true,
        ),
        (
            Kind::Files,
            libc::SYS_mknodat,
            [-1, 0, libc::S_IFCHR.into()],
            false,
        ),
        (Kind::Files, libc::SYS_execve, [0i64, 0, 0], false),
        (Kind::Files, libc::SYS_clone3, [0, 0, 0], false),
        (Kind::Files, libc::SYS_seccomp, [-1, 0, 0], false),
        (Kind::Files, libc::SYS_madvise, [1, 0, 4], true),
        (Kind::Files, libc::SYS_madvise, [1, 0, 9], false),
    ];
    if let Ok(index) = env::var(CASE) {
        let index: usize = index.parse().unwrap();
        let (kind, call, [a, b, c], _) = cases[index];
        // SAFETY: the arguments are invalid, so the call fails if it is made.
        let try_it = move || unsafe {
            libc::syscall(call, a, b, c, 0, 0, 0);
            libc::_exit(42);
        };
        let threads = if kind == Kind::Files { 3 } else { 1 };
        let work = move |number| move || (number == index % threads).then(try_it).unwrap_or(());
        let ending = Ending::new().unwrap().into();
        spawn(
            kind,
            &ending,
            (0..threads).map(|n| (String::new(), work(n))),
        )
        .unwrap();
        loop {
            std::thread::park();
        }
    }
    let name = std::thread::current().name().unwrap().to_owned();
    for (index, (_, call, _, allowed)) in cases.into_iter().enumerate() {
        let mut copy = Command::new(env::current_exe().unwrap());
        let output = copy
            .args(["--exact", &name])
            .env(CASE, index.to_string())
            .output()
            .unwrap();
        let named =
            String::from_utf8_lossy(&output.stderr).contains(&format!("system call {call},"));
        let expected = (Some(if allowed { 42 } else { 159 }), !allowed);
        assert_eq!((output.status.code(), named), expected, "case {index}");
    }
}

#[test]
fn the_documented_sizes_are_true() {
    let page = include_str!("../../../docs/security.md");
    for (kind, name) in KINDS {
        let calls: BTreeSet<_> = kind.allowlist().iter().map(|rule| rule.call).collect();
        let row = format!("| {name} | {} |", calls.len());
        assert!(page.contains(&row), "docs/security.md lacks {row}");
    }
}
