//! The administrator's defaults, from one optional file.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use runxc_error::{Error, Result};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use crate::json;
use crate::values::{
    ABOM_CHOICES, ANNOTATIONS, BOOT_CHOICES, MAX_VCPUS, MODES, SECCOMP_CHOICES, check_kernel_name,
    one_of, parse_size, sysctl_name,
};

const DEFAULT_PATH: &str = "/etc/runxc/config.toml";
const VERSION: i64 = 1;
const MIN_MEMORY_MIB: u64 = 8;
const DEFAULT_TEMPLATE_LIMIT: u64 = 256 << 20;

/// What applies to a container that does not ask for anything else.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "version")]
    pub(crate) version: (),
    #[serde(deserialize_with = "memory")]
    pub(crate) memory: Option<u64>,
    #[serde(deserialize_with = "vcpus")]
    pub(crate) vcpus: Option<u64>,
    #[serde(deserialize_with = "mode")]
    pub(crate) mode: Option<String>,
    #[serde(deserialize_with = "abom")]
    pub(crate) abom: Option<String>,
    #[serde(deserialize_with = "kernel")]
    pub(crate) kernel: Option<String>,
    #[serde(deserialize_with = "cpu")]
    pub(crate) cpu: Option<String>,
    pub(crate) merge_pages_for: Option<String>,
    #[serde(deserialize_with = "absolute_path")]
    pub(crate) kernel_folder: Option<PathBuf>,
    #[serde(deserialize_with = "annotations")]
    pub(crate) allowed_annotations: Option<Vec<String>>,
    #[serde(deserialize_with = "boot")]
    pub(crate) boot: Option<String>,
    #[serde(deserialize_with = "seccomp")]
    pub(crate) seccomp: Option<String>,
    #[serde(deserialize_with = "absolute_path")]
    pub(crate) template_dir: Option<PathBuf>,
    #[serde(deserialize_with = "size")]
    pub(crate) template_limit: Option<u64>,
}

impl Settings {
    pub(crate) fn allows_annotation(&self, key: &String) -> bool {
        (self.allowed_annotations.as_ref()).is_none_or(|allowed| allowed.contains(key))
    }

    /// Reads the file that `RUNXC_CONFIG` names, or else /etc/runxc/config.toml if there is one.
    pub fn load() -> Result<Self> {
        let named = std::env::var_os("RUNXC_CONFIG").filter(|path| !path.is_empty());
        let path = named.as_ref().map_or(Path::new(DEFAULT_PATH), Path::new);
        match json::read(path) {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => match named {
                // Podman would take the usual words to mean that the container's command is missing.
                Some(_) => Err(Error::invalid(
                    "RUNXC_CONFIG",
                    format!("{} is missing", path.display()),
                )),
                None => Ok(Self::default()),
            },
            text => Self::parse(&text?, path),
        }
    }

    pub(crate) fn parse(bytes: &[u8], path: &Path) -> Result<Self> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let invalid = |offset: usize, problem: &str| {
            let line = 1 + bytes
                .iter()
                .take(offset)
                .filter(|&&byte| byte == b'\n')
                .count();
            Error::invalid(format!("{}, line {line}", path.display()), problem)
        };
        let text = str::from_utf8(bytes)
            .map_err(|error| invalid(error.valid_up_to(), "it is not UTF-8"))?;
        toml::from_str(text)
            .map_err(|error| invalid(error.span().map_or(0, |span| span.start), error.message()))
    }

    /// The only directory of built kernels, if the administrator has chosen one.
    pub fn kernel_dir(&self) -> Option<&Path> {
        self.kernel_folder.as_deref()
    }

    /// Where the machine's root keeps boot templates, if the administrator has chosen a place.
    pub fn template_dir(&self) -> Option<&Path> {
        self.template_dir.as_deref()
    }

    /// How many bytes one user's boot templates may take together.
    pub fn template_limit(&self) -> u64 {
        self.template_limit.unwrap_or(DEFAULT_TEMPLATE_LIMIT)
    }

    /// The name of the kernel for containers that name none.
    pub fn kernel(&self) -> &str {
        self.kernel.as_deref().unwrap_or("default")
    }
}

/// A check that fails here has its line reported.
fn checked<'de, D: Deserializer<'de>, Raw: Deserialize<'de>, T>(
    source: D,
    check: impl FnOnce(Raw) -> Result<T, String>,
) -> Result<Option<T>, D::Error> {
    check(Raw::deserialize(source)?)
        .map(Some)
        .map_err(D::Error::custom)
}

fn version<'de, D: Deserializer<'de>>(source: D) -> Result<(), D::Error> {
    let check = |found: i64| match found {
        VERSION => Ok(()),
        _ => Err(format!("this runxc reads version {VERSION}, not {found}")),
    };
    checked(source, check).map(drop)
}

fn memory<'de, D: Deserializer<'de>>(source: D) -> Result<Option<u64>, D::Error> {
    checked(source, |text: String| {
        let size = parse_size(&text).filter(|size| size >> 20 >= MIN_MEMORY_MIB);
        size.ok_or(format!(
            "memory is a size of at least \"{MIN_MEMORY_MIB}m\", unlike {text:?}"
        ))
    })
}

fn size<'de, D: Deserializer<'de>>(source: D) -> Result<Option<u64>, D::Error> {
    checked(source, |text: String| {
        parse_size(&text).ok_or(format!("{text:?} is not a size such as \"256m\""))
    })
}

fn boot<'de, D: Deserializer<'de>>(source: D) -> Result<Option<String>, D::Error> {
    checked(source, |word: String| one_of(&word, &BOOT_CHOICES))
}

fn seccomp<'de, D: Deserializer<'de>>(source: D) -> Result<Option<String>, D::Error> {
    checked(source, |word: String| one_of(&word, &SECCOMP_CHOICES))
}

fn vcpus<'de, D: Deserializer<'de>>(source: D) -> Result<Option<u64>, D::Error> {
    checked(source, |count: i64| match u64::try_from(count) {
        Ok(count @ 1..=MAX_VCPUS) => Ok(count),
        _ => Err(format!("vcpus is from 1 to {MAX_VCPUS}, not {count}")),
    })
}

fn mode<'de, D: Deserializer<'de>>(source: D) -> Result<Option<String>, D::Error> {
    checked(source, |word: String| one_of(&word, &MODES))
}

fn abom<'de, D: Deserializer<'de>>(source: D) -> Result<Option<String>, D::Error> {
    checked(source, |word: String| one_of(&word, &ABOM_CHOICES))
}

fn cpu<'de, D: Deserializer<'de>>(source: D) -> Result<Option<String>, D::Error> {
    checked(source, |word: String| crate::values::cpu_name(&word))
}

fn kernel<'de, D: Deserializer<'de>>(source: D) -> Result<Option<String>, D::Error> {
    checked(source, |name: String| {
        check_kernel_name(&name).map(|()| name)
    })
}

fn absolute_path<'de, D: Deserializer<'de>>(source: D) -> Result<Option<PathBuf>, D::Error> {
    checked(source, |path: PathBuf| match path.is_absolute() {
        true => Ok(path),
        false => Err(format!("{path:?} is not an absolute path")),
    })
}

fn annotations<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Vec<String>>, D::Error> {
    checked(source, |keys: Vec<String>| {
        let check = |key: String| match sysctl_name(&key) {
            Some(_) => Ok(key),
            None => one_of(&key, &ANNOTATIONS),
        };
        keys.into_iter().map(check).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: &str = "version = 1\nmemory = \"1.5g\"\nvcpus = 2\nmode = \"ring3\"\nabom = \"off\"\n\
        kernel = \"ipvs\"\nkernel_folder = \"/k\"\nallowed_annotations = [\"io.runxc.abom\"]\n";

    fn parse(text: impl AsRef<[u8]>) -> Result<Settings> {
        Settings::parse(text.as_ref(), Path::new("f"))
    }

    #[test]
    fn line_ends_and_a_byte_order_mark_make_no_difference() {
        let settings = parse(WHOLE).unwrap();
        assert_eq!(
            (settings.memory, settings.vcpus, settings.kernel()),
            (Some(3 << 29), Some(2), "ipvs")
        );
        let from_windows = format!("\u{feff}{}", WHOLE.replace('\n', "\r\n"));
        assert_eq!(parse(from_windows).unwrap(), settings);
        assert_eq!(parse("").unwrap(), Settings::default());
    }

    #[test]
    fn each_error_has_its_line_and_cause() {
        let cases: [(&[u8], &str); 17] = [
            (b"seccomp = \"off\"", "none of auto, on"),
            (b"boot = \"warm\"", "none of auto, cold"),
            (b"template_dir = \"t\"", "absolute"),
            (b"template_limit = \"much\"", "not a size"),
            (b"memroy = 1", "memroy"),
            (b"[vm]", "`vm`"),
            (b"version = 2", "not 2"),
            (b"memory = \"512\"", "at least"),
            (b"memory = 512", "expected a string"),
            (b"vcpus = 0", "not 0"),
            (b"vcpus = 65", "not 65"),
            (b"mode = \"ring1\"", "none of ring0, ring3"),
            (b"kernel = \"../x\"", "not the name"),
            (b"kernel_folder = \"k\"", "absolute"),
            (b"allowed_annotations = [\"mode\"]", "io.runxc.mode"),
            (b"abom = \"off\"", "duplicate"),
            (b"# \xff", "UTF-8"),
        ];
        for (line, cause) in cases {
            let text = [b"# comment\r\nabom = \"on\"\r\n", line, b"\r\n"].concat();
            let error = parse(text).unwrap_err().to_string();
            assert!(
                error.contains("f, line 3: ") && error.contains(cause),
                "{error}"
            );
        }
    }

    #[test]
    fn sizes_have_binary_units() {
        for (text, bytes) in [
            ("7", 7),
            ("64m", 64 << 20),
            ("1.5GiB", 3 << 29),
            ("2 KB", 2048),
        ] {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        for text in ["", "m", "-2", "1x", "inf"] {
            assert_eq!(parse_size(text), None, "{text}");
        }
    }

    #[test]
    fn fuzz_settings() {
        runxc_fuzz::run(3000, |rng| {
            if let Err(error) = parse(runxc_fuzz::mutate_text(rng, WHOLE)) {
                assert!(error.to_string().contains("f, line "), "{error}");
            }
        });
    }
}
