//! Images in files: an OCI layout, an archive of one, or what `docker save` writes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::manifest::{Blob, Contents, Descriptor, Manifest, Source, Stream, parse, read_document};
use crate::unpack::{self, Allowance, Compression};

const MAX_FILES: usize = 1 << 16;
const NAME_KEYS: [&str; 2] = [
    "org.opencontainers.image.ref.name",
    "io.containerd.image.name",
];

pub enum Local {
    Layout(PathBuf),
    /// With the offset and the size of each file.
    Archive(File, BTreeMap<PathBuf, (u64, u64)>),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

impl Local {
    /// A compressed archive is first expanded in `scratch`.
    pub fn at(path: &Path, scratch: &Path, limit: u64) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Layout(path.into()));
        }
        let mut reader = BufReader::new(File::open(path)?);
        let mut file = match Compression::of(reader.fill_buf()?) {
            Compression::None => reader.into_inner(),
            _ => {
                let (mut plain, allowance) =
                    (tempfile::tempfile_in(scratch)?, Allowance::new(limit));
                io::copy(
                    &mut allowance.charge(unpack::decompress(reader)?),
                    &mut plain,
                )?;
                plain
            }
        };
        file.rewind()?;
        let files = list(&file).context("it is not a tar archive")?;
        Ok(Self::Archive(file, files))
    }

    fn file(&self, name: &str) -> Result<(Stream<'_>, u64)> {
        let missing = || format!("it has no {name:?}");
        match self {
            Self::Layout(dir) => {
                let path = dir.join(plain(name.as_ref()));
                let about = path.symlink_metadata().with_context(missing)?;
                ensure!(about.is_file(), "its {name:?} is not a regular file");
                Ok((Box::new(File::open(path)?), about.len()))
            }
            Self::Archive(file, files) => {
                let &(offset, size) = files.get(&plain(name.as_ref())).with_context(missing)?;
                (&*file).seek(SeekFrom::Start(offset))?;
                Ok((Box::new(file.take(size)), size))
            }
        }
    }

    pub fn find(&self, name: Option<&str>) -> Result<Contents> {
        if let Ok((index, _)) = self.file("index.json") {
            let mut index: Manifest = parse(&read_document(index)?, "index.json")?;
            let names = |it: &Descriptor| {
                let name = |key| it.annotations.as_ref()?.get(key).cloned();
                NAME_KEYS.into_iter().filter_map(name).collect()
            };
            choose(&mut index.manifests, name, names)?;
            return index.resolve(self);
        }
        let list = self.file("manifest.json");
        let (list, _) = list.context("it is neither an OCI layout nor an archive of Docker's")?;
        let mut all: Vec<Saved> = parse(&read_document(list)?, "manifest.json")?;
        choose(&mut all, name, |it| {
            it.repo_tags.clone().unwrap_or_default()
        })?;
        let saved = all.swap_remove(0);
        // A layer that is there twice is a link the second time, and is not read.
        let layer = |path: String| {
            let size = self.file(&path).map_or(0, |(_, size)| size);
            (Blob::Path(path), size)
        };
        Ok(Contents {
            config: Blob::Path(saved.config),
            layers: saved.layers.into_iter().map(layer).collect(),
        })
    }
}

impl Source for Local {
    fn open(&self, blob: &Blob) -> Result<Stream<'_>> {
        let opened = match blob {
            Blob::Digest(digest) => self.file(&format!("blobs/sha256/{}", digest.digits())),
            Blob::Path(path) => self.file(path),
        };
        opened.map(|(stream, _)| stream)
    }
}

fn list(file: &File) -> Result<BTreeMap<PathBuf, (u64, u64)>> {
    let (mut archive, mut files) = (tar::Archive::new(file), BTreeMap::new());
    // Raw, so that no long name is read into memory. An image's files have none.
    for (count, entry) in archive.entries_with_seek()?.raw(true).enumerate() {
        ensure!(count < MAX_FILES, "it has over {MAX_FILES} files");
        let entry = entry?;
        if entry.header().entry_type().is_file() {
            files.insert(
                plain(&entry.path()?),
                (entry.raw_file_position(), entry.size()),
            );
        }
    }
    Ok(files)
}

fn plain(path: &Path) -> PathBuf {
    let is_name = |part: &Component| matches!(part, Component::Normal(_));
    path.components().filter(is_name).collect()
}

/// Leaves at least one. Without a name, all must have the same names, as one image's platforms do.
fn choose<T>(
    all: &mut Vec<T>,
    name: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<()> {
    let known = Vec::from_iter(all.iter().flat_map(&names).take(20));
    if let Some(name) = name {
        let is_it = |full: &String| full == name || full.ends_with(&format!("/{name}"));
        all.retain(|it| names(it).iter().any(is_it));
        ensure!(!all.is_empty(), "it has no image {name:?}, only {known:?}");
    }
    let first = names(all.first().context("it has no image")?);
    let is_one = name.is_some() || all.iter().all(|it| names(it) == first);
    ensure!(
        is_one,
        "it has several images; add `:NAME`, one of {known:?}"
    );
    Ok(())
}
