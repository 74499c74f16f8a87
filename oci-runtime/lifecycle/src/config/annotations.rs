//! The `io.runxc.*` annotations. An image can set them, so each is one of a few words, or a name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Settings;
use crate::error::{Error, Result};

const PREFIX: &str = "io.runxc.";
const ABOM: &str = "io.runxc.abom";
const KERNEL: &str = "io.runxc.kernel";
const MODE: &str = "io.runxc.mode";
const SECCOMP: &str = "io.runxc.seccomp";

/// Every annotation that runxc accepts under its prefix.
pub const ANNOTATIONS: [&str; 4] = [ABOM, KERNEL, MODE, SECCOMP];
pub const MODES: [&str; 2] = ["ring0", "ring3"];
pub const ABOM_CHOICES: [&str; 3] = ["on", "off", "eager"];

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
    pub fn parse(all: &BTreeMap<String, String>, settings: &Settings) -> Result<Self> {
        let mut parsed = Self::default();
        for (key, value) in all.iter().filter(|(key, _)| key.starts_with(PREFIX)) {
            let invalid = |problem| Error::invalid(format!("annotation {key}"), problem);
            let (place, checked) = match key.as_str() {
                MODE => (&mut parsed.mode, one_of(value, &MODES)),
                ABOM => (&mut parsed.abom, one_of(value, &ABOM_CHOICES)),
                SECCOMP => (&mut parsed.seccomp, one_of(value, &["auto", "on"])),
                KERNEL => (
                    &mut parsed.kernel,
                    check_kernel_name(value).map(|()| value.clone()),
                ),
                _ => {
                    return Err(invalid(format!(
                        "the known ones are {}",
                        ANNOTATIONS.join(", ")
                    )));
                }
            };
            *place = Some(checked.map_err(invalid)?);
            if settings
                .allowed_annotations
                .as_ref()
                .is_some_and(|allowed| !allowed.contains(key))
            {
                return Err(invalid(
                    "it is not among this host's allowed_annotations".into(),
                ));
            }
        }
        Ok(parsed)
    }

    /// For a container that starts a VM.
    pub fn boot(&self, settings: &Settings) -> Boot {
        let or = |value: &Option<String>, default| value.as_deref().unwrap_or(default).to_owned();
        Boot {
            kernel: or(&self.kernel, settings.kernel()),
            mode: or(&self.mode, settings.mode.as_deref().unwrap_or("ring0")),
            abom: or(&self.abom, settings.abom.as_deref().unwrap_or("on")),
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

pub fn one_of(value: &str, words: &[&str]) -> Result<String, String> {
    match words.contains(&value) {
        true => Ok(value.to_owned()),
        false => Err(format!("{value:?} is none of {}", words.join(", "))),
    }
}

pub fn check_kernel_name(text: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if (1..=64).contains(&text.len()) && !text.starts_with('.') && text.chars().all(allowed) {
        return Ok(());
    }
    Err(format!(
        "{text:?} is not the name of a kernel, which has 1 to 64 letters, digits and `._-`, and no dot first"
    ))
}
