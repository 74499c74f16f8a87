use runxc_tests::{Container, Hosts, Run, Running, scratch, sh, wait_until};

fn idler() -> (Hosts, Running) {
    let hosts = Hosts::around(Container::busybox().sh("echo up; exec sleep 1d"));
    let mut output = hosts.sides[0].spawn();
    output.wait_for("up");
    (hosts, output)
}

#[test]
fn tls_takes_only_a_peer_with_a_certificate_of_the_same_authority() {
    let ((hosts, _output), keys) = (idler(), scratch());
    sh(r#"make() {
            openssl req -x509 -newkey ed25519 -nodes -subj "/CN=$1" -keyout "$1.key" -out "$1.pem" "${@:2}"
        }
        leaf=(-addext basicConstraints=CA:false -addext "subjectAltName=IP:$1")
        make ca
        make host -CA ca.pem -CAkey ca.key "${leaf[@]}"
        make stranger "${leaf[@]}""#)
    .arg(Hosts::ADDRESSES[1])
    .current_dir(&keys)
    .run()
    .ok();
    let link = format!("tls:{}:7000", Hosts::ADDRESSES[1]);
    let command = |side, words: [&str; 2], name: &str, authority: &str| {
        let mut command = hosts.migrate(side, &[words[0], words[1], &link]);
        for (flag, file) in [
            ("--tls-cert", format!("{name}.pem")),
            ("--tls-key", format!("{name}.key")),
            ("--tls-ca", format!("{authority}.pem")),
        ] {
            command.arg(flag).arg(keys.path().join(file));
        }
        command
    };
    let mut receiver = command(1, ["receive", "--from"], "host", "ca").start();
    wait_until("the port", || {
        hosts.hosts[1]
            .command("ss")
            .arg("-ltn")
            .run()
            .ok()
            .contains(":7000")
    });
    let send = |name, authority| command(0, ["send", "--to"], name, authority).run();
    send("stranger", "ca").fails_with("alert");
    send("host", "stranger").fails_with("certificate");
    assert_eq!(hosts.statuses(), ["running", "absent"]);
    send("host", "ca").json();
    receiver.wait().ok();
    assert_eq!(hosts.statuses(), ["absent", "running"]);

    let mut bare = hosts.migrate(0, &["receive", "--from", "tls:0.0.0.0:7000"]);
    bare.run().fails_with("--tls-ca");
}

#[test]
fn other_storage_is_refused_and_a_command_can_carry_the_link() {
    let (mut hosts, _output) = idler();
    let send = |hosts: &Hosts| {
        let receiver = hosts.migrate(1, &["receive", "--from", "stdio"]);
        let to = format!("exec:{receiver:?}");
        hosts.migrate(0, &["send", "--to", &to]).run()
    };
    let (copy, shared) = (Container::busybox(), hosts.sides[1].config["root"].clone());
    hosts.sides[1].config["root"] = copy.config["root"].clone();
    send(&hosts).fails_with("not the same storage");
    assert_eq!(hosts.statuses(), ["running", "absent"]);

    hosts.sides[1].config["root"] = shared;
    let sent = send(&hosts);
    assert!(sent.stderr.contains("MiB to go"), "{sent}");
    // Its VM has over 2 GiB, nearly all untouched.
    assert!(
        sent.json()["bytes_sent"].as_u64().unwrap() < 64 << 20,
        "{sent}"
    );
    assert_eq!(hosts.sides[1].exec("pidof sleep").ok(), "1");
}
