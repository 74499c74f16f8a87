//! From the command that starts a container to the exit of one that does nothing.

use std::fs;
use std::process::Command;

use runxc_tests::cri::Pod;
use runxc_tests::{Container, Containerd, Run, checkout, is_installed, program, scratch, sh};

use crate::contender::Contender::{self, Crun, Ring0, Runc};
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const ROW: &str = "run /bin/true";

/// Returns the cost of each round.
type Measure = fn(Contender) -> Vec<f64>;

const ROWS: [(&str, &[Contender], Measure); 5] = [
    (ROW, &Contender::ALL, plain),
    ("with no template yet", &[Ring0], first_use),
    ("with a cold boot", &[Ring0], cold),
    ("podman run, on a bridge", &[Ring0, Runc, Crun], podman),
    ("a pod, through the CRI", &[Ring0, Runc], pod),
];

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut table = Table::new(format!("{}, in millions", meter::unit()));
    for (row, able, measure) in ROWS.into_iter().filter(|(row, ..)| selection.wants(row)) {
        for &contender in selection.contenders.iter().filter(|one| able.contains(one)) {
            selection.attempt(&format!("{row}: {}", contender.name()), || {
                for cost in measure(contender) {
                    table.add(row, contender.name(), cost / 1e6);
                }
            });
        }
    }
    let is_whole = selection.contenders == Contender::ALL && selection.wants(ROW);
    if is_whole && is_installed("qemu-system-x86_64") {
        selection.attempt("QEMU", || qemu(&mut table));
    }
    vec![table]
}

/// Leaves out the first round, which warms up.
fn repeat(round: impl FnMut(usize) -> f64) -> Vec<f64> {
    (0..=meter::rounds()).map(round).collect::<Vec<_>>()[1..].to_vec()
}

fn cost_of(command: &mut Command, output: &str) -> f64 {
    let (said, cost) = meter::measure(|| command.run().ok());
    assert_eq!(said.trim(), output);
    cost.amount
}

fn bundle(contender: Contender) -> Container {
    contender.runs(Container::busybox()).args(&["/bin/true"])
}

fn plain(contender: Contender) -> Vec<f64> {
    let container = bundle(contender);
    repeat(|_| cost_of(&mut container.command(&["run"]), ""))
}

fn first_use(contender: Contender) -> Vec<f64> {
    let (container, dir) = (bundle(contender), scratch());
    let (settings, templates) = (dir.path().join("toml"), dir.path().join("templates"));
    fs::write(&settings, format!("template_dir = {templates:?}")).unwrap();
    repeat(|_| {
        let cost = cost_of(
            container.command(&["run"]).env("RUNXC_CONFIG", &settings),
            "",
        );
        fs::remove_dir_all(&templates).unwrap();
        cost
    })
}

fn cold(contender: Contender) -> Vec<f64> {
    let container = bundle(contender).annotation("io.runxc.boot", "cold");
    repeat(|_| cost_of(&mut container.command(&["run"]), ""))
}

fn podman(contender: Contender) -> Vec<f64> {
    let mut podman = Command::new("podman");
    podman.args(["--runtime", contender.program(), "run", "--rm"]);
    podman.args(["--cpus=1", "--network=bridge", "busybox", "/bin/true"]);
    repeat(|_| cost_of(&mut podman, ""))
}

/// The pod is made, starts one container and is removed.
fn pod(contender: Contender) -> Vec<f64> {
    let node = &Containerd::start();
    let whole = || {
        let pod = Pod::run_under(contender.program(), node, 256);
        pod.start(node, "idler", "exec sleep 1d", &[]);
        pod.remove(node);
    };
    repeat(|_| meter::measure(whole).1.amount)
}

/// The same kernel with no device, no file system and no container: the least that QEMU can do.
fn qemu(table: &mut Table) {
    let dir = scratch();
    sh(r#"cp "$1" init; echo init | busybox cpio -o -H newc >initramfs"#)
        .arg(program("reboot"))
        .current_dir(&dir)
        .run()
        .ok();
    let mut qemu = Command::new("qemu-system-x86_64");
    let options = "-machine microvm,acpi=off -accel kvm -cpu host -m 128 -nodefaults \
                   -no-user-config -no-reboot -display none -serial stdio -initrd initramfs";
    qemu.args(options.split_whitespace()).current_dir(&dir);
    let command_line = "console=ttyS0 loglevel=0 reboot=t panic=-1 xlibos.mode=ring3";
    qemu.args(["-append", command_line, "-kernel"]);
    qemu.arg(checkout().join("target/stage/lib/runxc/kernels/default/vmlinux"));
    for cost in repeat(|_| cost_of(&mut qemu, "init")) {
        table.add(ROW, "QEMU microvm", cost / 1e6);
    }
}
