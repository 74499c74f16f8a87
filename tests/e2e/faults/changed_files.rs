//! Files that change between a checkpoint and its restore.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use runxc_tests::{Container, Run, sh};

fn save(container: &Container) {
    let mut running = container.spawn();
    let _stdin = running.take_stdin();
    running.wait_for("ready");
    container.command(&["checkpoint"]).run().ok();
}

/// With contents of the same size, neither that nor its time shows the change.
fn rewrite_in_disguise(path: &Path, contents: &[u8]) {
    let modified = path.metadata().unwrap().modified().unwrap();
    let mut file = File::create(path).unwrap();
    file.write_all(contents).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn what_is_open_or_cached_is_read_anew() {
    // The loop leaves what is cached fresh, whenever the checkpoint comes. The shell does all of it
    // itself, so that it reads within the second for which the guest trusts its cache.
    let script = "exec 3</open 4</alike; cat /open /alike /cached >/dev/null; echo ready
        until read -t 0.1 line; do test -e /open -a -e /cached -a -e /gone || :; done
        read -r first <&3; read -r second <&3; read -r cached </cached
        test -e /gone || gone=gone
        echo $first $second, $cached, $gone, $(cat <&4)";
    let container = Container::busybox().sh(script);
    for name in ["open", "alike", "cached", "gone"] {
        container.rootfs.write(name, "old\nold\n");
    }
    save(&container);

    container.rootfs.write("open", "new\nand longer\n");
    container.rootfs.write("cached", "new and longer too\n");
    rewrite_in_disguise(&container.rootfs.join("alike"), b"new\nnew\n");
    fs::remove_file(container.rootfs.join("gone")).unwrap();
    let restored = container.command(&["restore"]).run_with_input("\n");
    assert_eq!(
        restored.ok(),
        "new and longer, new and longer too, gone, new new"
    );
}

#[test]
fn a_mapped_or_running_file_must_have_the_same_contents() {
    let container = Container::busybox().program(&["witness", "map", "/data"]);
    let data = container.rootfs.join("data");
    fs::write(&data, vec![b'o'; 1 << 20]).unwrap();
    save(&container);
    let restore = || container.command(&["restore"]).run_with_input("\n");
    let assert_refused = |name: &str| {
        let refused = restore();
        refused.fails_with(&format!("{name} has changed since the checkpoint"));
        assert_eq!((&*refused.stdout, &*container.status()), ("", "absent"));
    };

    rewrite_in_disguise(&data, &[vec![b'o'; (1 << 20) - 1], vec![b'n']].concat());
    assert_refused("/data");

    // As on another host: other files with the same contents.
    fs::write(&data, vec![b'o'; 1 << 20]).unwrap();
    let replace = |addition: &str| {
        let mut copy = sh(r#"cp witness new; printf "$1" >>new; mv new witness"#);
        copy.arg(addition)
            .current_dir(container.rootfs.join("programs"));
        copy.run().ok()
    };
    replace("");
    assert_eq!(restore().ok(), "mapped oo");
    replace("upgraded");
    assert_refused("/programs/witness");
}
