use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use runxc_fuzz::{Input, pick};
use rustix::fs::{FallocateFlags, XattrFlags, fallocate, lsetxattr};

use crate::messages::{Attributes, Kind};
use crate::{Change, Item, Source, Target};

fn name(rng: &mut Input) -> PathBuf {
    (0..rng.usize(1..4))
        .map(|_| pick(rng, &["a", "b", "c"]))
        .collect()
}

/// Many of these fail, which changes nothing. A link leads nowhere, so none is followed.
fn disturb(top: &Path, rng: &mut Input) {
    let (path, other) = (top.join(name(rng)), top.join(name(rng)));
    let open = || {
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
    };
    let _ = match rng.u8(0..14) {
        0..=2 => fs::create_dir_all(&path),
        3..=5 => open().and_then(|it| {
            it.write_all_at(
                &vec![rng.u8(0..3); rng.usize(0..50_000)],
                rng.u64(0..100_000),
            )
        }),
        6 => open().and_then(|it| it.set_len(rng.u64(0..200_000))),
        7 => open().and_then(|it| {
            Ok(fallocate(
                it,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                8192,
                40_960,
            )?)
        }),
        8 => fs::hard_link(other, path),
        9 => fs::rename(other, path),
        10 => fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)),
        11 => symlink(format!("/proc/none/{}", rng.u8(0..2)), path),
        12 => fs::set_permissions(path, Permissions::from_mode(rng.u32(0..0o1000) | 0o700)),
        _ => lsetxattr(
            path,
            pick(rng, &["user.a", "user.b"]),
            &[rng.u8(..)],
            XattrFlags::empty(),
        )
        .map_err(Into::into),
    };
}

/// All that must be equal. A hard link is shown as the first of its names.
fn describe(top: &Path) -> BTreeMap<PathBuf, String> {
    let (mut entries, mut pieces, mut last) =
        (BTreeMap::new(), HashMap::<_, String>::new(), (0, 0));
    let take = |item| {
        match item {
            Item::Entry {
                path,
                inode,
                kind,
                size,
                attributes,
            } => {
                let size = (kind == Kind::File).then_some(size);
                entries.insert(
                    PathBuf::from(path),
                    (inode, format!("{kind:?} {size:?} {attributes:?}")),
                );
                last = inode;
            }
            Item::Piece(..) => *pieces.entry(last).or_default() += &format!("{item:?}"),
        }
        Ok(())
    };
    Target::open(top).unwrap().list(take).unwrap();
    let first = |inode| entries.iter().find(|it| it.1.0 == inode).map(|it| it.0);
    let all = entries.iter().map(|(path, (inode, text))| {
        (
            path.clone(),
            format!("{text} {:?} {:?}", first(*inode), pieces.get(inode)),
        )
    });
    all.collect()
}

fn connect(from: &Path, to: &Path) -> (Source, Target) {
    let (mut source, target) = (Source::open(from).unwrap(), Target::open(to).unwrap());
    target
        .list(|item| Ok(item).map(|item| source.learn(item)))
        .unwrap();
    (source, target)
}

/// Returns how many bytes were written.
fn pass(source: &mut Source, target: &mut Target, mut meanwhile: impl FnMut()) -> usize {
    let mut written = 0;
    let mut send = |change| {
        meanwhile();
        match &change {
            Change::Write(_, bytes) => written += bytes.len(),
            // It would only make the tests slow.
            Change::Flush => return Ok(()),
            _ => {}
        }
        target.apply(change)
    };
    source.pass(&mut send).unwrap();
    written
}

#[test]
fn any_tree_becomes_equal_to_one_that_changes_during_the_passes() {
    runxc_fuzz::run(400, |rng| {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (from, to) = (from.path(), to.path());
        (0..40).for_each(|_| [from, to].into_iter().for_each(|top| disturb(top, rng)));
        let (mut source, mut target) = connect(from, to);
        for _ in 0..rng.u8(0..4) {
            let mut left = 30;
            pass(&mut source, &mut target, || {
                if left > 0 && rng.bool() {
                    left -= 1;
                    disturb(from, rng);
                }
            });
            (0..rng.u8(0..20)).for_each(|_| disturb(from, rng));
        }
        pass(&mut source, &mut target, || {});
        assert_eq!(describe(from), describe(to));
    });
}

#[test]
fn only_what_the_target_lacks_is_sent() {
    let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (from, to) = (from.path(), to.path());
    let mut data = Vec::from_iter((0..1 << 20).map(|n| n as u8));
    fs::write(to.join("image"), &data).unwrap();
    data[500_000] ^= 1;
    fs::write(from.join("image"), &data).unwrap();
    File::create(from.join("sparse"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    assert!(connect(from, to).0.compare(|| Ok(())).is_err());
    let (mut source, mut target) = connect(from, to);
    assert_eq!(source.growth(|| Ok(())).unwrap(), 0);
    assert_eq!(pass(&mut source, &mut target, || {}), 32 << 10);
    let mut looked_at = 0;
    pass(&mut source, &mut target, || looked_at += 1);
    assert_eq!(looked_at, 1, "a tree at rest needs only the flush");
    fs::rename(from.join("image"), from.join("moved")).unwrap();
    assert_eq!(pass(&mut source, &mut target, || {}), 0);
    assert!(fs::read(to.join("moved")).unwrap() == data);
    connect(from, to).0.compare(|| Ok(())).unwrap();
}

#[test]
fn fuzz_file_changes() {
    runxc_fuzz::run(300, |rng| {
        let dir = tempfile::tempdir().unwrap();
        let (inside, outside) = (dir.path().join("inside"), dir.path().join("outside"));
        [&inside, &outside]
            .iter()
            .for_each(|path| fs::create_dir(path).unwrap());
        fs::write(outside.join("a"), "kept").unwrap();
        let (before, mut target) = (describe(&outside), Target::open(&inside).unwrap());
        let absolute = outside.to_str().unwrap();
        let parts = [
            "",
            "a",
            "a",
            "a/a",
            "b",
            "b/a",
            "..",
            "../outside",
            "../outside/a",
            absolute,
        ];
        for _ in 0..40 {
            let [path, to] = [(); 2].map(|()| std::ffi::OsString::from(pick(rng, &parts)));
            let (owner, extended) = (
                (
                    rustix::process::getuid().as_raw(),
                    rustix::process::getgid().as_raw(),
                ),
                [(b"user.x".into(), vec![])].into(),
            );
            let _ = target.apply(match rng.u8(0..9) {
                0 => Change::Remove(path),
                1 => Change::Make(
                    path,
                    pick(
                        rng,
                        &[Kind::Directory, Kind::File, Kind::Fifo, Kind::Device],
                    ),
                ),
                2 | 3 => Change::Make(path, Kind::Symlink(to)),
                4 => Change::Link { path, to },
                5 => Change::Open(path),
                6 => Change::Write(0, vec![1]),
                7 => Change::Describe(
                    path,
                    Attributes {
                        mode: 0o711,
                        modified: (1, 0),
                        owner,
                        extended,
                    },
                ),
                _ => Change::Resize(0),
            });
        }
        assert_eq!(describe(&outside), before);
        assert_eq!(
            (fs::read_dir(dir.path()).unwrap().count(), inside.is_dir()),
            (2, true)
        );
        assert!(
            !describe(&inside)
                .values()
                .any(|text| text.starts_with("Device"))
        );
    });
}
