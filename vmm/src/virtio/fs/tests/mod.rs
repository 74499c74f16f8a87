//! A FUSE client for the tests beside it.

mod behaviour;
mod confinement;
mod fuzz;
mod locks;
mod xlibos;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;

use rustix::fs::inotify;
use tempfile::TempDir;
use virtiofsd::fuse::*;

use super::service::{OPEN_AGAIN, OPEN_TO_KEEP};
use super::*;
use crate::seccomp::Kind;
use crate::virtio::driver::Driver;

const ROOT: u64 = 1;
const REQUESTS: usize = 1;
const LIMITS: Limits = Limits {
    nodes: 1000,
    handles: 16,
    idle_descriptors: 2,
    descriptors: 60,
};

type Reply<T = Vec<u8>> = Result<T, i32>;

/// A directory that holds `share`, and beside it `outside/secret`.
fn scratch() -> TempDir {
    let dir = tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap();
    for name in ["share", "outside"] {
        fs::create_dir(dir.path().join(name)).unwrap();
    }
    fs::write(dir.path().join("outside/secret"), "secret").unwrap();
    dir
}

struct Client {
    driver: Driver,
    share: PathBuf,
}

impl Client {
    fn unmounted(dir: &Path, proc_self_fd: File) -> Self {
        Self::with_limits(dir, proc_self_fd, LIMITS)
    }

    fn with_limits(dir: &Path, proc_self_fd: File, limits: Limits) -> Self {
        // The server's umask and directory must not be those of other tests.
        // SAFETY: affects only this thread's.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_FS) }, 0);
        let share = dir.join("share");
        let config = Share {
            tag: "test".into(),
            root: share.clone(),
            proc_self_fd,
        };
        let driver = Driver::new(Kind::Files, |watcher, memory| {
            let inotify = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
            let dax = crate::dax::DaxWindow::new(crate::Dax::On, 64 << 20, 39)?;
            let fs = Fs::with_limits(config, None, Some(inotify), limits, memory, dax, &watcher)?;
            // The driver's thread does the work of whichever leads.
            for jobs in std::iter::repeat_n(fs.jobs.clone(), 2) {
                thread::spawn(move || while jobs.wait_to_lead() {});
            }
            Ok(fs)
        });
        let coherence = driver.transport.with(|fs: &mut Fs| fs.coherence.clone());
        driver.transport.follow(&coherence);
        Self { driver, share }
    }

    fn new(dir: &TempDir) -> Self {
        let mut client = Self::unmounted(dir.path(), File::open("/proc/self/fd").unwrap());
        client.mount();
        client
    }

    fn mount(&mut self) {
        self.driver.start(0);
        let flags = !FsOptions::ALLOW_IDMAP.bits();
        let init = [7, 41, 0, flags as u32, (flags >> 32) as u32].map(u32::to_le_bytes);
        self.call(Opcode::Init, 0, &[init.as_flattened(), &[0; 44]])
            .unwrap();
    }

    fn request(opcode: u32, node: u64, parts: &[&[u8]]) -> Vec<u8> {
        let body = parts.concat();
        let len = (size_of::<InHeader>() + body.len()) as u32;
        [
            InHeader {
                len,
                opcode,
                nodeid: node,
                ..Default::default()
            }
            .as_slice(),
            &body,
        ]
        .concat()
    }

    fn exchange(&mut self, request: &[u8], room: &[usize]) -> Result<Vec<u8>, crate::ExitReason> {
        self.driver.offer(REQUESTS, &[request], room);
        loop {
            self.driver.settle()?;
            if let Some(reply) = self.driver.take(REQUESTS) {
                return Ok(reply);
            }
        }
    }

    fn call(&mut self, opcode: Opcode, node: u64, parts: &[&[u8]]) -> Reply {
        self.call_by_number(opcode as u32, node, parts)
    }

    fn call_by_number(&mut self, opcode: u32, node: u64, parts: &[&[u8]]) -> Reply {
        let reply = self
            .exchange(&Self::request(opcode, node, parts), &[16, 4096])
            .unwrap();
        match parse::<OutHeader>(&reply).error {
            0 => Ok(reply[16..].into()),
            error => Err(-error),
        }
    }

    fn named(&mut self, opcode: Opcode, parent: u64, fixed: &[u8], name: &str) -> Reply {
        self.call(opcode, parent, &[fixed, name.as_bytes(), &[0]])
    }

    fn lookup(&mut self, parent: u64, name: &str) -> Reply<u64> {
        self.named(Opcode::Lookup, parent, &[], name)
            .map(|reply| parse::<EntryOut>(&reply).nodeid)
    }

    fn forget(&mut self, node: u64, nlookup: u64) {
        let request = Self::request(
            Opcode::Forget as u32,
            node,
            &[ForgetIn { nlookup }.as_slice()],
        );
        self.exchange(&request, &[]).unwrap();
    }

    fn getattr(&mut self, node: u64) -> Reply<Attr> {
        let reply = self.call(Opcode::Getattr, node, &[GetattrIn::default().as_slice()])?;
        Ok(parse::<AttrOut>(&reply).attr)
    }

    fn open(&mut self, node: u64, flags: i32) -> Reply<OpenOut> {
        let open = OpenIn {
            flags: flags as u32,
            ..Default::default()
        };
        self.call(Opcode::Open, node, &[open.as_slice()])
            .map(|reply| parse(&reply))
    }

    /// Returns the node and the handle.
    fn create(&mut self, parent: u64, name: &str, mode: u32) -> Reply<(u64, u64)> {
        let create = CreateIn {
            flags: libc::O_RDWR as u32,
            mode,
            ..Default::default()
        };
        let reply = self.named(Opcode::Create, parent, create.as_slice(), name)?;
        Ok((
            parse::<EntryOut>(&reply).nodeid,
            parse::<OpenOut>(&reply[size_of::<EntryOut>()..]).fh,
        ))
    }

    fn read(&mut self, fh: u64, offset: u64) -> Reply {
        self.call(
            Opcode::Read,
            0,
            &[ReadIn {
                fh,
                offset,
                size: 4096,
                ..Default::default()
            }
            .as_slice()],
        )
    }

    fn write(&mut self, fh: u64, offset: u64, write_flags: u32, data: &[u8]) -> Reply {
        let write = WriteIn {
            fh,
            offset,
            size: data.len() as u32,
            write_flags,
            ..Default::default()
        };
        self.call(Opcode::Write, 0, &[write.as_slice(), data])
    }

    fn release(&mut self, fh: u64) {
        self.call(
            Opcode::Release,
            0,
            &[ReleaseIn {
                fh,
                ..Default::default()
            }
            .as_slice()],
        )
        .unwrap();
    }

    fn rename(&mut self, from: (u64, &str), (newdir, new): (u64, &str), flags: u32) -> Reply {
        let rename = Rename2In {
            newdir,
            flags,
            ..Default::default()
        };
        self.named(
            Opcode::Rename2,
            from.0,
            rename.as_slice(),
            &format!("{}\0{new}", from.1),
        )
    }

    fn nodes(&self) -> usize {
        self.driver
            .transport
            .with(|fs: &mut Fs| fs.service.requests.session.tables().nodes.save().1.len())
    }
}

fn parse<T: ByteValued + Default>(bytes: &[u8]) -> T {
    let mut value = T::default();
    value
        .as_mut_slice()
        .copy_from_slice(&bytes[..size_of::<T>()]);
    value
}
