//! The host's Unix sockets, in a volume or as one.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::Path;
use std::thread::{self, JoinHandle};

use runxc_tests::{Container, Run, Runtime, TIME_LIMIT, json, on_both, scratch, sh, wait_until};
use rustix::net::sockopt::socket_peercred;

use super::{busybox, idle};

on_both!(
    a_server_is_reached_while_it_listens_and_learns_who_calls,
    datagrams_reach_a_log_that_restarts,
    git_signs_with_the_hosts_agent,
);

/// Tells one client its user and how much it has sent. The node stays.
fn serve_once(path: &Path) -> JoinHandle<()> {
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path).unwrap();
    fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
    thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        let uid = socket_peercred(&client).unwrap().uid.as_raw();
        let len = io::copy(&mut client, &mut io::sink()).unwrap();
        writeln!(client, "{uid} {len}").unwrap();
    })
}

fn a_server_is_reached_while_it_listens_and_learns_who_calls(runtime: Runtime) {
    let volume = scratch();
    let container = busybox(runtime)
        .bind(&volume, "/v", "ro")
        .install("unix_client");
    for dir in [volume.path(), container.rootfs.path()] {
        fs::set_permissions(dir, Permissions::from_mode(0o755)).unwrap();
    }
    let (container, _running) = idle(container);
    let call = |user: &str| {
        let script = "head -c 3000000 /dev/zero | unix_client /v/socket";
        let mut exec = container.command(&["exec", "--user", user]);
        exec.args(["sh", "-c", script]).run().ok()
    };
    assert_eq!(call("0"), "No such file or directory");
    for user in ["0", "1000"] {
        let server = serve_once(&volume.path().join("socket"));
        assert_eq!(call(user), format!("{user} 3000000"));
        server.join().unwrap();
        assert_eq!(call(user), "Connection refused");
    }
    let _log = UnixDatagram::bind(volume.path().join("log")).unwrap();
    let wrong = container.exec("unix_client /v/log").ok();
    assert_eq!(wrong, "Protocol wrong type for socket");
}

fn datagrams_reach_a_log_that_restarts(runtime: Runtime) {
    let volume = scratch();
    let container = busybox(runtime).bind(&volume, "/v", "rw");
    let (container, _running) = idle(container);
    container.exec("ln -s /v/log /dev/log").ok();
    // Both stay, so that the second does not get the first one's inode number.
    for name in ["first", "second"] {
        let log = UnixDatagram::bind(volume.path().join(name)).unwrap();
        log.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        let _ = fs::remove_file(volume.path().join("log"));
        symlink(name, volume.path().join("log")).unwrap();
        container.exec("logger one; logger two").ok();
        for word in ["one", "two"] {
            let mut buffer = [0; 256];
            let len = log.recv(&mut buffer).unwrap();
            assert!(buffer[..len].ends_with(word.as_bytes()));
        }
    }
}

fn git_signs_with_the_hosts_agent(runtime: Runtime) {
    let dir = scratch();
    let on_host = |script| {
        let mut command = sh(script);
        command.env("SSH_AUTH_SOCK", "agent").current_dir(&dir);
        command
    };
    let _agent = on_host("exec ssh-agent -D -a agent").start();
    wait_until("the agent", || dir.path().join("agent").exists());
    on_host("ssh-keygen -q -t ed25519 -N '' -f key; ssh-add key")
        .run()
        .ok();
    let script = r#"export SSH_AUTH_SOCK=/agent HOME=/root; git init -q /r; cd /r
        git -c user.name=a -c user.email=a@example.invalid -c gpg.format=ssh \
            -c user.signingKey="key::$(ssh-add -L)" commit -q --allow-empty -S -m signed
        git cat-file commit HEAD | grep -c 'SSH SIGNATURE'"#;
    let container = Container::system().runtime(runtime);
    let container = container.bind(dir.path().join("agent"), "/agent", "rw");
    assert_eq!(container.sh(script).run().ok(), "2");
}

/// Its kernel would let it, as it would any process in ring 0 that cared to.
#[test]
fn the_host_connects_with_no_more_than_the_containers_rights() {
    let volume = scratch();
    let path = volume.path().join("socket");
    let _listener = UnixListener::bind(&path).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
    let container = Container::busybox()
        .set("/process/user/uid", 1000)
        .set("/process/capabilities", json!({}))
        .bind(&path, "/socket", "rw")
        .install("unix_client");
    fs::set_permissions(container.rootfs.path(), Permissions::from_mode(0o755)).unwrap();
    let (container, _running) = idle(container);
    let mut as_root = container.command(&["exec", "--user", "0"]);
    let answer = as_root.args(["unix_client", "/socket"]).run().ok();
    assert_eq!(answer, "Permission denied");
}
