//! A guest that owns its kernel gets no more of the host's files than it was given.

use super::scene::Scene;

/// The capability only saves the program from patching the check out of its kernel.
#[test]
fn a_read_only_volume_stays_so_when_the_guest_remounts_it() {
    let mut scene = Scene::new();
    let attacker = scene.attacker().capability("CAP_SYS_ADMIN").sh(r#"
        for mount in / /ro; do
            mount -o remount,bind,rw $mount
            grep " $mount virtiofs rw" /proc/mounts > /dev/null
        done
        exec 2>&1
        if sh -c 'echo changed > /ro/file'; then exit 1; fi
        if rm /ro/file; then exit 1; fi
        if touch /ro/new; then exit 1; fi
        if mkdir /new; then exit 1; fi
        echo done; cat"#);
    scene.play(&attacker, "done", |_, running| {
        let output = running.wait().ok();
        assert_eq!(
            output.matches("Read-only file system").count(),
            4,
            "{output}"
        );
    });
}

const OUTCOMES: &str = "\
mount: ok
open to read: ok
write to that: EBADF
read past off_t: EINVAL
open to write: EROFS
open to empty: EROFS
truncate: EROFS
chmod: EROFS
unlink: EROFS
create: EROFS
create in the root: EROFS
create in the share: EROFS
link into /rw: EXDEV
move into /rw: EXDEV
look up ..: EINVAL
absolute name: EINVAL
relative name: EINVAL
through a link: ENOTDIR
make a device: EPERM
open a device: EBADF
unknown node: ESTALE
unterminated name: EINVAL
unknown request: ENOSYS
done
";

#[test]
fn requests_that_no_kernel_would_send_fail_and_a_bad_descriptor_ends_the_container() {
    let mut scene = Scene::new();
    let outside = scene.dir().join("outside");
    let attacker = scene.attacker().capability("CAP_IPC_LOCK");
    let attacker = attacker.program(&["boundary_files", outside.to_str().unwrap()]);
    scene.play(&attacker, "done\n", |scene, running| {
        assert_eq!(running.stdout(), OUTCOMES);
        scene.assert_neighbour_serves();
        running
            .wait()
            .fails_with("the guest gave virtio-fs a buffer outside its memory");
    });
}
