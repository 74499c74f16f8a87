use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tar::EntryType;
use tempfile::TempDir;

use crate::digest::Digest;
use crate::{Image, Reference, Store};

/// Each entry is `PATH/` with its mode, `PATH=CONTENTS`, `PATH->TARGET`, `PATH=>TARGET` for a hard
/// link, or `PATH!` for a device.
fn layer(entries: &[&str]) -> Vec<u8> {
    let (mut archive, owner) = (tar::Builder::new(Vec::new()), tempfile::tempfile().unwrap());
    for entry in entries {
        let (mut header, mut data, mut mode) = (tar::Header::new_gnu(), "", 0o755);
        let links = [("->", EntryType::Symlink), ("=>", EntryType::Link)];
        let link = links
            .iter()
            .find_map(|(sign, kind)| Some((entry.split_once(sign)?, *kind)));
        let (path, kind) = if let Some(((path, target), kind)) = link {
            header.set_link_name_literal(target).unwrap();
            (path, kind)
        } else if let Some((path, contents)) = entry.split_once('=') {
            data = contents;
            (path, EntryType::Regular)
        } else if let Some((path, digits)) = entry.split_once("/ ") {
            mode = u32::from_str_radix(digits, 8).unwrap();
            (path, EntryType::Directory)
        } else {
            (entry.trim_end_matches('!'), EntryType::Char)
        };
        // The crate's own setter refuses `..`.
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_mtime(1000);
        header.set_uid(owner.metadata().unwrap().uid().into());
        header.set_gid(owner.metadata().unwrap().gid().into());
        header.set_size(data.len() as u64);
        header.set_cksum();
        archive.append(&header, data.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn config(layers: &[Vec<u8>]) -> Vec<u8> {
    let ids = Vec::from_iter(layers.iter().map(|layer| Digest::of(layer)));
    let config = json!({"os": "linux", "architecture": "amd64",
        "config": {"User": "web", "Cmd": null}, "rootfs": {"diff_ids": ids}});
    config.to_string().into()
}

struct Scene(TempDir, Store);

impl Scene {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(&dir.path().join("store")).unwrap();
        fs::create_dir_all(dir.path().join("layout/blobs/sha256")).unwrap();
        Self(dir, store)
    }

    fn blob(&self, bytes: &[u8]) -> Value {
        let (digest, blobs) = (Digest::of(bytes), self.0.path().join("layout/blobs/sha256"));
        fs::write(blobs.join(digest.digits()), bytes).unwrap();
        json!({"digest": digest, "size": bytes.len()})
    }

    /// The layers are compressed with gzip, with zstd and not at all, in turn.
    fn write(&self, layers: &[Vec<u8>]) {
        let blob = |(index, layer): (usize, &Vec<u8>)| match index % 3 {
            0 => self.blob(&gzip(layer)),
            1 => self.blob(&zstd::encode_all(&layer[..], 1).unwrap()),
            _ => self.blob(layer),
        };
        let blobs = Vec::from_iter(layers.iter().enumerate().map(blob));
        let manifest = json!({"config": self.blob(&config(layers)), "layers": blobs});
        let mut foreign = self.blob(b"{}");
        foreign["platform"] = json!({"os": "linux", "architecture": "arm64"});
        let index = json!({"manifests": [foreign, self.blob(manifest.to_string().as_bytes())]});
        fs::write(self.0.path().join("layout/index.json"), index.to_string()).unwrap();
    }

    fn pull_from(&self, name: &str) -> Result<Arc<Image>, String> {
        let reference = Reference::Local(self.0.path().join(name), None);
        let pulled = self.1.pull(&reference, 1 << 20, &|_| ());
        pulled.map_err(|error| format!("{error:#}"))
    }

    fn pull(&self, layers: &[Vec<u8>]) -> Result<Arc<Image>, String> {
        self.write(layers);
        self.pull_from("layout")
    }

    fn count(&self) -> [usize; 3] {
        let count = |name| {
            fs::read_dir(self.0.path().join("store").join(name))
                .unwrap()
                .count()
        };
        ["roots", "layers", "tmp"].map(count)
    }
}

fn tree(root: &Path) -> String {
    let all = walkdir::WalkDir::new(root).min_depth(1).sort_by_file_name();
    let name = |entry: walkdir::DirEntry| {
        entry
            .path()
            .strip_prefix(root)
            .unwrap()
            .display()
            .to_string()
    };
    Vec::from_iter(all.into_iter().flatten().map(name)).join(" ")
}

#[test]
fn layers_are_applied_in_order_and_shared_until_unused() {
    let (scene, passwd) = (Scene::new(), "etc/passwd=web:x:7:8::/:");
    let base = layer(&[
        "tmp/ 1777",
        "a/old=",
        "b/old=",
        "c=file",
        "d->/etc",
        "sda!",
        passwd,
    ]);
    let second = layer(&[
        "a/.wh..wh..opq=",
        "a/new=",
        "b/.wh.old=",
        "c/in=",
        "tmp/x=",
        "d/y=",
    ]);
    let third = layer(&["one=1", "two=>one"]);
    let image = scene.pull(&[base.clone(), second, third]).unwrap();
    let expected = "a a/new b c c/in d d/y etc etc/passwd one tmp tmp/x two";
    assert_eq!(tree(&image.root), expected);
    let about = |image: &Image, path| image.root.join(path).metadata().unwrap();
    assert_eq!(about(&image, "tmp").mode() & 0o7777, 0o1777);
    assert_eq!(about(&image, "one").ino(), about(&image, "two").ino());
    let account = image.account().unwrap().unwrap();
    assert_eq!((account.uid, account.gid), (7, 8));

    let other = scene.pull(&[base]).unwrap();
    assert_eq!(
        about(&image, "etc/passwd").ino(),
        about(&other, "etc/passwd").ino()
    );
    assert_eq!(about(&other, "tmp").mtime(), 1000);
    scene.1.collect().unwrap();
    assert_eq!(scene.count(), [2, 3, 0]);
    drop(image);
    scene.1.collect().unwrap();
    assert_eq!(scene.count(), [1, 1, 0]);
    assert_eq!(scene.1.find(&other.id()).unwrap().root, other.root);
}

#[test]
fn both_kinds_of_archive_are_read_compressed_or_not() {
    let (scene, layers) = (Scene::new(), [layer(&["a=1"])]);
    scene.write(&layers);
    let dir = scene.0.path();
    fs::create_dir(dir.join("saved")).unwrap();
    let list = br#"[{"Config": "c.json", "RepoTags": null, "Layers": ["l.tar"]}]"#;
    for (name, bytes) in [
        ("manifest.json", &list[..]),
        ("c.json", &config(&layers)),
        ("l.tar", &layers[0]),
    ] {
        fs::write(dir.join("saved").join(name), bytes).unwrap();
    }
    for name in ["layout", "saved"] {
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_dir_all(".", dir.join(name)).unwrap();
        let plain = archive.into_inner().unwrap();
        for bytes in [gzip(&plain), plain] {
            fs::write(dir.join("archive"), bytes).unwrap();
            assert_eq!(tree(&scene.pull_from("archive").unwrap().root), "a");
            scene.1.collect().unwrap();
        }
    }
    fs::write(dir.join("archive"), [b'x'; 2000]).unwrap();
    assert!(
        scene
            .pull_from("archive")
            .err()
            .unwrap()
            .contains("not a tar archive")
    );
}

#[test]
fn a_damaged_blob_is_refused_and_leaves_nothing() {
    let (scene, layers) = (Scene::new(), [layer(&["a=1"])]);
    for blob in [gzip(&layers[0]), config(&layers)] {
        scene.write(&layers);
        let path = format!("layout/blobs/sha256/{}", Digest::of(&blob).digits());
        fs::write(scene.0.path().join(path), gzip(&layer(&["a=2"]))).unwrap();
        let error = scene.pull_from("layout").err().unwrap();
        assert!(
            error.contains(&format!("should be {}", Digest::of(&blob))),
            "{error}"
        );
        assert_eq!(scene.count(), [0, 0, 0]);
    }
}

#[test]
fn a_layer_over_the_limits_is_refused() {
    let large = format!("a={}", "0".repeat(2 << 20));
    let deep = Vec::from_iter((0..9).map(|n| format!("{n}{}=", "/a".repeat(40))));
    let deep = Vec::from_iter(deep.iter().map(String::as_str));
    for entries in [&[&*large][..], &deep] {
        let error = Scene::new().pull(&[layer(entries)]).err().unwrap();
        assert!(error.contains("larger than `max_image`"), "{error}");
    }
    let mut archive = tar::Builder::new(Vec::new());
    (archive.append_data(&mut tar::Header::new_gnu(), &large, &[][..])).unwrap();
    let (dir, plenty) = (
        tempfile::tempdir().unwrap(),
        crate::unpack::Allowance::new(1 << 30),
    );
    let error = crate::unpack::unpack(&archive.into_inner().unwrap()[..], dir.path(), &plenty);
    assert!(error.unwrap_err().to_string().contains("too long"));
}

#[test]
fn no_image_touches_a_file_outside_its_root() {
    runxc_fuzz::run(150, |rng| {
        let scene = Scene::new();
        let outside = scene.0.path().join("out");
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("a"), "kept").unwrap();
        let state = || {
            let stamp = |path: &Path| {
                path.metadata()
                    .map(|it| (it.mode(), it.nlink(), it.mtime()))
                    .unwrap()
            };
            (
                tree(&outside),
                stamp(&outside),
                stamp(&outside.join("a")),
                fs::read(outside.join("a")).unwrap(),
            )
        };
        let (before, absolute) = (state(), outside.display().to_string());
        let paths = [
            "a",
            "b",
            "a/a",
            "b/a",
            "a/.wh.a",
            "a/.wh..wh..opq",
            "a/.wh..wh.listed",
            ".wh...",
        ];
        let targets = [
            &absolute,
            &format!("{absolute}/a"),
            "../../../../out",
            "a",
            "a/a",
        ];
        let mut entry = |_| {
            let (path, target) = (
                runxc_fuzz::pick(rng, &paths),
                runxc_fuzz::pick(rng, &targets),
            );
            match rng.u8(..9) {
                0..3 => format!("{path}->{target}"),
                3 => format!("{path}=>{target}"),
                4 | 5 => format!("{path}/ 700"),
                6 | 7 => format!("{path}=changed"),
                _ => format!("{target}/b=changed"),
            }
        };
        let mut next = |_| {
            let entries = [(); 2].map(&mut entry);
            layer(&entries.each_ref().map(String::as_str))
        };
        drop(scene.pull(&[(); 2].map(&mut next)));
        scene.1.collect().unwrap();
        assert_eq!((state(), scene.count()), (before, [0, 0, 0]));
    });
}
