//! A container's terminal follows the user's.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};
use std::time::Instant;

use runxc_tests::{Podman, Runtime, TIME_LIMIT, on_both};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::busybox;

on_both!(
    a_resize_reaches_the_container,
    #[ignore = "long"]
    a_resize_reaches_it_through_podman,
);

/// The size may arrive just after the start.
const SCRIPT: &str = r#"until test "$(stty size)" = '30 100'; do sleep 1; done
    trap 'echo resized to $(stty size)' WINCH; trap 'echo interrupted; exit 4' INT
    test /dev/console -ef $(tty) && echo on $(tty)
    read word; echo got $word
    while :; do sleep 1 || true; done"#;

fn a_resize_reaches_the_container(runtime: Runtime) {
    let container = busybox(runtime).sh(SCRIPT).set("/process/terminal", true);
    converse(&container.command(&["run"]));
}

fn a_resize_reaches_it_through_podman(runtime: Runtime) {
    let container = Podman(runtime).reserve();
    converse(&container.run_command(&["-it", "busybox", "sh", "-c", SCRIPT]));
}

fn converse(command: &Command) {
    let mut terminal = Terminal::run(command, 30, 100);
    terminal.expect("on /dev/pts/0\r");
    terminal.master.write_all(b"hello\r").unwrap();
    terminal.expect("got hello\r");
    resize(&terminal.master, 50, 132);
    terminal.expect("resized to 50 132\r");
    terminal.master.write_all(b"\x03").unwrap();
    terminal.expect("interrupted\r");
    assert_eq!(terminal.child.wait().unwrap().code(), Some(4));
}

struct Terminal {
    master: File,
    child: Child,
    screen: String,
}

fn resize(master: &File, ws_row: u16, ws_col: u16) {
    let (ws_xpixel, ws_ypixel) = (0, 0);
    tcsetwinsize(
        master,
        Winsize {
            ws_row,
            ws_col,
            ws_xpixel,
            ws_ypixel,
        },
    )
    .unwrap();
}

impl Terminal {
    fn run(command: &Command, rows: u16, columns: u16) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        resize(&master, rows, columns);
        let slave = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut leader = Command::new("setsid");
        leader
            .arg("--ctty")
            .arg(command.get_program())
            .args(command.get_args());
        leader.current_dir(command.get_current_dir().unwrap_or("/".as_ref()));
        let child = leader
            .stdin(slave())
            .stdout(slave())
            .stderr(slave())
            .spawn()
            .unwrap();
        let screen = String::new();
        Self {
            master,
            child,
            screen,
        }
    }

    #[track_caller]
    fn expect(&mut self, text: &str) {
        let start = Instant::now();
        while !self.screen.contains(text) {
            let left = Timespec::try_from(TIME_LIMIT.saturating_sub(start.elapsed())).unwrap();
            let ready = poll(&mut [PollFd::new(&self.master, PollFlags::IN)], Some(&left));
            let mut buffer = [0; 1024];
            match (ready == Ok(1)).then(|| self.master.read(&mut buffer)) {
                Some(Ok(len @ 1..)) => self.screen += &String::from_utf8_lossy(&buffer[..len]),
                _ => panic!("never showed {text:?}: {:?}", self.screen),
            }
        }
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
