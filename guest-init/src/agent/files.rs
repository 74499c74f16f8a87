//! Calls on files. The calling thread is in the container's mount namespace.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, chown, fchown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use runxc_protocol::agent::{Chunk, Event, FileAction};
use runxc_protocol::{MAX_CHUNK, receive, send};

use super::user::User;
use super::{Outcome, entries, refusal, unsupported, watch};

pub(super) fn carry_out(
    user: &User,
    path: &str,
    action: FileAction,
    connection: &mut File,
) -> Result<Outcome> {
    let path = &user.resolve(path);
    let name = || path.display().to_string();
    match action {
        FileAction::Stat => tell(path, user, connection)?,
        FileAction::List { depth } => {
            let listed = list(path, depth).with_context(name)?;
            tell_all(listed, user, connection)?;
        }
        FileAction::MakeDirectory => {
            let exists = || refusal(ErrorKind::AlreadyExists, format!("{} exists", name()));
            ensure!(!path.is_dir(), exists());
            make_directories(path, user)?;
            tell(path, user, connection)?;
        }
        FileAction::Move { to } => {
            let to = &user.resolve(&to);
            fs::symlink_metadata(path).with_context(name)?;
            make_parents(to, user)?;
            fs::rename(path, to).with_context(|| format!("move {path:?} to {to:?}"))?;
            tell(to, user, connection)?;
        }
        FileAction::Remove => remove(path).with_context(name)?,
        FileAction::Read => read(path, user, connection)?,
        FileAction::Write { metadata } => write(path, user, &metadata, connection)?,
        FileAction::Watch(options) => watch::stream(path, options, user, connection)?,
        FileAction::StartWatcher(options) => {
            return watch::keep(path, options, user, connection).map(|()| Outcome::Answered);
        }
        FileAction::TakeChanges { watcher } => watch::take(watcher, user, connection)?,
        FileAction::StopWatcher { watcher } => watch::stop(watcher)?,
        _ => return Err(unsupported()),
    }
    Ok(Outcome::Done)
}

fn tell(path: &Path, user: &User, connection: &mut File) -> Result<()> {
    let entry = entries::describe(path, &user.accounts)?;
    Ok(send(connection, &Event::Entry(entry))?)
}

fn list(top: &Path, depth: u32) -> io::Result<walkdir::WalkDir> {
    fs::read_dir(top)?;
    let walk = walkdir::WalkDir::new(top).sort_by_file_name();
    Ok(walk.min_depth(1).max_depth(depth.max(1) as usize))
}

/// What goes away meanwhile is left out.
fn tell_all(listed: walkdir::WalkDir, user: &User, connection: &mut File) -> Result<()> {
    let mut connection = io::BufWriter::with_capacity(MAX_CHUNK, connection);
    let found = listed.into_iter().flatten();
    for entry in found.flat_map(|file| entries::describe(file.path(), &user.accounts)) {
        send(&mut connection, &Event::Entry(entry))?;
    }
    Ok(connection.flush()?)
}

fn make_parents(path: &Path, user: &User) -> Result<()> {
    (path.parent()).map_or(Ok(()), |parent| make_directories(parent, user))
}

fn make_directories(path: &Path, user: &User) -> Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|dir| !dir.is_dir()));
    for dir in missing.into_iter().rev() {
        match DirBuilder::new().mode(0o755).create(dir) {
            Ok(()) => chown(dir, Some(user.account.uid), Some(user.account.gid)),
            // Another call has made it.
            Err(_) if dir.is_dir() => Ok(()),
            Err(_) if dir.exists() => Err(ErrorKind::NotADirectory.into()),
            failed => failed,
        }
        .with_context(|| dir.display().to_string())?;
    }
    Ok(())
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
}

/// A FIFO or a device could keep the thread for ever.
fn open_regular(path: &Path, options: &mut fs::OpenOptions) -> Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.with_context(|| path.display().to_string())?;
    let refused = || {
        refusal(
            ErrorKind::InvalidInput,
            format!("{path:?} is not a regular file"),
        )
    };
    ensure!(file.metadata()?.is_file(), refused());
    Ok(file)
}

fn read(path: &Path, user: &User, connection: &mut File) -> Result<()> {
    let file = open_regular(path, File::options().read(true))?;
    tell(path, user, connection)?;
    loop {
        let mut data = Vec::with_capacity(MAX_CHUNK);
        if (&file).take(MAX_CHUNK as u64).read_to_end(&mut data)? == 0 {
            return Ok(());
        }
        let (stream, data) = (0, data.into());
        send(connection, &Event::Output { stream, data })?;
    }
}

fn write(
    path: &Path,
    user: &User,
    metadata: &BTreeMap<String, String>,
    connection: &mut File,
) -> Result<()> {
    make_parents(path, user)?;
    let (is_new, mut options) = (!path.exists(), File::options());
    let options = options.write(true).create(true).truncate(true).mode(0o644);
    let mut file = open_regular(path, options)?;
    if is_new {
        fchown(&file, Some(user.account.uid), Some(user.account.gid))?;
    }
    let mut fill = || loop {
        match receive(connection)? {
            Chunk(data) if data.is_empty() => {
                return entries::replace_metadata(&file, path, metadata);
            }
            Chunk(data) => (file.write_all(&data)).with_context(|| path.display().to_string())?,
        }
    };
    // Half a file would pass for a whole one, and may be what fills the disk.
    fill().inspect_err(|_| drop(is_new.then(|| fs::remove_file(path))))?;
    tell(path, user, connection)
}
