//! A supplementary group lets a user write to a volume, also in a container with no capabilities.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use runxc_tests::{Container, Runtime, json, on_both, scratch};

on_both!(a_file_is_created_by_right_of_a_group);

fn a_file_is_created_by_right_of_a_group(runtime: Runtime) {
    for capabilities in [json!({}), json!({"bounding": ["CAP_SETUID", "CAP_SETGID"]})] {
        let volume = scratch();
        chown(&volume, None, Some(2000)).unwrap();
        fs::set_permissions(&volume, Permissions::from_mode(0o2770)).unwrap();
        let container = Container::busybox()
            .runtime(runtime)
            .set(
                "/process/user",
                json!({"uid": 1000, "gid": 1000, "additionalGids": [2000]}),
            )
            .set("/process/capabilities", capabilities)
            .bind(&volume, "/data", "rw");
        container
            .sh("mkdir /data/directory; touch /data/directory/file")
            .run()
            .ok();
        let file = volume.path().join("directory/file").metadata().unwrap();
        assert_eq!((file.uid(), file.gid()), (1000, 2000));
    }
}
