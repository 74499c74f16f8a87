//! Where a sandbox can connect. The outside is a namespace of the test's own.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::{fs, thread};

use runxc_tests::{Namespace, Rootfs, Run, Sandbox, SandboxHost, Value, json, sh, signal};
use rustix::process::Signal;

const HOST: &str = "192.0.2.1";
const PUBLIC: &str = "192.0.2.2";
const OTHER: &str = "192.0.2.3";
const PRIVATE: &str = "10.9.0.2";
const LINK_LOCAL: &str = "169.254.7.7";

/// Each port answers every line with `ok`.
fn serve(network: &Namespace) {
    for port in [80, 443, 7000] {
        let listener = network.within(|| TcpListener::bind(("0.0.0.0", port)).unwrap());
        let answer = |client: TcpStream| {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            lines.for_each(|_| drop((&client).write_all(b"ok\n")));
        };
        thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|it| drop(thread::spawn(move || answer(it))))
        });
    }
}

fn start(template: &str) -> (SandboxHost, Namespace) {
    let (inside, outside) = (Namespace::create(), Namespace::create());
    let mut join = sh(
        r#"ip -netns "$1" link add eth0 type veth peer eth0 netns "$2"
        printf '%s\n' "address add $3/24 dev eth0" "link set eth0 up" "route add default dev eth0" | ip -netns "$1" -batch -
        outside=$2; shift 3
        { printf 'address add %s/24 dev eth0\n' "$@"; echo link set eth0 up; } | ip -netns "$outside" -batch -"#,
    );
    join.args([
        inside.name(),
        outside.name(),
        HOST,
        PUBLIC,
        OTHER,
        PRIVATE,
        LINK_LOCAL,
    ])
    .run()
    .ok();
    [&inside, &outside].into_iter().for_each(serve);
    for address in [HOST, PUBLIC, OTHER, PRIVATE, LINK_LOCAL] {
        inside
            .within(|| TcpStream::connect((address, 7000)))
            .expect("the host itself reaches it");
    }
    let host = SandboxHost::with_root(Rootfs::busybox(), inside, "", template);
    let names = format!(
        "{PUBLIC} good.test a.wild.test secret.test\n{PRIVATE} b.wild.test\n{HOST} c.wild.test\n"
    );
    fs::write(host.path("hosts"), names).unwrap();
    (host, outside)
}

/// Those of `places` that answer on port 7000.
fn reachable<'a>(host: &SandboxHost, sandbox: &Sandbox, places: &[&'a str]) -> Vec<&'a str> {
    let script = format!(
        "for to in {}; do echo \"-$(echo | nc $to 7000 2>/dev/null)\"; done",
        places.join(" ")
    );
    let answers = host.sh(sandbox, &script);
    assert_eq!(answers.lines().count(), places.len());
    places
        .iter()
        .zip(answers.lines())
        .filter(|(_, it)| *it == "-ok")
        .map(|(place, _)| *place)
        .collect()
}

fn set_rules(host: &SandboxHost, sandbox: &Sandbox, rules: Value) {
    host.control(&format!("PUT /sandboxes/{}/network", sandbox.id), rules)
        .text(204);
}

#[test]
fn egress_is_off_until_asked_for_and_never_reaches_the_host_a_neighbour_or_link_local() {
    let (host, outside) = start("");
    let (neighbour, sandbox) = (host.create(json!({})), host.create(json!({})));
    host.sh(&neighbour, "nc -ll -p 7000 -e echo ok >/dev/null 2>&1 &");
    let own = host.sh(
        &neighbour,
        "ip -4 -o address show scope global | sed 's/.*inet \\([0-9.]*\\).*/\\1/'",
    );
    assert_eq!(reachable(&host, &neighbour, &[&own]), [&own]);
    let all = [
        PUBLIC,
        OTHER,
        "good.test",
        HOST,
        PRIVATE,
        LINK_LOCAL,
        "127.0.0.1",
        &own,
        &neighbour.id,
        "c.wild.test",
    ];
    assert!(reachable(&host, &sandbox, &all).is_empty());
    set_rules(
        &host,
        &sandbox,
        json!({"allowOut": ["0.0.0.0/0", HOST, PRIVATE, LINK_LOCAL]}),
    );
    assert_eq!(
        reachable(&host, &sandbox, &all),
        [PUBLIC, OTHER, "good.test"]
    );

    let server = outside.within(|| UdpSocket::bind((PUBLIC, 53)).unwrap());
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((len, client)) = server.recv_from(&mut query) {
            query[2..4].copy_from_slice(&[0x81, 0x85]);
            server.send_to(&query[..len], client).unwrap();
        }
    });
    assert!(
        host.sh(&sandbox, &format!("nslookup a.test {PUBLIC} || :"))
            .contains("REFUSED")
    );

    let script = format!("mkfifo /never; exec 3<>/never; echo >&3; nc {OTHER} 7000 <&3");
    let mut open = host.start_command(&sandbox, &script).unwrap();
    assert_eq!(open.output().unwrap(), "ok\n");
    set_rules(
        &host,
        &sandbox,
        json!({"allow_internet_access": true, "denyOut": [OTHER]}),
    );
    assert!(
        open.output().unwrap_err()["event"]["end"].is_object(),
        "a new rule ends a connection"
    );
    let fork = host.fork(&sandbox, 1).remove(0);
    assert_eq!(reachable(&host, &fork, &[PUBLIC, OTHER]), [PUBLIC]);
}

#[test]
fn a_template_limits_egress_to_its_domains_and_networks() {
    let (mut host, _outside) = start("egress = ['good.test', '*.wild.test', '10.9.0.0/24']");
    let sandbox = host.create(json!({"allow_internet_access": true}));
    let all = [
        PUBLIC,
        OTHER,
        "secret.test",
        "c.wild.test",
        "good.test",
        "a.wild.test",
        PRIVATE,
    ];
    assert_eq!(reachable(&host, &sandbox, &all), all[4..]);
    for (name, is_allowed) in [("good.test", true), ("secret.test", false)] {
        let request = format!(
            "printf 'GET / HTTP/1.1\\r\\nHost: {name}\\r\\n\\r\\n' | nc good.test 80 | head -n 1"
        );
        assert_eq!(host.sh(&sandbox, &request) == "ok", is_allowed, "{name}");
    }
    assert_eq!(host.sh(&sandbox, "echo not TLS | nc good.test 443"), "");

    let config = fs::read_to_string(host.path("fn.toml")).unwrap();
    fs::write(
        host.path("fn.toml"),
        config
            .replace("'good.test', ", "")
            .replace(", '10.9.0.0/24'", ""),
    )
    .unwrap();
    signal(host.process.pid(), Signal::HUP);
    host.process.wait_for("reloaded");
    assert_eq!(
        reachable(
            &host,
            &sandbox,
            &["good.test", "a.wild.test", "b.wild.test", PRIVATE]
        ),
        ["a.wild.test"]
    );
}
