//! runxc-fn with sandboxes, and a client that speaks E2B's API without an SDK.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, thread};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tempfile::TempDir;

use crate::function_host::{children, monitors_of};
use crate::{Namespace, Rootfs, Run, Running, TIME_LIMIT, Value, json, scratch};

/// The fields are dropped in this order.
pub struct SandboxHost {
    pub process: Running,
    pub network: Namespace,
    dir: TempDir,
    _rootfs: Rootfs,
}

#[derive(Clone, Debug)]
pub struct Sandbox {
    pub id: String,
    pub token: String,
}

/// An answer whose body ends with its connection.
pub struct Reply {
    pub status: u16,
    pub head: Vec<String>,
    body: BufReader<TcpStream>,
}

impl SandboxHost {
    pub const KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";

    /// The template `base` is busybox with programs/function.c. `; ` separates further keys.
    #[track_caller]
    pub fn start(settings: &str, template: &str) -> Self {
        let rootfs = Rootfs::busybox();
        rootfs.install("function");
        Self::with_root(rootfs, Namespace::create(), settings, template)
    }

    #[track_caller]
    pub fn with_root(rootfs: Rootfs, network: Namespace, settings: &str, template: &str) -> Self {
        let (dir, root) = (scratch(), rootfs.path());
        let volumes =
            Vec::from_iter(rootfs.shared().iter().map(|it| format!("{it:?} = {it:?}"))).join(", ");
        let config = format!(
            "state = 'state'; [sandboxes]; api_key_file = 'key'; {settings}
            [sandboxes.templates.base]; rootfs = {root:?}; volumes = {{{volumes}}}; {template}"
        );
        for (name, text) in [
            ("fn.toml", &*config.replace("; ", "\n")),
            ("key", Self::KEY),
            ("hosts", ""),
        ] {
            fs::write(dir.path().join(name), text).unwrap();
        }
        let process = Self::launch(&network, &dir);
        Self {
            process,
            network,
            dir,
            _rootfs: rootfs,
        }
    }

    #[track_caller]
    fn launch(network: &Namespace, dir: &TempDir) -> Running {
        let mut process = with_own_names(network, dir)
            .args(["runxc-fn", "fn.toml"])
            .start();
        process.wait_for("sandboxes: listening on");
        process
    }

    /// The process before must have ended.
    #[track_caller]
    pub fn start_again(&mut self) {
        self.process = Self::launch(&self.network, &self.dir);
    }

    /// A program beside the host. Both look names up in the file `hosts`.
    pub fn command(&self, program: &str) -> Command {
        let mut command = with_own_names(&self.network, &self.dir);
        command.arg(program);
        command
    }

    /// Beside its file.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// How many files a directory of its state has.
    pub fn stored(&self, name: &str) -> usize {
        fs::read_dir(self.path("state").join(name)).unwrap().count()
    }

    pub fn nurseries(&self) -> Vec<u32> {
        children(self.process.pid())
    }

    /// All that the nurseries have forked.
    pub fn processes(&self) -> Vec<u32> {
        self.nurseries().into_iter().flat_map(children).collect()
    }

    pub fn monitors(&self) -> Vec<u32> {
        monitors_of(self.nurseries())
    }

    pub fn connect(&self) -> io::Result<TcpStream> {
        let stream = (self.network).within(|| TcpStream::connect("127.0.0.1:3000"))?;
        stream
            .set_read_timeout(Some(TIME_LIMIT * 2))
            .map(|()| stream)
    }

    /// `request` is a method and a path. Each header ends its line.
    pub fn send(&self, request: &str, headers: &str, body: &[u8]) -> io::Result<Reply> {
        let head = format!(
            "{request} HTTP/1.0\r\nContent-Length: {}\r\n{headers}\r\n",
            body.len()
        );
        let mut stream = self.connect()?;
        stream.write_all(&[head.as_bytes(), body].concat())?;
        let mut body = BufReader::new(stream);
        let lines = (&mut body).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let status = head
            .first()
            .and_then(|line| line.split(' ').nth(1)?.parse().ok());
        Ok(Reply {
            status: status.ok_or(io::ErrorKind::UnexpectedEof)?,
            head,
            body,
        })
    }

    pub fn try_control(&self, request: &str, body: Value) -> io::Result<Reply> {
        self.send(
            request,
            &format!("X-API-Key: {}\r\n", Self::KEY),
            body.to_string().as_bytes(),
        )
    }

    pub fn control(&self, request: &str, body: Value) -> Reply {
        self.try_control(request, body).unwrap()
    }

    /// A control route below a sandbox, such as `pause`.
    pub fn ask(&self, sandbox: &Sandbox, route: &str, body: Value) -> Reply {
        self.control(&format!("POST /sandboxes/{}/{route}", sandbox.id), body)
    }

    /// It lasts an hour, unless `options` say otherwise.
    #[track_caller]
    pub fn create(&self, mut options: Value) -> Sandbox {
        options
            .as_object_mut()
            .unwrap()
            .entry("timeout")
            .or_insert(json!(3600));
        Sandbox::of(&self.control("POST /v2/sandboxes", options).json(201))
    }

    #[track_caller]
    pub fn fork(&self, parent: &Sandbox, count: u32) -> Vec<Sandbox> {
        let children = self
            .ask(parent, "fork", json!({"count": count, "timeout": 3600}))
            .json(201);
        children
            .as_array()
            .unwrap()
            .iter()
            .map(|child| Sandbox::of(&child["sandbox"]))
            .collect()
    }

    #[track_caller]
    pub fn kill(&self, sandbox: &Sandbox) {
        self.control(&format!("DELETE /sandboxes/{}", sandbox.id), json!({}))
            .text(204);
    }

    #[track_caller]
    pub fn list(&self) -> Vec<Value> {
        serde_json::from_value(self.control("GET /v2/sandboxes", json!({})).json(200)).unwrap()
    }

    /// As the SDKs start a command.
    pub fn start_command(&self, sandbox: &Sandbox, script: &str) -> io::Result<Reply> {
        let process = json!({"cmd": "/bin/bash", "args": ["-l", "-c", script]});
        let message = json!({"process": process, "stdin": false}).to_string();
        let body = [
            &[0][..],
            &(message.len() as u32).to_be_bytes(),
            message.as_bytes(),
        ]
        .concat();
        let headers = sandbox.headers() + "Content-Type: application/connect+json\r\n";
        self.send("POST /process.Process/Start", &headers, &body)
    }

    /// The output of a script, as an error if it has failed.
    pub fn try_sh(&self, sandbox: &Sandbox, script: &str) -> Result<String, String> {
        let mut reply = self
            .start_command(sandbox, script)
            .map_err(|error| error.to_string())?;
        if reply.status != 200 {
            return Err(reply.rest());
        }
        let mut output = String::new();
        loop {
            match reply.output() {
                Ok(text) => output += &text,
                Err(end) if end["event"]["end"]["exitCode"] == 0 => {
                    return Ok(output.trim().into());
                }
                Err(end) => {
                    return Err(format!(
                        "{end}: {}",
                        &output[..output.floor_char_boundary(4096)]
                    ));
                }
            }
        }
    }

    #[track_caller]
    pub fn sh(&self, sandbox: &Sandbox, script: &str) -> String {
        self.try_sh(sandbox, script).unwrap()
    }
}

fn with_own_names(network: &Namespace, dir: &TempDir) -> Command {
    let mut command = network.command("unshare");
    command.args(["--mount", "--propagation=slave", "sh", "-c"]);
    command.args([r#"mount --bind hosts /etc/hosts && exec "$@""#, "sh"]);
    command.current_dir(dir.path());
    command
}

impl Drop for SandboxHost {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("runxc-fn said:\n{}", self.process.stderr());
        }
    }
}

impl Sandbox {
    #[track_caller]
    pub fn of(description: &Value) -> Self {
        let field = |name| {
            description[name]
                .as_str()
                .unwrap_or_else(|| panic!("{description}"))
        };
        Self {
            id: field("sandboxID").into(),
            token: field("envdAccessToken").into(),
        }
    }

    pub fn headers(&self) -> String {
        format!(
            "E2b-Sandbox-Id: {}\r\nX-Access-Token: {}\r\n",
            self.id, self.token
        )
    }
}

impl Reply {
    fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        // A refusal may come before the request is read, and the connection then ends with a reset.
        let _ = self.body.read_to_end(&mut bytes);
        String::from_utf8_lossy(&bytes).into()
    }

    /// Asserts the status.
    #[track_caller]
    pub fn text(mut self, status: u16) -> String {
        let text = self.rest();
        assert_eq!(self.status, status, "{text}");
        text
    }

    #[track_caller]
    pub fn json(self, status: u16) -> Value {
        serde_json::from_str(&self.text(status)).unwrap()
    }

    #[track_caller]
    pub fn fails_with(self, status: u16, cause: &str) {
        let text = self.text(status);
        assert!(text.contains(cause), "{text}");
    }

    /// A command's next output, or else the message that ends it.
    pub fn output(&mut self) -> Result<String, Value> {
        loop {
            let mut header = [0; 5];
            self.body
                .read_exact(&mut header)
                .map_err(|error| error.to_string())?;
            let [flags, len @ ..] = header;
            let bytes = (&mut self.body).take(u32::from_be_bytes(len).into());
            let message: Value =
                serde_json::from_reader(bytes).map_err(|error| error.to_string())?;
            if let Some(data) = message["event"]["data"]
                .as_object()
                .and_then(|it| it.values().next())
            {
                let bytes = BASE64_STANDARD.decode(data.as_str().unwrap()).unwrap();
                return Ok(String::from_utf8_lossy(&bytes).into());
            }
            if flags != 0 || message["event"]["end"].is_object() {
                return Err(message);
            }
        }
    }
}
