//! The user for whom a call is made, and the directory from which its paths start.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Result;
use runxc_protocol::{Account, Accounts};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::refusal;
use crate::container::Container;

pub struct User {
    pub account: Account,
    pub accounts: Accounts,
    pub directory: PathBuf,
    root: OwnedFd,
}

impl User {
    /// Without a name, it is the user of the container's first process.
    pub fn find(container: &Container, name: Option<&str>) -> Result<Self> {
        let (root, first) = (container.root()?, container.first_process());
        let read = |path: &str| open(&root, path.as_ref(), OFlags::NONBLOCK).ok();
        let accounts = Accounts::read(|path| read(path).map(File::from));
        let name = name.map_or_else(|| format!("{}:{}", first.uid, first.gid), str::to_owned);
        let unknown = || {
            refusal(
                ErrorKind::InvalidInput,
                format!("there is no user {name:?}"),
            )
        };
        let account = accounts.find(&name).ok_or_else(unknown)?;
        let mut user = Self {
            directory: String::from_utf8_lossy(&first.cwd).as_ref().into(),
            account,
            accounts,
            root,
        };
        if user.directory == Path::new("/") && user.sees(user.account.home.as_ref()) {
            user.directory = user.account.home.clone().into();
        }
        Ok(user)
    }

    /// Whether the container has a file there.
    pub fn sees(&self, path: &Path) -> bool {
        open(&self.root, path, OFlags::PATH).is_ok()
    }

    /// `~` is the user's home.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let whole = match Path::new(path).strip_prefix("~") {
            Ok(rest) => Path::new(&self.account.home).join(rest),
            Err(_) => self.directory.join(path),
        };
        whole.components().collect()
    }
}

fn open(root: &OwnedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)
}
