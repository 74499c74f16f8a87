//! ID-mapped mounts, which Debian 12's runc lacks.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};

use runxc_tests::{Container, Run, json, scratch, sh, skip};

#[test]
fn a_volume_shows_its_owners_unchanged_in_a_user_namespace() {
    if sh("uname -r | grep -qE '^(5\\.|6\\.[0-2]\\.)'")
        .run()
        .status
        == 0
    {
        skip!("tmpfs maps IDs from Linux 6.3");
    }
    let volume = scratch();
    fs::write(volume.path().join("old"), "").unwrap();
    lchown(volume.path().join("old"), Some(7), Some(8)).unwrap();
    let mapping = json!([{"containerID": 0, "hostID": 100000, "size": 65536}]);
    let mount = |place, option| json!({"destination": place, "source": volume.path(), "options": ["bind", option]});
    let container = Container::busybox()
        .push("/linux/namespaces", json!({"type": "user"}))
        .set("/linux/uidMappings", mapping.clone())
        .set("/linux/gidMappings", mapping)
        .push("/mounts", mount("/home", "ro"))
        .push("/mounts", mount("/root", "idmap"))
        .sh("stat -c %u:%g /root/old /home/old; touch /root/new");
    for dir in [volume.path(), container.rootfs.path(), container.bundle()] {
        fs::set_permissions(dir, Permissions::from_mode(0o755)).unwrap();
    }
    assert_eq!(container.run().ok(), "7:8\n65534:65534");
    assert_eq!(volume.path().join("new").metadata().unwrap().uid(), 0);
}

#[test]
fn a_mapping_that_is_not_given_is_an_error() {
    let mount = json!({"destination": "/v", "source": "/tmp", "options": ["bind", "idmap"]});
    let container = Container::busybox().push("/mounts", mount);
    container
        .run()
        .fails_with("takes both uidMappings and gidMappings");
}
