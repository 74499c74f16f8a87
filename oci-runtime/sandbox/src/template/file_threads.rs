//! How many threads a clone's file server needs. Each costs its start a seccomp filter.

use std::path::Path;

use runxc_spec::Plan;
use runxc_sys::mount::{self, Entry};

/// A read of these does not wait for another machine or process.
const LOCAL: [&str; 9] = [
    "btrfs", "erofs", "ext4", "f2fs", "overlay", "squashfs", "tmpfs", "xfs", "zfs",
];

/// `None` for as many as a container has, which it needs to sync files. A clone's root is in memory.
pub fn needed_for(plan: &Plan) -> Option<usize> {
    let table = mount::table()
        .ok()
        .filter(|_| !plan.has_writable_volume())?;
    let volumes = plan.volumes().map(|(_, source)| source);
    let mut all = volumes.chain([&*plan.rootfs.path]);
    let is_local = all.all(|path| path.canonicalize().is_ok_and(|it| is_local(&it, &table)));
    // The second takes over from one that is stuck.
    Some(if is_local { 1 } else { 2 })
}

fn is_local(tree: &Path, table: &[Entry]) -> bool {
    let above = table.iter().filter(|mount| tree.starts_with(&mount.point));
    let own = above.max_by_key(|mount| mount.point.as_os_str().len());
    let below = table.iter().filter(|mount| mount.point.starts_with(tree));
    (below.chain(own)).all(|mount| LOCAL.contains(&&*mount.fs_type))
}

#[test]
fn a_tree_is_local_unless_a_part_of_it_is_not() {
    let mounts = [
        ("/", "ext4"),
        ("/srv/far", "nfs4"),
        ("/srv/far/near", "tmpfs"),
    ];
    let table = mounts.map(|(point, fs_type)| Entry {
        id: 0,
        root: "/".into(),
        point: point.into(),
        fs_type: fs_type.into(),
        fs_options: String::new(),
    });
    let trees = [
        "/usr",
        "/srv",
        "/srv/far/away",
        "/srv/far/near/by",
        "/srv/farm",
    ];
    let found = trees.map(|tree| is_local(tree.as_ref(), &table));
    assert_eq!(found, [true, false, false, true, true]);
}
