//! What systemd gives a service: sockets that listen, and one to notify.

use std::io::{Read, Write};
use std::mem::ManuallyDrop;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::os::unix::process::CommandExt;
use std::process::Command;

use runxc_tests::{
    Container, Network, Run, Running, Runtime, TIME_LIMIT, on_both, program, scratch, sh,
};

on_both!(
    a_tcp_socket_is_inherited_with_its_waiting_client,
    a_unix_socket_is_inherited,
    readiness_is_passed_on_with_the_main_pid,
);

fn server(runtime: Runtime) -> Container {
    let script = "echo $LISTEN_PID $LISTEN_FDS $LISTEN_FDNAMES; exec unix_server inherited 1";
    Container::busybox()
        .runtime(runtime)
        .install("unix_server")
        .sh(script)
}

fn activate(container: &Container, socket: OwnedFd) -> Running {
    let run = container.command(&["run"]);
    let mut shell = sh(r#"LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=web exec "$@""#);
    shell.arg(run.get_program()).args(run.get_args());
    let socket = rustix::io::fcntl_dupfd_cloexec(socket, 4).unwrap();
    // SAFETY: the closure makes one system call, which replaces whatever descriptor 3 is.
    unsafe {
        shell.pre_exec(move || {
            let mut third = ManuallyDrop::new(OwnedFd::from_raw_fd(3));
            Ok(rustix::io::dup2(&socket, &mut third)?)
        })
    };
    shell.current_dir(container.bundle()).start()
}

fn a_tcp_socket_is_inherited_with_its_waiting_client(runtime: Runtime) {
    let network = Network::create();
    let (listener, mut client) = network.as_client(|| {
        let listener = TcpListener::bind("0.0.0.0:80").unwrap();
        (listener, TcpStream::connect((Network::CLIENT, 80)).unwrap())
    });
    client.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    client.write_all(b"hello").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let (container, mut answer) = (server(runtime), String::new());
    let mut running = activate(&container, listener.into());
    client.read_to_string(&mut answer).unwrap();
    // Debian 12's runc does not pass the names on.
    let names = if runtime == Runtime::Runxc {
        " web"
    } else {
        ""
    };
    assert_eq!(running.wait().ok(), format!("1 1{names}\nlistening"));
    assert_eq!(answer, format!("{} 5", Network::CLIENT));
}

fn a_unix_socket_is_inherited(runtime: Runtime) {
    let (dir, container) = (scratch(), server(runtime));
    let path = dir.path().join("socket");
    let mut running = activate(&container, UnixListener::bind(&path).unwrap().into());
    let answer = Command::new(program("unix_client"))
        .arg(path)
        .run_with_input("abc");
    assert_eq!(answer.ok(), "0 3");
    running.wait().ok();
}

fn readiness_is_passed_on_with_the_main_pid(runtime: Runtime) {
    let dir = scratch();
    let path = dir.path().join("manager");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let script =
        "systemd-notify --no-block --status=late; systemd-notify --no-block --ready; exec sleep 1d";
    let container = Container::system().runtime(runtime).sh(script);
    let run = container.command(&["run", "--detach"]);
    let mut detach = sh(r#"exec "$@" </dev/null >/dev/null 2>&1"#);
    detach
        .arg(run.get_program())
        .args(run.get_args())
        .env("NOTIFY_SOCKET", &path);
    let mut running = detach.current_dir(container.bundle()).start();
    let next = || {
        let mut message = [0; 256];
        let len = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..len]).trim().to_owned()
    };
    assert_eq!(next(), "READY=1");
    assert_eq!(next(), format!("MAINPID={}", container.state()["pid"]));
    if runtime == Runtime::Runxc {
        assert_eq!(next(), "BARRIER=1");
    }
    running.wait().ok();
}
