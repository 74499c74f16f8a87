//! A command that cannot run gets the status that shells give it.

use runxc_tests::{Podman, Run, Runtime, on_both};

on_both!(
    a_missing_command_gives_127_and_a_directory_126,
    #[ignore = "long"]
    exec_gives_the_same_statuses,
);

fn a_missing_command_gives_127_and_a_directory_126(runtime: Runtime) {
    Podman(runtime).run(&["busybox", "nosuch"]).exits_with(127);
    Podman(runtime).run(&["busybox", "/etc"]).exits_with(126);
}

fn exec_gives_the_same_statuses(runtime: Runtime) {
    let container = Podman(runtime).detach(&["busybox", "sleep", "9999"]);
    for (command, status) in [("nosuch", 127), ("/no/such", 127), ("/etc/passwd", 126)] {
        container
            .command(&["exec"])
            .arg(command)
            .run()
            .exits_with(status);
    }
    container.exec("exit 255").exits_with(255);
    container.exec("kill -SEGV $$").exits_with(139);
}
