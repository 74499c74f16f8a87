//! The host and a container change one tree in turn, and neither ever sees it as it was.

use std::path::Path;
use std::process::Command;

use runxc_tests::workloads::Connection;
use runxc_tests::{
    Network, Podman, Run, Runtime, is_full, on_both, program, scratch, sh, wait_until,
};

use super::busybox;

on_both!(
    on_a_volume_over_the_network,
    on_an_overlay_root_over_stdio,
    one_of_two_containers_gets_each_name_and_no_appended_line_is_lost,
);

fn player(tree: &Path) -> Connection {
    Connection::through(Command::new(program("tree_player")).arg(tree)).unwrap()
}

fn ask(player: &mut Connection, line: &str) -> Vec<String> {
    player.send(line).unwrap();
    player
        .line()
        .unwrap()
        .split(' ')
        .map(str::to_owned)
        .collect()
}

/// Two more players do the same to another tree, on the host alone.
fn play(guest: Connection, tree: &Path) {
    let model = scratch();
    let mut players = [guest, player(tree)];
    let mut models = [(); 2].map(|()| player(model.path()));
    for turn in 0..if is_full() { 3000 } else { 300 } {
        // The guest queues nothing for a file that the host has just changed, so it also plays alone.
        let side = usize::from(turn % 100 < 50 && turn % 2 == 0);
        let line = format!("play {turn} {}\n", [1, 3, 20][turn % 3]);
        let expected = ask(&mut models[side], &line);
        assert_eq!(ask(&mut players[side], &line), expected, "turn {turn}");
        if turn % 7 == 0 {
            // The host first: the guest's enquiries would have its queue applied.
            let on_host = ask(&mut players[1], "show\n");
            assert_eq!(ask(&mut players[0], "show\n"), on_host, "turn {turn}");
        }
    }
}

fn on_a_volume_over_the_network(runtime: Runtime) {
    let (volume, network) = (scratch(), Network::create());
    let container = busybox(runtime)
        .bind(&volume, "/tree", "rw")
        .namespace("network", network.server_namespace())
        .install("tree_player")
        .sh("exec nc -l -p 7000 -e /programs/tree_player /tree");
    let _running = container.spawn();
    let mut guest = None;
    wait_until("the player listens", || {
        guest = Connection::tcp(&network, 7000).ok();
        guest.is_some()
    });
    play(guest.unwrap(), volume.path());
}

fn on_an_overlay_root_over_stdio(runtime: Runtime) {
    let player = format!("--volume={}:/player:ro", program("tree_player").display());
    let container = Podman(runtime).detach(&[&player, "busybox", "sleep", "9999"]);
    container.exec("mkdir /tree").ok();
    let root = container.command(&["mount"]).run().ok();
    let mut exec = container.command(&["exec", "--interactive"]);
    let guest = Connection::through(exec.args(["/player", "/tree"])).unwrap();
    play(guest, &Path::new(&root).join("tree"));
}

fn one_of_two_containers_gets_each_name_and_no_appended_line_is_lost(runtime: Runtime) {
    let volume = scratch();
    // With `set -C` the shell uses O_EXCL.
    let script =
        "cd /volume; touch ready.$$.$(hostname); until [ $(ls ready.* | wc -l) = 2 ]; do :; done
        set -C; for n in $(seq 300); do if true 2>/dev/null >lock.$n; then echo $n >>won; fi; done";
    let containers = ["a", "b"].map(|name| {
        let container = busybox(runtime).set("/hostname", name);
        container.bind(&volume, "/volume", "rw").sh(script)
    });
    for mut running in containers.each_ref().map(|container| container.spawn()) {
        running.wait().ok();
    }
    let won = sh("sort -n won").current_dir(&volume).run().ok();
    assert_eq!(won, sh("seq 300").run().ok());
}
