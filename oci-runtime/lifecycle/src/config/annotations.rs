//! The `io.runxc.*` annotations. An image can set them, so each is one of a few words, or a name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const PREFIX: &str = "io.runxc.";
const ABOM: &str = "io.runxc.abom";
const KERNEL: &str = "io.runxc.kernel";
const MODE: &str = "io.runxc.mode";
const SECCOMP: &str = "io.runxc.seccomp";

/// Every annotation that runxc accepts under its prefix.
pub const ANNOTATIONS: [&str; 4] = [ABOM, KERNEL, MODE, SECCOMP];

/// The choices that hold for a whole VM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Boot {
    pub kernel: String,
    mode: String,
    abom: String,
}

impl Boot {
    pub fn command_line(&self) -> String {
        format!("xlibos.mode={} xlibos.abom={}", self.mode, self.abom)
    }
}

/// What a container asked for.
#[derive(Debug, Default)]
pub struct Annotations {
    kernel: Option<String>,
    mode: Option<String>,
    abom: Option<String>,
    seccomp: Option<String>,
}

impl Annotations {
    pub fn parse(all: &BTreeMap<String, String>) -> Result<Self> {
        let mut parsed = Self::default();
        for (key, value) in all.iter().filter(|(key, _)| key.starts_with(PREFIX)) {
            let invalid = |problem| Error::invalid(format!("annotation {key}"), problem);
            let one_of = |words: &[&str]| match words.contains(&value.as_str()) {
                true => Ok(Some(value.clone())),
                false => Err(invalid(format!(
                    "{value:?} is none of {}",
                    words.join(", ")
                ))),
            };
            match key.as_str() {
                MODE => parsed.mode = one_of(&["ring0", "ring3"])?,
                ABOM => parsed.abom = one_of(&["on", "off", "eager"])?,
                SECCOMP => parsed.seccomp = one_of(&["auto", "on"])?,
                KERNEL if is_name(value) => parsed.kernel = Some(value.clone()),
                KERNEL => return Err(invalid(format!("{value:?} is not the name of a kernel"))),
                _ => {
                    return Err(invalid(format!(
                        "the known ones are {}",
                        ANNOTATIONS.join(", ")
                    )));
                }
            }
        }
        Ok(parsed)
    }

    /// For a container that starts a VM.
    pub fn boot(&self) -> Boot {
        let or = |value: &Option<String>, default| value.as_deref().unwrap_or(default).to_owned();
        Boot {
            kernel: or(&self.kernel, "default"),
            mode: or(&self.mode, "ring0"),
            abom: or(&self.abom, "on"),
        }
    }

    /// For a container that joins one.
    pub fn check_against(&self, vm: &Boot) -> Result<()> {
        let pairs = [
            (KERNEL, &self.kernel, &vm.kernel),
            (MODE, &self.mode, &vm.mode),
            (ABOM, &self.abom, &vm.abom),
        ];
        for (key, wanted, actual) in pairs {
            if let Some(wanted) = wanted.as_ref().filter(|wanted| *wanted != actual) {
                return Err(Error::refused(
                    format!("annotation {key}={wanted}"),
                    format!("the container joins a VM that was started with {actual}"),
                ));
            }
        }
        Ok(())
    }

    /// In ring 0 a filter is no boundary, and slows every call.
    pub fn wants_seccomp(&self, vm: &Boot) -> bool {
        vm.mode == "ring3" || self.seccomp.as_deref() == Some("on")
    }
}

fn is_name(text: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    (1..=64).contains(&text.len()) && !text.starts_with('.') && text.chars().all(allowed)
}
