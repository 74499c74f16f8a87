//! From `RUNTIME run` to the exit of a container that does nothing.

use std::process::Command;

use runxc_tests::{Container, Run, checkout, is_installed, program, scratch, sh};

use crate::contender::Contender;
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const ROW: &str = "run /bin/true";

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut table = Table::new(format!("{}, in millions", meter::unit()));
    if !selection.wants(ROW) {
        return Vec::new();
    }
    for contender in &selection.contenders {
        selection.attempt(contender.name(), || {
            let container = contender.runs(Container::busybox()).args(&["/bin/true"]);
            add(
                &mut table,
                contender.name(),
                container.command(&["run"]),
                "",
            );
        });
    }
    if selection.contenders == Contender::ALL && is_installed("qemu-system-x86_64") {
        selection.attempt("QEMU", || qemu(&mut table));
    }
    vec![table]
}

fn add(table: &mut Table, column: &str, mut command: Command, output: &str) {
    assert_eq!(command.run().ok().trim(), output);
    for _ in 0..meter::rounds() {
        let (_, cost) = meter::measure(|| command.run().ok());
        table.add(ROW, column, cost.amount / 1e6);
    }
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
    add(table, "QEMU microvm", qemu, "init");
}
