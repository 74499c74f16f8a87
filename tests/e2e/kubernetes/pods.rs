use std::fs;

use runxc_tests::cri::{self, Pod, call, exec, exit, log, of, volume};
use runxc_tests::{Containerd, Run, sh, wait_until};

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";
/// What the kubelet does to a ConfigMap or a Secret.
const PUBLISH: &str = r#"cd "$1"; mkdir "..$2"; echo "$2" >"..$2/key"; old=$(readlink ..data || true)
    ln -s "..$2" ..link; mv -T ..link ..data; ln -sfn ..data/key key; rm -rf "$old""#;

#[test]
fn the_containers_of_a_pod_share_one_vm() {
    let node = &Containerd::start();
    let [empty, map, host] = ["kubernetes.io~empty-dir/v", "map", "host"].map(|name| {
        fs::create_dir_all(node.path(name)).unwrap();
        node.path(name)
    });
    let publish = |value| sh(PUBLISH).arg(&map).arg(value).run().ok();
    publish("old");
    let volumes = [
        volume(&empty, "/empty", false),
        volume(&map, "/map", true),
        volume(&host, "/host", false),
    ];
    let pod = Pod::run(node, 256);
    let script =
        format!("echo page >/empty/index.html; mkfifo /empty/pipe; {BOOT_ID}; echo no >&2");
    let init = pod.start(node, "init", &script, &volumes);
    assert_eq!(exit(node, &init), (0, "Completed".into()));

    let script =
        "touch /own /dev/shm/common; httpd -p 127.0.0.1:81 -h /empty; httpd -p 80 -h /empty
        echo up; cat /empty/pipe; exec sleep 1d";
    let web = pod.start(node, "web", script, &volumes);
    let settings = [&volumes[..], &[cri::limited_to(32)]].concat();
    let side = pod.start(
        node,
        "side",
        "trap 'exit 3' TERM; sleep 1d & wait",
        &settings,
    );
    wait_until("the server", || log(node, "web") == "stdout F up");

    let boot_id = exec(node, &web, BOOT_ID);
    assert_ne!(boot_id, sh(BOOT_ID).run().ok());
    assert!(log(node, "init").contains(&format!("stdout F {boot_id}")));
    assert!(log(node, "init").contains("stderr F no"));
    let shared = "wget -qO- 127.0.0.1:81; ls /dev/shm; hostname; nproc; cat /map/key
        echo piped >/empty/pipe; echo written >/host/file
        if test -e /own || pidof httpd || touch /map/key; then exit 1; fi";
    assert_eq!(exec(node, &side, shared), "page\ncommon\npod\n1\nold");
    assert_eq!(fs::read_to_string(host.join("file")).unwrap(), "written\n");
    wait_until("the pipe", || log(node, "web").ends_with("piped"));
    let ipc = "readlink /proc/self/ns/ipc";
    assert_eq!(exec(node, &web, ipc), exec(node, &side, ipc));
    let total = exec(node, &web, "awk '/MemTotal/ { print $2 }' /proc/meminfo");
    assert!((256..320).contains(&(total.parse::<u32>().unwrap() >> 10)));
    node.ctr(&["tasks", "checkpoint", &web]).run().ok();
    publish("new");
    wait_until("the update", || exec(node, &side, "cat /map/key") == "new");

    let mut probe = node.network.command("curl");
    assert_eq!(
        probe.args(["--silent", &pod.address(node)]).run().ok(),
        "page"
    );
    // containerd forwards a port by such a connection.
    let mut forward = sh(r#"exec nsenter --net="$(echo "$1"/cni-*)" curl --silent 127.0.0.1:81"#);
    forward.arg(node.path("state/io.containerd.grpc.v1.cri/netns"));
    assert_eq!(forward.run().ok(), "page");

    let debug = pod.start(node, "debug", "pidof httpd", &[cri::beside(&web)]);
    assert_eq!(exit(node, &debug).0, 0);
    let hog = pod.start(node, "hog", "tail /dev/zero", &[cri::limited_to(16)]);
    assert_eq!(exit(node, &hog), (137, "OOMKilled".into()));

    let stats = call(node, "ContainerStats", of(&side));
    let (cpu, memory) = (stats.number(&[1, 2, 2, 1]), stats.number(&[1, 3, 2, 1]));
    assert!(cpu > 0 && (1..32 << 20).contains(&memory), "{cpu} {memory}");
    call(
        node,
        "UpdateContainerResources",
        of(&side).with(2, cri::memory(64)),
    );
    assert_eq!(
        exec(node, &side, "cat /sys/fs/cgroup/memory.max"),
        "67108864"
    );

    // As the kubelet's static CPU policy gives each container a set.
    for (id, cpu) in [(&web, "0"), (&side, "1")] {
        let set = cri::Message::default().with(6, cpu);
        call(node, "UpdateContainerResources", of(id).with(2, set));
    }
    let mut cpus = sh("cat /sys/fs/cgroup/k8s.io/$1/cpuset.cpus");
    assert_eq!(cpus.arg(&pod.id).run().ok(), "0-1");

    call(node, "StopContainer", of(&side).with_number(2, 200));
    assert_eq!(exit(node, &side).0, 3);
    assert_eq!(cpus.run().ok(), "0");
    let again = pod.start(node, "again", "sleep 1d", &volumes);
    assert_eq!(exec(node, &again, BOOT_ID), boot_id);
    assert_eq!(node.shims().len(), 1);
    pod.remove(node);
    cri::assert_gone(node, &[&pod.id, &init, &web, &side, &again]);
}

#[test]
fn a_pod_with_its_own_users_is_root_only_inside() {
    if !Containerd::is_version_2() {
        runxc_tests::skip!("it takes containerd 2; --on containerd-2 runs it");
    }
    let node = &Containerd::start();
    let (pod, users) = Pod::with_own_users(node);
    let id = pod.start(node, "main", "exec sleep 1d", &[users]);
    assert_eq!(exec(node, &id, "touch /new; stat -c %u /bin /new"), "0\n0");
    let mut owners =
        sh("ps -o uid= $(cat /sys/fs/cgroup/k8s.io/$1/cgroup.procs) | sort -u | tr -d ' '");
    assert_eq!(owners.arg(&pod.id).run().ok(), "100000");
    pod.remove(node);
    cri::assert_gone(node, &[&pod.id, &id]);
}
