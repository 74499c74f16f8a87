//! pjdfstest and fsx, on podman's overlay root and on a volume.

use std::fs;

use runxc_tests::{LoopMount, Podman, Runtime, prepared, scratch};

const PLACES: [&str; 2] = ["/root", "/volume"];

const PJDFSTEST: &str = r#"
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.03
allow_remount = false
"#;

const FSX: &str = "
flen = 1048576
[weights]
close_open = 1
read = 10
write = 10
mapread = 10
mapwrite = 10
invalidate = 1
truncate = 2
fsync = 1
fdatasync = 1
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
";

fn run(runtime: Runtime, place: &str, config: &str, command: &str) -> String {
    let (disk, input) = (LoopMount::ext4(), scratch());
    fs::write(input.path().join("config.toml"), config).unwrap();
    let suites = prepared("workloads").join("suites/bin");
    let volumes = [
        "/usr:/usr:ro".into(),
        "/lib:/lib:ro".into(),
        "/lib64:/lib64:ro".into(),
        format!("{}:/suites:ro", suites.display()),
        format!("{}:/input:ro", input.path().display()),
        format!("{}:/volume", disk.path().display()),
    ];
    let script = format!(
        "printf '%s\n' root:x:0:0::/:/ nobody:x:65534:65534::/:/ tests:x:1000:1000::/:/ >/etc/passwd
        printf '%s\n' root:x:0: nobody:x:65534: tests:x:1000: >/etc/group
        mkdir -p {place}; chmod 755 {place}; cd {place}; /suites/{command} 2>&1; echo status $?"
    );
    let mut args = Vec::from_iter(volumes.iter().flat_map(|volume| ["--volume", volume]));
    args.extend(["--cap-add=MKNOD", "busybox", "sh", "-c", &script]);
    Podman(runtime).run(&args).ok()
}

#[test]
#[ignore = "long"]
fn pjdfstest_passes_whatever_it_does_under_runc() {
    for place in PLACES {
        let command = "pjdfstest --configuration-file /input/config.toml --secondary-fs /dev/shm";
        let [ours, runcs] =
            [Runtime::Runxc, Runtime::Runc].map(|it| run(it, place, PJDFSTEST, command));
        assert!(ours.ends_with("status 0"), "in {place}: {ours}");
        // runc fails some on an overlay, which takes their device 0:0 for a whiteout.
        let passed = Vec::from_iter(runcs.lines().filter(|line| line.ends_with(" ok")));
        assert!(passed.len() > 300, "in {place}: {runcs}");
        // This one skips itself, since glibc takes the limit from the file system's type.
        let is_due = |line: &&str| !line.starts_with("link::link_count_max ");
        let mut missed = Vec::from_iter(passed.into_iter().filter(is_due));
        missed.retain(|line| !ours.contains(line));
        assert!(missed.is_empty(), "in {place}, only runc has {missed:#?}");
    }
}

#[test]
#[ignore = "long"]
fn fsx_finds_no_fault() {
    for (seed, place) in PLACES.into_iter().enumerate() {
        let command = format!("fsx -f /input/config.toml -N 5000 -S {seed} file");
        let output = run(Runtime::Runxc, place, FSX, &command);
        assert!(output.ends_with("A-OK!\nstatus 0"), "{output}");
    }
}
