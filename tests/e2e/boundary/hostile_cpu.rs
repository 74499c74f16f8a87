//! A guest that crashes or seizes its CPU ends only itself, and says how.

use std::fs;

use runxc_tests::{Container, Run, sh, wait_until};

use super::scene::{Scene, processes_of};

#[test]
fn a_triple_fault_ends_the_container() {
    let mut scene = Scene::new();
    let attacker = scene
        .attacker()
        .program(&["boundary_crash", "triple-fault"]);
    scene.play(&attacker, "ready", |_, running| {
        running.wait().fails_with("triple fault")
    });
}

#[test]
fn a_flood_of_the_kernel_log_comes_out_bounded_and_as_text() {
    let mut scene = Scene::new();
    let attacker = scene.attacker().program(&["boundary_crash", "flood"]);
    scene.play(&attacker, "ready", |scene, running| {
        drop(running.take_stdin());
        scene.assert_neighbour_serves();
        let output = running.wait();
        output.fails_with(r#"x1b[2J"#);
        assert!(
            output.stderr.len() < 70 << 10,
            "{} bytes",
            output.stderr.len()
        );
        assert!(
            !output
                .stderr
                .contains(|c: char| c != '\n' && !(' '..='~').contains(&c))
        );
    });
}

/// The time that the container's processes have spent running guest code, in ticks.
fn guest_time(container: &Container) -> u64 {
    let ticks = |pid: String| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        stat.rsplit(") ")
            .next()?
            .split(' ')
            .nth(40)?
            .parse::<u64>()
            .ok()
    };
    processes_of(container).into_iter().filter_map(ticks).sum()
}

#[test]
fn a_guest_that_spins_with_interrupts_off_is_killed_without_its_help() {
    let mut scene = Scene::new();
    let ways: [fn(&Container); 3] = [
        |container| drop(container.command(&["delete", "--force"]).run().ok()),
        |container| container.kill("KILL"),
        |container| {
            drop(
                sh(&format!("kill -9 {}", container.state()["pid"]))
                    .run()
                    .ok(),
            )
        },
    ];
    for kill in ways {
        let attacker = scene.attacker().program(&["boundary_crash", "spin"]);
        scene.play(&attacker, "ready", |scene, running| {
            let before = guest_time(&attacker);
            drop(running.take_stdin());
            wait_until("the guest to spin", || guest_time(&attacker) > before + 100);
            scene.assert_neighbour_serves();
            kill(&attacker);
            running.wait().exits_with(137);
        });
    }
}

#[test]
fn a_kernel_panic_is_reported_with_the_kernel_s_log_and_loses_no_queued_write() {
    let container = Container::busybox().capability("CAP_SYSLOG");
    let container = container.program(&["boundary_crash", "panic", "/last"]);
    let output = container.run();
    let written = std::fs::read(container.rootfs.path().join("last"));
    assert_eq!(written.unwrap(), b"last words");
    output.fails_with("the guest kernel panicked");
    output.fails_with("Kernel panic - not syncing");
}

#[test]
fn an_instruction_that_kvm_cannot_emulate_is_a_signal_to_a_process_and_the_end_of_a_kernel() {
    let container = Container::busybox().capability("CAP_SYSLOG");
    let container = container.program(&["boundary_crash", "emulation"]);
    let mut running = container.spawn();
    running.wait_for("SIGILL");
    running
        .wait()
        .fails_with("KVM could not emulate an instruction");
}
