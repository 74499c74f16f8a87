//! A place for many cgroups below the caller's own, so that its limits bound them all.
//!
//! On cgroup v2, a cgroup whose children have limits may hold no process itself. So the caller's
//! processes wait in a child for as long as any subtree is there.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use runxc_error::{Context, Result};

use super::{Cgroup, TOP, UNIFIED, dirs, is_v2, members_of, membership_in, write};

const WAITING_ROOM: &str = "runxc-host";
const PREFIX: &str = "runxc-clones-";
/// A process that forks while it is being moved leaves its child behind.
const ROUNDS: usize = 16;

pub struct Subtree(Cgroup);

impl Subtree {
    /// It is named after the calling process.
    pub fn make() -> Result<Self> {
        let name = format!("{PREFIX}{}", std::process::id());
        let what = "cannot find the cgroup hierarchies";
        let mut dirs = dirs(Path::new(&name)).context(what)?;
        if is_v2() {
            let home = home().context(what)?;
            let _turn = take_turn(&home)?;
            // The root of all cgroups is exempt, and has no such file.
            if home.join("cgroup.type").exists() {
                make_directory(&home.join(WAITING_ROOM))?;
                move_all(&home, &home.join(WAITING_ROOM))?;
            }
            make_directory(&home.join(&name))?;
            dirs.insert(UNIFIED.into(), home.join(&name));
        }
        Ok(Self(Cgroup { dirs, scope: None }))
    }

    /// It has yet to be created.
    pub fn child(&self, name: &str) -> Cgroup {
        let mut child = self.0.clone();
        (child.dirs.values_mut()).for_each(|dir| dir.push(name));
        child
    }

    /// Its children must have gone. The last to go leaves the caller's cgroup as it was found.
    pub fn remove(&self) -> Result<()> {
        let own = self.0.dirs.get(UNIFIED).filter(|_| is_v2());
        let Some(home) = own.and_then(|dir| dir.parent()) else {
            return self.0.remove();
        };
        let _turn = take_turn(home)?;
        self.0.remove()?;
        let (room, entries) = (home.join(WAITING_ROOM), fs::read_dir(home));
        let mut names = entries.into_iter().flatten().flatten();
        if !room.exists() || names.any(|e| e.path().is_dir() && e.path() != room) {
            return Ok(());
        }
        let control = home.join("cgroup.subtree_control");
        for name in (fs::read_to_string(&control).unwrap_or_default()).split_whitespace() {
            write(&control, &format!("-{name}"))?;
        }
        move_all(&room, home)?;
        fs::remove_dir(&room).context(format_args!("cannot remove {}", room.display()))
    }
}

/// The caller's cgroup, before any subtree moved it.
fn home() -> io::Result<PathBuf> {
    let membership = fs::read_to_string("/proc/self/cgroup")?;
    let own = membership_in(&membership, UNIFIED).ok_or(io::ErrorKind::NotFound)?;
    let mut home = Path::new(TOP).join(own.strip_prefix("/").unwrap_or(own));
    if home.ends_with(WAITING_ROOM) {
        home.pop();
    }
    Ok(home)
}

fn take_turn(home: &Path) -> Result<File> {
    let locked = File::open(home).and_then(|file| file.lock().map(|()| file));
    locked.context(format_args!("cannot lock {}", home.display()))
}

fn make_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).context(format_args!("cannot make {}", path.display()))
}

fn move_all(from: &Path, to: &Path) -> Result<()> {
    for _ in 0..ROUNDS {
        let members = members_of(from);
        if members.is_empty() {
            break;
        }
        for pid in members {
            match write(&to.join("cgroup.procs"), &pid.to_string()) {
                Err(error) if error.os_code() == Some(libc::ESRCH) => {}
                moved => moved?,
            }
        }
    }
    Ok(())
}
