//! Finds and executes the command. Errors are in runc's words, which decide between the exit
//! statuses 126 and 127.

use std::ffi::{CString, OsStr, c_char};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use runxc_protocol::Process;
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;

/// An image can put anything at /etc/passwd, an endless device included.
const MAX_PASSWD: u64 = 16 << 20;

pub struct Command {
    path: CString,
    args: Vec<CString>,
    environment: Vec<CString>,
}

/// The last value of each name, and `HOME` from /etc/passwd if that leaves it empty.
pub fn environment(process: &Process) -> Result<Vec<CString>> {
    let mut entries = last_of_each(process.env.iter().map(|entry| entry.as_slice()))?;
    let home;
    if value(entries.iter().copied(), b"HOME=").is_none_or(<[u8]>::is_empty) {
        let passwd = read_passwd().unwrap_or_default();
        home = [b"HOME=", home_of(process.uid, &passwd).unwrap_or(b"/")].concat();
        entries.retain(|entry| *entry != b"HOME=");
        entries.push(&home);
    }
    let entries = entries.into_iter().map(CString::new);
    entries
        .collect::<Result<_, _>>()
        .context("invalid environment variable")
}

fn last_of_each<'a>(entries: impl Iterator<Item = &'a [u8]>) -> Result<Vec<&'a [u8]>> {
    let mut kept = Vec::new();
    let mut places = std::collections::BTreeMap::new();
    for entry in entries {
        let name_len = entry.iter().position(|&b| b == b'=').unwrap_or(0);
        let shown = OsStr::from_bytes(entry);
        ensure!(name_len > 0, "invalid environment variable: {shown:?}");
        let place = *places.entry(&entry[..name_len]).or_insert(kept.len());
        match kept.get_mut(place) {
            Some(earlier) => *earlier = entry,
            None => kept.push(entry),
        }
    }
    Ok(kept)
}

fn value<'a>(mut entries: impl Iterator<Item = &'a [u8]>, prefix: &[u8]) -> Option<&'a [u8]> {
    entries.find_map(|entry| entry.strip_prefix(prefix))
}

fn read_passwd() -> io::Result<Vec<u8>> {
    let mut options = File::options();
    let file = options.read(true).custom_flags(libc::O_NONBLOCK);
    let mut text = Vec::new();
    file.open("/etc/passwd")?
        .take(MAX_PASSWD)
        .read_to_end(&mut text)?;
    Ok(text)
}

fn home_of(uid: u32, passwd: &[u8]) -> Option<&[u8]> {
    let uid = uid.to_string();
    passwd.split(|&b| b == b'\n').find_map(|line| {
        let mut fields = line.split(|&b| b == b':');
        (fields.nth(2)? == uid.as_bytes()).then(|| fields.nth(2))?
    })
}

impl Command {
    pub fn find(process: &Process, environment: Vec<CString>) -> Result<Self> {
        let name = OsStr::from_bytes(process.args.first().context("args must not be empty")?);
        let search = value(environment.iter().map(|e| e.as_bytes()), b"PATH=");
        let path =
            locate(name, search.unwrap_or_default()).with_context(|| format!("exec: {name:?}"))?;
        let args = process.args.iter().map(|arg| CString::new(arg.as_slice()));
        Ok(Self {
            path: CString::new(path.as_os_str().as_bytes())?,
            args: args.collect::<Result<_, _>>().context("invalid argument")?,
            environment,
        })
    }

    /// Returns only if it fails.
    pub fn execute(&self) -> anyhow::Error {
        let pointers = |strings: &[CString]| -> Vec<*const c_char> {
            let pointers = strings.iter().map(|string| string.as_ptr());
            pointers.chain([std::ptr::null()]).collect()
        };
        let (args, environment) = (pointers(&self.args), pointers(&self.environment));
        // SAFETY: both arrays end in null, and point to strings that outlive the call.
        unsafe { libc::execve(self.path.as_ptr(), args.as_ptr(), environment.as_ptr()) };
        anyhow::Error::from(io::Error::last_os_error())
            .context(format!("exec {}", self.path.to_string_lossy()))
    }
}

fn locate(name: &OsStr, search: &[u8]) -> Result<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return check_executable(Path::new(name)).map(|()| name.into());
    }
    let dirs = search.split(|&b| b == b':').filter(|_| !search.is_empty());
    dirs.map(|dir| Path::new(OsStr::from_bytes(dir)).join(name))
        .find(|path| check_executable(path).is_ok())
        .context("executable file not found in $PATH")
}

fn check_executable(path: &Path) -> Result<()> {
    let file = fs::metadata(path).with_context(|| format!("stat {}", path.display()))?;
    if !file.is_file() {
        return Err(Errno::ACCESS.into());
    }
    match accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS) {
        // A seccomp profile may deny the call; then execve decides.
        Ok(()) | Err(Errno::NOSYS | Errno::PERM) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::describe;

    #[test]
    fn the_last_value_of_a_name_counts() {
        let entries: [&[u8]; 4] = [b"A=1", b"B=", b"A=x=y", b"AB=2"];
        let expected: [&[u8]; 3] = [b"A=x=y", b"B=", b"AB=2"];
        assert_eq!(last_of_each(entries.into_iter()).unwrap(), expected);
        assert!(last_of_each([&b"A"[..]].into_iter()).is_err());
        assert!(last_of_each([&b"=1"[..]].into_iter()).is_err());
    }

    #[test]
    fn home_comes_from_the_first_line_with_the_uid() {
        let passwd = b"#\nroot:x:0:10::/root:/bin/sh\nweb:x:10:0::/srv:\nalso:x:10:0::/tmp:\n";
        assert_eq!(home_of(10, passwd), Some(&b"/srv"[..]));
        assert_eq!(home_of(1, passwd), None);
    }

    #[test]
    fn failures_use_the_words_that_engines_match() {
        let failure = |name: &str| describe(&locate(name.as_ref(), b"/bin").unwrap_err());
        assert_eq!(failure("no-such"), "executable file not found in $PATH");
        assert_eq!(failure("/nope"), "stat /nope: no such file or directory");
        assert_eq!(failure("/etc"), "permission denied");
        assert_eq!(failure("/etc/passwd"), "permission denied");
        let found = locate("sh".as_ref(), b"/nope:/bin").unwrap();
        assert_eq!(found, Path::new("/bin/sh"));
    }
}
