//! A pod's limit covers its VM and the host's part in its files. The guest's cache must give way.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use runxc_tests::cri::{self, Pod, volume};
use runxc_tests::{Containerd, LimitedCgroup, Run, Runtime, Tmpfs, on_both, program, sh, skip};

const LIMIT_MIB: u64 = 256;
/// That of `runtime-class.yaml`.
const USUAL_OVERHEAD_MIB: u64 = 48;
const FILL_CACHE: &str = "cat /host/large >/dev/null";
const TAKE_MEMORY: &str = "dd if=/dev/zero of=/dev/null bs=230M count=1";

const SHM: &str = "pod/volumes/kubernetes.io~empty-dir/shm";
const OTHER: &str = "pod/volumes/kubernetes.io~empty-dir/other";
const SUB_PATH: &str = "pod/volume-subpaths/other/main/1";

on_both!(
    the_cache_fits_a_class_without_overhead,
    files_in_memory_displace_the_cache_until_they_are_removed,
);

/// Its /shm is an emptyDir with `medium: Memory`, and /part is a `subPath` of another.
struct Workload<'a> {
    node: &'a Containerd,
    id: &'a str,
    cgroup: &'a LimitedCgroup,
}

impl Workload<'_> {
    #[track_caller]
    fn exec(&self, script: &str) -> String {
        cri::exec(self.node, self.id, script)
    }

    fn mib_on_host(&self, file: &str) -> u64 {
        let path = file.replace("/shm", SHM).replace("/part", SUB_PATH);
        self.node.path(&path).metadata().unwrap().blocks() >> 11
    }

    fn anonymous_mib(&self) -> u64 {
        let mut awk = sh(r#"awk '$1 == "anon" { print int($2 / 2^20) }' "$1/memory.stat""#);
        awk.arg(self.cgroup.dir()).run().ok().parse().unwrap()
    }
}

fn in_a_pod(runtime: Runtime, overhead_mib: u64, test: impl FnOnce(&Workload)) {
    if !Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        skip!("it needs cgroup v2");
    }
    let cgroup = &LimitedCgroup::create(LIMIT_MIB + overhead_mib);
    let node = &Containerd::start();
    let [shm, other, part, host] = [SHM, OTHER, SUB_PATH, "host"].map(|name| {
        fs::create_dir_all(node.path(name)).unwrap();
        node.path(name)
    });
    let _volumes = [&shm, &other].map(|dir| Tmpfs::mount(dir, &format!("{LIMIT_MIB}m")));
    fs::create_dir(other.join("part")).unwrap();
    let _part = Tmpfs::bind(&other.join("part"), &part);
    let large = File::create(host.join("large")).unwrap();
    large.set_len((LIMIT_MIB + 64) << 20).unwrap();

    let pod = Pod::run_in(&cgroup.name, runtime.name(), node, LIMIT_MIB);
    let settings = [
        volume(&shm, "/shm", false),
        volume(&part, "/part", false),
        volume(&host, "/host", true),
        volume(&program("fill_mapping"), "/fill_mapping", true),
        cri::limited_to(LIMIT_MIB),
    ];
    let id = &pod.start(node, "main", "exec sleep 1d", &settings);
    test(&Workload { node, id, cgroup });
    pod.remove(node);
    cri::assert_gone(node, &[&pod.id, id]);
}

/// The usual overhead falls short in the same way for a pod of several GiB.
fn the_cache_fits_a_class_without_overhead(runtime: Runtime) {
    in_a_pod(runtime, 0, |pod| {
        for script in [FILL_CACHE, TAKE_MEMORY, FILL_CACHE, TAKE_MEMORY] {
            pod.exec(script);
        }
    });
}

#[test]
#[ignore = "long"]
fn the_monitors_records_displace_the_cache() {
    in_a_pod(Runtime::Runxc, 0, |pod| {
        for number in 0..60_000 {
            let dir = pod.node.path(&format!("host/{}", number / 1000));
            fs::create_dir_all(&dir).unwrap();
            File::create(dir.join(number.to_string())).unwrap();
        }
        pod.exec(FILL_CACHE);
        let before = pod.anonymous_mib();
        assert_eq!(pod.exec("find /host -type f -size 0 | wc -l"), "60000");
        let after = pod.anonymous_mib();
        // Far less would mean that the host has had to ask for all of the cache.
        assert!(
            (before - 32..before + 4).contains(&after),
            "{before} {after}"
        );
    });
}

fn files_in_memory_displace_the_cache_until_they_are_removed(runtime: Runtime) {
    in_a_pod(runtime, USUAL_OVERHEAD_MIB, |pod| {
        for (file, write) in [
            ("/shm/a", "dd if=/dev/zero of=$f bs=64k count=2560"),
            ("/shm/b", "fallocate -l 160M $f; fallocate -l 160M $f"),
            ("/shm/c", "/fill_mapping $f 160"),
            (
                "/part/d",
                "dd if=/dev/zero of=$f bs=4M count=40 oflag=direct",
            ),
        ] {
            pod.exec(&format!("{FILL_CACHE}; f={file}; {write}; {FILL_CACHE}"));
            assert_eq!(pod.mib_on_host(file), 160, "{write}");
            pod.exec(&format!("rm {file}; {TAKE_MEMORY}"));
        }
    });
}

/// Under runc the OOM killer ends the writer, or another process.
#[test]
fn a_file_beyond_the_pods_memory_is_refused_and_the_pod_lives() {
    in_a_pod(Runtime::Runxc, USUAL_OVERHEAD_MIB, |pod| {
        let hold = "mkfifo /dev/held; dd if=/dev/zero bs=120M count=1 1<>/dev/held 2>/dev/null &
            head -c1 /dev/held >/dev/null; echo $!";
        let holder = pod.exec(hold);
        let room = LIMIT_MIB - 120;
        for (write, error, least) in [
            ("dd if=/dev/zero of=/shm/a bs=64k", "No space", room - 12),
            ("fallocate -l 200M /shm/a", "No space", 0),
            ("sh -c '/fill_mapping /shm/a 200; exit'", "Bus", room - 12),
        ] {
            let said = pod.exec(&format!("{FILL_CACHE}; ! {write} 2>&1"));
            assert!(said.contains(error), "{write}: {said}");
            let mib = pod.mib_on_host("/shm/a");
            assert!((least..room + 12).contains(&mib), "{write}: {mib}");
            pod.exec(&format!("{FILL_CACHE}; rm /shm/a; kill -0 {holder}"));
        }
    });
}
