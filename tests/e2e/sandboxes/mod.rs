//! runxc-fn's sandboxes.

mod access;
mod egress;
mod fork;
mod inside;
mod limits;
mod restart;
mod sdks;
mod sleep;

use runxc_tests::{Sandbox, SandboxHost};

/// Starts programs/function.c, whose `/visit` counts in its memory and in a file.
fn start_counter(host: &SandboxHost, sandbox: &Sandbox) {
    let mut server = host
        .start_command(sandbox, "exec /programs/function")
        .unwrap();
    assert_eq!(server.output().unwrap(), "listening\n");
}

/// The two counts, a random number and the hostname.
#[track_caller]
fn visit(host: &SandboxHost, sandbox: &Sandbox) -> Vec<String> {
    let headers = format!("Host: 8080-{}.example.test\r\n", sandbox.id);
    let text = host.send("GET /visit", &headers, &[]).unwrap().text(200);
    text.split(' ').take(4).map(Into::into).collect()
}

#[track_caller]
fn count(host: &SandboxHost, sandbox: &Sandbox) -> u32 {
    let words = visit(host, sandbox);
    assert_eq!(words[0], words[1]);
    words[0].parse().unwrap()
}
