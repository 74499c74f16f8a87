//! runxc-fn, in a network namespace of its own.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::{fs, thread};

use crate::{Namespace, Rootfs, Run, Running, TIME_LIMIT, sh, wait_until};

/// The fields are dropped in this order.
pub struct FunctionHost {
    pub process: Running,
    pub network: Namespace,
    pub rootfs: Rootfs,
}

#[derive(Debug, PartialEq)]
pub struct Answer {
    pub status: u16,
    pub body: String,
}

/// A connection that stays open from one request to the next.
pub struct Client(pub BufReader<TcpStream>);

impl FunctionHost {
    /// One function of programs/function.c for each name, with these further keys.
    #[track_caller]
    pub fn start(functions: &[(&str, &str)]) -> Self {
        Self::start_in(Namespace::create(), "", functions)
    }

    /// `settings` is the start of the file.
    #[track_caller]
    pub fn start_in(network: Namespace, settings: &str, functions: &[(&str, &str)]) -> Self {
        let rootfs = Rootfs::busybox();
        rootfs.install("function");
        let mut config = settings.to_owned();
        for (name, keys) in functions {
            config += &format!(
                "\n[functions.{name}]\nrootfs = '.'\n{}",
                keys.replace("; ", "\n")
            );
            for default in ["command = ['/programs/function']", "timeout = '4m'"] {
                let (key, _) = default.split_once('=').unwrap();
                if !keys.contains(key) {
                    config += &format!("\n{default}");
                }
            }
        }
        Self::with_config(network, rootfs, &config)
    }

    /// The file is put in `rootfs`, to which its paths are relative.
    #[track_caller]
    pub fn with_config(network: Namespace, rootfs: Rootfs, config: &str) -> Self {
        rootfs.write("functions.toml", config);
        let mut command = network.command("runxc-fn");
        let mut process = command.arg(rootfs.join("functions.toml")).start();
        process.wait_for("listening on 127.0.0.1:8080");
        Self {
            process,
            network,
            rootfs,
        }
    }

    pub fn connect(&self) -> io::Result<Client> {
        let stream = (self.network).within(|| TcpStream::connect("127.0.0.1:8080"))?;
        stream.set_read_timeout(Some(TIME_LIMIT * 2))?;
        Ok(Client(BufReader::new(stream)))
    }

    pub fn get(&self, path: &str) -> Answer {
        self.connect().unwrap().get(path)
    }

    /// Asserts success, and returns the body.
    #[track_caller]
    pub fn ok(&self, path: &str) -> String {
        let answer = self.get(path);
        assert!(
            answer.status == 200,
            "{answer:?}\n{}",
            self.process.stderr()
        );
        answer.body
    }

    /// The value of the line that starts with `runxc_fn_` and `name`, or 0.
    pub fn metric(&self, name: &str) -> f64 {
        let (text, start) = (self.ok("/metrics"), format!("runxc_fn_{name}"));
        let line = text.lines().find(|line| line.starts_with(&start));
        line.map_or(0.0, |line| {
            line.rsplit(' ').next().unwrap().parse().unwrap()
        })
    }

    /// The processes that fork the monitors, one for each function.
    pub fn nurseries(&self) -> Vec<u32> {
        children(self.process.pid())
    }

    pub fn monitors(&self) -> Vec<u32> {
        monitors_of(self.nurseries())
    }

    /// Waits until the only function has no process, and returns the cgroup for its next clone.
    pub fn wait_for_rest(&self) -> String {
        let (nurseries, mut cgroups) = (self.nurseries(), String::new());
        wait_until("the function to rest", || {
            // A clone's cgroup outlives its monitor for a moment.
            let before = std::mem::replace(&mut cgroups, Self::cgroups(&nurseries));
            let names = BTreeSet::from_iter(cgroups.lines().map(|dir| dir.rsplit('/').next()));
            names.len() == 1
                && children(nurseries[0]).is_empty()
                && before == Self::cgroups(&nurseries)
        });
        cgroups.lines().next().unwrap().to_owned()
    }

    /// The cgroups of the clones of these nurseries.
    pub fn cgroups(nurseries: &[u32]) -> String {
        let mut find = sh(r#"for pid; do
            find /sys/fs/cgroup -name "runxc-clone-$pid-*" 2>/dev/null || true
        done"#);
        find.args(nurseries.iter().map(u32::to_string)).run().ok()
    }
}

impl Drop for FunctionHost {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("runxc-fn said:\n{}", self.process.stderr());
        }
    }
}

pub(crate) fn monitors_of(nurseries: Vec<u32>) -> Vec<u32> {
    let name = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    // A nursery also forks the process that builds a spare jail.
    let all = nurseries.into_iter().flat_map(children);
    all.filter(|&pid| name(pid).trim() == "runxc:monitor")
        .collect()
}

pub(crate) fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let list =
        String::from_iter(threads.flat_map(|it| fs::read_to_string(it.path().join("children"))));
    list.split_whitespace().flat_map(str::parse).collect()
}

impl Client {
    pub fn get(&mut self, path: &str) -> Answer {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"));
        self.answer()
    }

    pub fn send(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).unwrap();
    }

    /// Asserts that lines pass both ways through programs/function.c's `/socket`.
    pub fn use_websocket(&mut self, path: &str, headers: &str) {
        self.send(&format!(
            "GET {path} HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n{headers}\r\n"
        ));
        assert_eq!(self.answer().status, 101);
        for word in ["one", "two"] {
            self.send(&format!("{word}\n"));
            assert_eq!(
                (&mut self.0).lines().next().unwrap().unwrap(),
                format!("got {word}")
            );
        }
    }

    /// Reads a body only if its length is given.
    pub fn answer(&mut self) -> Answer {
        let lines = (&mut self.0).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length = |line: &String| {
            line.to_lowercase()
                .strip_prefix("content-length: ")?
                .parse()
                .ok()
        };
        let mut body = vec![0; head.iter().find_map(length).unwrap_or(0)];
        self.0.read_exact(&mut body).unwrap();
        let status = head.first().expect("the connection closed");
        Answer {
            status: status.split(' ').nth(1).unwrap().parse().unwrap(),
            body: String::from_utf8(body).unwrap(),
        }
    }
}
