//! What a function's first request costs, from a clone and from a cold start.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use runxc_tests::{Client, Container, FunctionHost, Namespace, Network, Rootfs, json, wait_until};

use crate::contender::Contender;
use crate::meter;
use crate::selection::Selection;
use crate::table::Table;

const PATH: &str = "/echo/hello";
const IDLE_CLONES: usize = 20;
const REST: Duration = Duration::from_secs(2);
const PYTHON: &str = r#"
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-length", 5)
        self.end_headers()
        self.wfile.write(b"hello")
    def log_message(*_):
        pass
server = HTTPServer(("", 8080), Handler)
print("listening", flush=True)
server.serve_forever()
"#;

const FUNCTIONS: [(&str, &[&str]); 3] = [
    ("C, small", &["/programs/function"]),
    ("C with 400 MiB", &["/programs/function", "400"]),
    ("CPython", &["python3", "-c", PYTHON]),
];

pub fn run(selection: &Selection) -> Vec<Table> {
    let mut costs = Table::new(format!("{}, in millions", meter::unit()));
    let mut sizes = Table::new("MiB of the host's memory");
    if !selection.contenders.contains(&Contender::Ring0) {
        return Vec::new();
    }
    for (row, command) in FUNCTIONS {
        if selection.wants(row) {
            selection.attempt(row, || {
                let container = Container::system().install("function").args(command);
                let container = container.memory_mib(512);
                // Each round has a template of its own, since those vary more than their clones.
                for standby in [false, true].repeat(meter::rounds()) {
                    from_clones(&container, standby, |column, cost| {
                        costs.add(row, column, cost / 1e6)
                    });
                }
                let network = Network::create();
                let container = container.namespace("network", network.server_namespace());
                // The first start also loads the host's network modules.
                from_cold(&container, &network);
                for _ in 0..meter::rounds() {
                    costs.add(row, "Cold start", from_cold(&container, &network) / 1e6);
                }
            });
        }
    }
    if selection.wants("Idle clone") {
        selection.attempt("idle clones", || {
            sizes.add("Idle clone", "C, small", idle_clone())
        });
    }
    vec![costs, sizes]
}

fn from_clones(container: &Container, standby: bool, mut add: impl FnMut(&str, f64)) {
    container.cli();
    meter::let_files_settle();
    let config = format!(
        "[functions.f]\nbundle = {:?}\nready = '{PATH}'\nwarm_up = 20\nidle = '1s'\nstandby = {standby}",
        container.bundle()
    );
    let host = FunctionHost::with_config(Namespace::create(), Rootfs::system(), &config);
    let mut client = host.connect().unwrap();
    let mut ask = || assert_eq!(client.get(&format!("/f{PATH}")).body, "hello");
    ask();
    sleep(REST);
    assert_eq!(host.monitors().len(), usize::from(standby));
    let first = meter::measure(&mut ask).1.amount;
    if standby {
        return add("From standby", first);
    }
    add("At zero instances", first);
    (0..5).for_each(|_| ask());
    add("Warm", meter::measure(&mut ask).1.amount);
    sleep(REST);
    let whole_life = || (ask(), sleep(REST));
    add("Until it has gone", meter::measure(whole_life).1.amount);
}

/// From `runxc run` to the first answer.
fn from_cold(container: &Container, network: &Network) -> f64 {
    let mut command = container.command(&["run"]);
    let (mut runtime, cost) = meter::measure(|| {
        let mut runtime = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(runtime.stdout.take().unwrap()).lines();
        assert_eq!(output.next().unwrap().unwrap(), "listening");
        let stream = network.as_client(|| TcpStream::connect((Network::SERVER, 8080)));
        let mut client = Client(BufReader::new(stream.unwrap()));
        assert_eq!(client.get(PATH).body, "hello");
        runtime
    });
    container.kill("KILL");
    runtime.wait().unwrap();
    cost.amount
}

fn idle_clone() -> f64 {
    let keys = format!(
        "command = {}; ready = '{PATH}'; max_instances = {IDLE_CLONES}; idle = '1h'",
        json!(FUNCTIONS[0].1)
    );
    let host = FunctionHost::start(&[("f", &keys)]);
    let available = || {
        sleep(REST * 3);
        meter::available_mib()
    };
    let before = available();
    let mut clients: Vec<_> = (0..IDLE_CLONES).map(|_| host.connect().unwrap()).collect();
    for client in &mut clients {
        client.send("GET /f/sleep/3 HTTP/1.1\r\n\r\n");
    }
    for client in &mut clients {
        assert_eq!(client.answer().status, 200);
    }
    wait_until("the clones", || host.monitors().len() == IDLE_CLONES);
    (before - available()) / IDLE_CLONES as f64
}
