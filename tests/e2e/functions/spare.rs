//! The cgroup and jail that are made for the next clone.

use std::fs;

use runxc_tests::{FunctionHost, Run, scratch, sh};

#[test]
fn a_clone_takes_the_spare_cgroup_and_sees_the_volumes_of_its_own_time() {
    let dir = scratch();
    let [volume, old] = ["volume", "old"].map(|name| dir.path().join(name));
    let fill = |text| {
        fs::create_dir_all(volume.join("below")).unwrap();
        fs::write(volume.join("below/name"), text).unwrap();
    };
    fill("first");
    let keys = format!("idle = '2s'; volumes = {{'/v' = {volume:?}}}");
    let host = FunctionHost::start(&[("f", &keys)]);
    let read = || host.ok("/f/file//v/below/name");

    let spare = host.wait_for_rest();
    assert_eq!(read(), "first");
    let members = fs::read_to_string(format!("{spare}/cgroup.procs")).unwrap();
    // Linux 6.1 puts a thread of KVM there too.
    let monitor = host.monitors()[0].to_string();
    assert!(members.lines().any(|pid| pid == monitor), "{members}");

    host.wait_for_rest();
    fs::rename(&volume, &old).unwrap();
    fill("replaced");
    assert_eq!(read(), "replaced");

    host.wait_for_rest();
    // Whether or not the host's mounts are shared with it, this is what the launcher sees.
    let mount = "nsenter -t $1 -m sh -c 'mount -t tmpfs x $0 && printf mounted >$0/name' $2/below";
    let nursery = host.nurseries()[0].to_string();
    sh(mount).arg(nursery).arg(&volume).run().ok();
    assert_eq!(read(), "mounted");
}
