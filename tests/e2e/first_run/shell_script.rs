//! An ordinary shell script under podman.

use runxc_tests::{Podman, Runtime, on_both};

on_both!(pipes_forks_signals_files_and_status);

const SCRIPT: &str = r#"
seq 1000 | grep 7 | sort -rn | head -n2 | tr '\n' ' '; echo
(echo in a fork; exit 3); echo "status $?"
trap 'echo caught' USR1; kill -USR1 $$
sleep 1000 & kill -KILL $!; wait $! 2>/dev/null; echo "killed $?"
mkdir /data; seq 20000 >/data/a; cp /data/a /data/b; mv /data/b /data/c; rm /data/a
ls /data; awk '{ sum += $1 } END { print sum }' /data/c
echo complaint >&2
exec sh -c 'echo "process $$"; exit 7'
"#;

fn pipes_forks_signals_files_and_status(runtime: Runtime) {
    let output = Podman(runtime).run(&["busybox", "sh", "-c", SCRIPT]);
    assert_eq!(
        output.exits_with(7),
        "997 987 \nin a fork\nstatus 3\ncaught\nkilled 137\nc\n200010000\nprocess 1"
    );
    assert!(output.stderr.ends_with("complaint\n"), "{output}");
}
