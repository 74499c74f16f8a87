//! What the guest may have but the host must not: device nodes, whiteouts and `trusted.*`
//! attributes. Each is kept in a `user.runxc.*` attribute, which means nothing to the host's kernel.
//! A device node is an empty regular file there.

use std::borrow::Cow;
use std::ffi::{CStr, CString};
use std::io;

use rustix::fs::inotify::ReadFlags as Kind;
use rustix::fs::{FileType, fgetxattr};
use virtiofsd::filesystem::{Entry, FileSystem};
use virtiofsd::fuse::Attr;

use super::Call;
use crate::virtio::fs::attributes::Sized;
use crate::virtio::fs::errno;
use crate::virtio::fs::host::{Descriptor, Host, Inode};

const PREFIX: &[u8] = b"user.runxc.";
const TRUSTED: &[u8] = b"trusted.";
/// `c` or `b`, the major number and the minor, as in `c 1 3`.
const DEVICE: &CStr = c"user.runxc.device";
/// On a directory, whose listing then cannot tell regular files from device nodes.
const HAS_DEVICES: &CStr = c"user.runxc.devices";
const KINDS: [(&str, u32); 2] = [("c", libc::S_IFCHR), ("b", libc::S_IFBLK)];

pub fn is_device(mode: u32) -> bool {
    KINDS.iter().any(|&(_, kind)| kind == mode & libc::S_IFMT)
}

/// The name that an attribute has on the host. None for those that only the server may use.
pub fn host_name(name: &CStr) -> Option<Cow<'_, CStr>> {
    match name.to_bytes() {
        own if own.starts_with(PREFIX) => None,
        trusted if trusted.starts_with(TRUSTED) => CString::new([PREFIX, trusted].concat())
            .ok()
            .map(Cow::Owned),
        _ => Some(name.into()),
    }
}

/// Turns the host's list of names into the guest's.
pub fn guest_names(names: &[u8], with_trusted: bool) -> Vec<u8> {
    let shown = |name| match <[u8]>::strip_prefix(name, PREFIX) {
        Some(own) => (with_trusted && own.starts_with(TRUSTED)).then_some(own),
        None => Some(name),
    };
    let each = names.split_inclusive(|&byte| byte == 0);
    each.filter_map(shown).flatten().copied().collect()
}

fn parse_device(text: &[u8]) -> Option<(u32, u32)> {
    let mut words = str::from_utf8(text).ok()?.split_ascii_whitespace();
    let letter = words.next()?;
    let (_, kind) = KINDS.iter().find(|(known, _)| *known == letter)?;
    let (major, minor) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    Some((*kind, libc::makedev(major, minor).try_into().ok()?))
}

impl Host {
    /// Of an empty regular file.
    pub(super) fn stands_for_device(&self, dir: &Inode, name: &CStr) -> bool {
        self.has_xattr_at(dir, name, DEVICE)
    }

    pub(super) fn show_device(&self, file: &Inode, attr: &mut Attr) {
        if file.kind == FileType::RegularFile
            && attr.size == 0
            && let Ok(Sized::Bytes(text)) = self.get_xattr(file, DEVICE, 32)
            && let Some((kind, number)) = parse_device(&text)
        {
            (attr.mode, attr.rdev) = (attr.mode & !libc::S_IFMT | kind, number);
        }
    }
}

/// Has the guest ask about each regular file of a listing, if any could be a device node.
pub fn hide_regular_types(dir: &Descriptor, mut entries: &mut [u8]) {
    const LENGTH: usize = 16;
    const TYPE: usize = 18;
    if fgetxattr(dir, HAS_DEVICES, &mut [0u8; 0]).is_err() {
        return;
    }
    while entries.len() > TYPE {
        if entries[TYPE] == libc::DT_REG {
            entries[TYPE] = libc::DT_UNKNOWN;
        }
        let len = u16::from_le_bytes([entries[LENGTH], entries[LENGTH + 1]]);
        entries = &mut entries[len.into()..];
    }
}

impl Call<'_, '_> {
    /// A device node is about to come into this directory.
    pub(super) fn expect_device_in(&mut self, dir: u64) -> io::Result<()> {
        let (inode, host) = (self.session.resolve(dir)?, &self.session.host);
        // A listing does not look for the mark on an untouched one.
        self.session.watches.touch(dir);
        if host.get_xattr(&inode, HAS_DEVICES, 0).is_ok() {
            return Ok(());
        }
        self.window.expect(dir, Kind::ATTRIB);
        match host.set_xattr(&inode, HAS_DEVICES, b"", 0) {
            // What mknod says of a file system that has no such nodes.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Err(errno(libc::EPERM)),
            result => result,
        }
    }

    pub(super) fn make_device(&mut self, name: &CStr, mode: u32, number: u32) -> io::Result<Entry> {
        let (dir, context, more) = (self.request.node, self.context(), self.groups());
        let (requests, session) = (&self.server.requests, self.session);
        self.expect_device_in(dir)?;
        // The host's kernel decides the mode, by the umask or by the directory's default ACL.
        let (regular, umask) = (mode & !libc::S_IFMT | libc::S_IFREG, self.request.umask);
        let make = || requests.mknod(context, dir, name, regular, 0, umask, more);
        let mut entry = self
            .window
            .change_names(&[(dir, Kind::CREATE, name)], make)?;
        let letter = if mode & libc::S_IFMT == libc::S_IFBLK {
            "b"
        } else {
            "c"
        };
        let (major, minor) = (libc::major(number.into()), libc::minor(number.into()));
        let finish = || {
            let (file, text) = (
                session.resolve(entry.inode)?,
                format!("{letter} {major} {minor}"),
            );
            // Setting an attribute takes the right to write.
            session.host.chmod(&file, entry.attr.mode | libc::S_IWUSR)?;
            session.host.set_xattr(&file, DEVICE, text.as_bytes(), 0)?;
            session.host.chmod(&file, entry.attr.mode)?;
            file.attr()
        };
        entry.attr = finish().inspect_err(|_| {
            // The first error says more.
            let _ = requests.unlink(context, dir, name);
            session.tables().nodes.forget(entry.inode, 1);
        })?;
        Ok(entry)
    }
}

#[test]
fn only_trusted_names_show_of_the_server_s_own() {
    let on_host = [c"trusted.a", c"user.b"].map(|name| host_name(name).unwrap());
    let names = [&on_host[0], DEVICE, &on_host[1]]
        .map(CStr::to_bytes_with_nul)
        .concat();
    assert_eq!(guest_names(&names, true), b"trusted.a\0user.b\0");
    assert_eq!(guest_names(&names, false), b"user.b\0");
    assert_eq!(host_name(DEVICE), None);
    assert_eq!(
        parse_device(b"b 259 70000\n"),
        Some((libc::S_IFBLK, 0x1111_0370))
    );
    assert_eq!(parse_device(b"c 4096 0"), None);
}
