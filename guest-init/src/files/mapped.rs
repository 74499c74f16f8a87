//! The host's files that a container runs or has mapped. Its processes hold parts of them, and
//! would read the rest later, so a snapshot is good only with the same contents.
//!
//! Times cannot tell: a copy of the root has others, and a changed file can keep its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::fs::{SeekFrom, seek, statfs};
use rustix::io::Errno;
use xxhash_rust::xxh64::Xxh64;

use super::{OnProgress, live_thread, status_on_host};

const BLOCK: usize = 4096;
const CHUNK: usize = 256 << 10;
/// Timestamps are coarse, so a file that changed this lately could change again and look the same.
const SETTLING: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct MappedFiles(Vec<MappedFile>);

struct MappedFile {
    /// As the container sees it.
    name: String,
    /// In /proc. It leads to the file for as long as the container is frozen.
    link: PathBuf,
    stamp: Stamp,
    is_settled: bool,
    digest: u64,
}

/// If this is the same, the file has not been touched.
#[derive(PartialEq)]
struct Stamp {
    size: u64,
    inode: u64,
    /// Of the last change to the contents, and to anything.
    times: [(i64, u32); 2],
}

impl Stamp {
    fn of(link: &Path) -> Result<Self> {
        let status = status_on_host(link)?;
        Ok(Self {
            size: status.stx_size,
            inode: status.stx_ino,
            times: [status.stx_mtime, status.stx_ctime].map(|time| (time.tv_sec, time.tv_nsec)),
        })
    }
}

impl MappedFiles {
    /// The processes must be frozen, and their stores written back.
    pub fn note(pids: &[i32], on_progress: OnProgress) -> Result<Self> {
        let mut files = Vec::new();
        for (name, link) in list(pids) {
            let settled = SystemTime::UNIX_EPOCH.elapsed()?.saturating_sub(SETTLING);
            let stamp = Stamp::of(&link).with_context(|| format!("look at {name}"))?;
            files.push(MappedFile {
                is_settled: stamp.times[1].0 < settled.as_secs() as i64,
                digest: 0,
                name,
                link,
                stamp,
            });
        }
        let mut left = files.iter().map(|file| file.stamp.size).sum();
        for file in &mut files {
            file.digest = file.read_digest(&mut left, on_progress)?;
        }
        Ok(Self(files))
    }

    pub fn check(&self, on_progress: OnProgress) -> Result<()> {
        let mut left = self.0.iter().map(|file| file.stamp.size).sum();
        for file in &self.0 {
            let now = Stamp::of(&file.link).with_context(|| format!("look at {}", file.name))?;
            let is_same = (file.is_settled && now == file.stamp)
                || (now.size == file.stamp.size
                    && file.read_digest(&mut left, on_progress)? == file.digest);
            ensure!(
                is_same,
                "{} has changed since the checkpoint, and the container runs it or has it mapped",
                file.name
            );
        }
        Ok(())
    }
}

impl MappedFile {
    /// Reads from the host, past the page cache.
    fn read_digest(&self, left: &mut u64, on_progress: OnProgress) -> Result<u64> {
        let mut options = File::options();
        let opened = options.read(true).custom_flags(libc::O_DIRECT);
        let (file, before) = (opened.open(&self.link), *left);
        *left -= self.stamp.size;
        let mut report = |offset: u64| on_progress(before.saturating_sub(offset));
        (file.map_err(Into::into))
            .and_then(|file| digest(&file, &mut report))
            .with_context(|| format!("read {}", self.name))
    }
}

/// Leaves out blocks of zeros, which a copy of the file may store as holes, or not.
fn digest(file: &File, on_offset: OnProgress) -> Result<u64> {
    let (mut hasher, mut buffer, mut offset) = (Xxh64::new(0), vec![0; CHUNK], 0);
    loop {
        offset = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(hasher.digest()),
            data => data? / BLOCK as u64 * BLOCK as u64,
        };
        let len = file.read_at(&mut buffer, offset)?;
        for block in buffer[..len].chunks(BLOCK) {
            if block != &[0; BLOCK][..block.len()] {
                hasher.update(&offset.to_le_bytes());
                hasher.update(block);
            }
            offset += block.len() as u64;
        }
        if len < CHUNK {
            return Ok(hasher.digest());
        }
        on_offset(offset)?;
    }
}

/// The name of each, and a link to it.
fn list(pids: &[i32]) -> Vec<(String, PathBuf)> {
    let mut files = BTreeMap::new();
    for (process, maps) in pids.iter().filter_map(|&pid| live_thread(pid)) {
        for (file, range, name) in String::from_utf8_lossy(&maps).lines().filter_map(mapping) {
            let link = || (name.to_owned(), process.join("map_files").join(range));
            files.entry(file).or_insert_with(link);
        }
    }
    // Most files of a private root are the host's too.
    let kinds = [libc::FUSE_SUPER_MAGIC, libc::OVERLAYFS_SUPER_MAGIC];
    let is_the_hosts = |link: &Path| statfs(link).is_ok_and(|s| kinds.contains(&s.f_type));
    let all = files.into_values();
    all.filter(|(_, link)| is_the_hosts(link)).collect()
}

/// The device and inode, the name in `map_files`, and the path, from a line of `maps`.
fn mapping(line: &str) -> Option<((String, u64), String, &str)> {
    let [range, _, _, device, inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let inode = inode.parse().ok().filter(|&inode| inode != 0)?;
    let (start, end) = range.split_once('-')?;
    let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).ok());
    let range = format!("{:x}-{:x}", start?, end?);
    Some(((device.to_owned(), inode), range, path.trim_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_s_mapping_is_taken_from_maps() {
        let line = "00400000-00401000 r--p 00000000 00:1a 77                  /bin/a b";
        let expected = (("00:1a".into(), 77), "400000-401000".into(), "/bin/a b");
        assert_eq!(mapping(line), Some(expected));
        assert_eq!(
            mapping("7ffd0000-7ffd1000 rw-p 00000000 00:00 0  [stack]"),
            None
        );
    }

    #[test]
    fn a_digest_follows_the_contents_and_not_the_holes() {
        const FAR: u64 = 3 * CHUNK as u64 + 5;
        let of = |parts: &[(u64, &[u8])]| {
            let file = tempfile::tempfile().unwrap();
            for (offset, bytes) in parts {
                file.write_all_at(bytes, *offset).unwrap();
            }
            digest(&file, &mut |_| Ok(())).unwrap()
        };
        let sparse = of(&[(0, b"head"), (FAR, b"tail")]);
        let zeros = vec![0; FAR as usize];
        assert_eq!(sparse, of(&[(0, &zeros), (0, b"head"), (FAR, b"tail")]));
        assert_ne!(sparse, of(&[(0, b"head"), (FAR, b"tale")]));
        assert_ne!(sparse, of(&[(BLOCK as u64, b"head"), (FAR, b"tail")]));
    }
}
