//! The options of a mount in config.json.

use libc::{
    MOUNT_ATTR__ATIME, MOUNT_ATTR_NOATIME, MOUNT_ATTR_NODEV, MOUNT_ATTR_NODIRATIME,
    MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_NOSYMFOLLOW, MOUNT_ATTR_RDONLY,
    MOUNT_ATTR_RELATIME, MOUNT_ATTR_STRICTATIME,
};
use rustix::mount::{MountFlags, MountPropagationFlags};

/// The word that sets a flag, the one that clears it, and its bits for mount_setattr(2) and mount(2).
const FLAGS: &[(&str, &str, u64, u64)] = &[
    ("ro", "rw", MOUNT_ATTR_RDONLY, libc::MS_RDONLY),
    ("nosuid", "suid", MOUNT_ATTR_NOSUID, libc::MS_NOSUID),
    ("nodev", "dev", MOUNT_ATTR_NODEV, libc::MS_NODEV),
    ("noexec", "exec", MOUNT_ATTR_NOEXEC, libc::MS_NOEXEC),
    (
        "nodiratime",
        "diratime",
        MOUNT_ATTR_NODIRATIME,
        libc::MS_NODIRATIME,
    ),
    (
        "nosymfollow",
        "symfollow",
        MOUNT_ATTR_NOSYMFOLLOW,
        libc::MS_NOSYMFOLLOW,
    ),
    ("noatime", "atime", MOUNT_ATTR_NOATIME, libc::MS_NOATIME),
    (
        "relatime",
        "norelatime",
        MOUNT_ATTR_RELATIME,
        libc::MS_RELATIME,
    ),
    (
        "strictatime",
        "nostrictatime",
        MOUNT_ATTR_STRICTATIME,
        libc::MS_STRICTATIME,
    ),
    ("sync", "async", 0, libc::MS_SYNCHRONOUS),
    ("dirsync", "nodirsync", 0, libc::MS_DIRSYNC),
    ("lazytime", "nolazytime", 0, libc::MS_LAZYTIME),
    ("iversion", "noiversion", 0, libc::MS_I_VERSION),
    ("mand", "nomand", 0, libc::MS_MANDLOCK),
    ("silent", "loud", 0, libc::MS_SILENT),
];

/// Words that the host has acted on, or that change nothing.
const IGNORED: &[&str] = &[
    "bind",
    "rbind",
    "defaults",
    "idmap",
    "ridmap",
    "notmpcopyup",
];

/// The guest has no SELinux.
const LABELS: &[&str] = &["context=", "fscontext=", "defcontext=", "rootcontext="];

#[derive(Debug, Default, PartialEq)]
pub struct Options {
    flags: u64,
    /// `MOUNT_ATTR_*` for the mount itself.
    pub attributes: Attributes,
    /// `MOUNT_ATTR_*` for the mount and all below it.
    pub recursive: Attributes,
    pub propagation: Vec<MountPropagationFlags>,
    pub copy_up: bool,
    /// For the file system.
    pub data: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Attributes {
    pub set: u64,
    pub clear: u64,
}

impl Attributes {
    pub const READ_ONLY: Self = Self {
        set: MOUNT_ATTR_RDONLY,
        clear: 0,
    };

    fn change(&mut self, bits: u64, on: bool) {
        // Access times are one field, not flags.
        let is_atime = bits & MOUNT_ATTR__ATIME != 0;
        let field = if is_atime { MOUNT_ATTR__ATIME } else { bits };
        self.clear |= field;
        self.set = self.set & !field | if on { bits } else { 0 };
    }
}

impl Options {
    pub fn parse(words: &[String]) -> Self {
        let mut options = Self::default();
        for word in words.iter().map(String::as_str) {
            if let Some((attribute, flag, on)) = find_flag(word) {
                options.attributes.change(attribute, on);
                options.flags = options.flags & !flag | if on { flag } else { 0 };
            } else if let Some((attribute, _, on)) = word.strip_prefix('r').and_then(find_flag) {
                options.recursive.change(attribute, on);
            } else if let Some(flags) = propagation(word) {
                options.propagation.push(flags);
            } else if word == "tmpcopyup" {
                options.copy_up = true;
            } else if !IGNORED.contains(&word) && !LABELS.iter().any(|l| word.starts_with(l)) {
                options.data.push(word.to_owned());
            }
        }
        options
    }

    pub fn flags(&self) -> MountFlags {
        MountFlags::from_bits_retain(self.flags as u32)
    }
}

fn find_flag(word: &str) -> Option<(u64, u64, bool)> {
    let found = FLAGS.iter().find(|flag| word == flag.0 || word == flag.1);
    found.map(|&(sets, _, attribute, flag)| (attribute, flag, word == sets))
}

pub fn propagation(word: &str) -> Option<MountPropagationFlags> {
    let flags = match word.strip_prefix('r').unwrap_or(word) {
        "private" => MountPropagationFlags::PRIVATE,
        "shared" => MountPropagationFlags::SHARED,
        "slave" => MountPropagationFlags::DOWNSTREAM,
        "unbindable" => MountPropagationFlags::UNBINDABLE,
        _ => return None,
    };
    Some(match word.starts_with('r') {
        true => flags | MountPropagationFlags::REC,
        false => flags,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(words: &str) -> Options {
        Options::parse(&words.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn words_are_sorted_by_kind() {
        let options = parse("rbind nosuid rro rprivate tmpcopyup size=1m context=x mode=755");
        assert_eq!(options.flags(), MountFlags::NOSUID);
        assert_eq!(options.attributes.set, MOUNT_ATTR_NOSUID);
        assert_eq!(options.recursive.set, MOUNT_ATTR_RDONLY);
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        assert_eq!(options.propagation, [private]);
        assert!(options.copy_up);
        assert_eq!(options.data, ["size=1m", "mode=755"]);
    }

    #[test]
    fn the_last_word_wins() {
        let options = parse("ro noatime rw strictatime");
        assert!(!options.flags().contains(MountFlags::RDONLY));
        assert_eq!(options.attributes.set, MOUNT_ATTR_STRICTATIME);
    }
}
