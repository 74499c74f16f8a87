use std::collections::HashSet;
use std::io::Write;
use std::net::TcpListener;
use std::thread;
use std::time::{Duration, SystemTime};

use runxc_tests::{FunctionHost, Namespace, Run, wait_until};

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

#[test]
fn twenty_clones_share_nothing_but_their_template() {
    let host = FunctionHost::start(&[("f", "fresh = true; ready = '/visit'; warm_up = 2")]);
    // A clock that went on from the snapshot would now be behind.
    thread::sleep(Duration::from_secs(3));
    let (mut randoms, mut names) = (HashSet::new(), HashSet::new());
    for _ in 0..20 {
        let (before, answer, after) = (now(), host.ok("/f/visit"), now());
        let [in_memory, in_file, random, name, time] = answer.split(' ').collect::<Vec<_>>()[..]
        else {
            panic!("{answer}");
        };
        assert_eq!((in_memory, in_file), ("3", "3"), "two are the template's");
        assert!(randoms.insert(random.to_owned()) && names.insert(name.to_owned()));
        assert!(
            (before - 1..=after).contains(&time.parse().unwrap()),
            "{answer} at {after}"
        );
    }
    assert!(!host.rootfs.join("visits").exists());
    wait_until("the last clone to end", || host.monitors().is_empty());
}

#[test]
fn a_clone_on_standby_serves_the_next_request_unless_it_has_died() {
    let host = FunctionHost::start(&[("f", "fresh = true; standby = true; ready = '/visit'")]);
    let mut used = Vec::new();
    for is_killed in [false, true, false] {
        wait_until(
            "one on standby",
            || matches!(host.monitors()[..], [only] if !used.contains(&only)),
        );
        used.extend(host.monitors());
        thread::sleep(Duration::from_secs(2));
        assert_eq!(host.metric("instances"), 0.0);
        if is_killed {
            runxc_tests::signal(host.monitors()[0], rustix::process::Signal::KILL);
            wait_until("its end", || host.monitors().is_empty());
        }
        let (before, answer) = (now(), host.ok("/f/visit"));
        let time: u64 = answer.rsplit(' ').next().unwrap().parse().unwrap();
        assert!(answer.starts_with("2 2 ") && time + 1 >= before, "{answer}");
        // It was that clone which served, because it has now gone.
        wait_until("its end", || {
            !host.monitors().contains(used.last().unwrap())
        });
    }
}

#[test]
fn each_clone_on_a_bridge_has_its_own_address() {
    let network = Namespace::create();
    let bridge = "link add br0 type bridge\naddress add 10.9.0.1/24 dev br0\nlink set br0 up\n";
    let mut ip = network.command("ip");
    ip.args(["-batch", "-"]).run_with_input(bridge).ok();
    let mirror = network.within(|| TcpListener::bind("10.9.0.1:80").unwrap());
    thread::spawn(move || {
        for _ in 0..2 {
            let (mut caller, address) = mirror.accept().unwrap();
            caller
                .write_all(address.ip().to_string().as_bytes())
                .unwrap();
        }
    });
    let settings = "[network]\nbridge = 'br0'\nfirst = '10.9.0.10'\nlast = '10.9.0.19'";
    let host = FunctionHost::start_in(network, settings, &[("f", "fresh = true")]);
    let seen = [(); 2].map(|()| host.ok("/f/call/10.9.0.1"));
    // The template and the clones that show its working set have had the first three.
    assert_eq!(seen, ["10.9.0.13", "10.9.0.14"]);
    wait_until("the taps to go", || {
        let mut ip = host.network.command("ip");
        ip.args(["link", "show", "master", "br0"])
            .run()
            .ok()
            .is_empty()
    });
}
