//! The `io.runxc.*` annotations. An image can set them, so each is one of a few words, a name or a size,
//! or means something to the guest alone.

use std::collections::BTreeMap;

use runxc_error::{Error, Result};
use runxc_protocol::Mount;
use runxc_vmm::{CpuGeneration, CpuModel, Dax};
use serde::{Deserialize, Serialize};

use crate::values::*;
use crate::{Settings, VmSize};

const KSM_SWITCH: &str = "/sys/kernel/mm/ksm/run";
const PREFIX: &str = "io.runxc.";

/// The choices that hold for a whole VM.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Boot {
    pub kernel: String,
    pub mode: String,
    abom: String,
    cpu: String,
}

impl Boot {
    pub fn cpu(&self) -> CpuModel {
        self.cpu.parse().unwrap_or_default()
    }

    pub fn generation(&self) -> Option<CpuGeneration> {
        CpuGeneration::ALL
            .iter()
            .copied()
            .find(|it| it.name() == self.cpu)
    }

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
    boot: Option<String>,
    dax: Option<String>,
    seccomp: Option<String>,
    cpu: Option<String>,
    max_cpus: Option<String>,
    max_memory: Option<String>,
    tenant: Option<String>,
    volume_writes: Option<String>,
    root: Option<String>,
    root_size: Option<String>,
    pub(crate) sysctls: Vec<(String, String)>,
}

impl Annotations {
    pub fn parse(all: &BTreeMap<String, String>, settings: &Settings) -> Result<Self> {
        let mut parsed = Self::default();
        for (key, value) in all.iter().filter(|(key, _)| key.starts_with(PREFIX)) {
            let invalid = |problem| Error::invalid(format!("annotation {key}"), problem);
            if !settings.allows_annotation(key) && is_annotation(key) {
                return Err(invalid(
                    "it is not among this host's allowed_annotations".into(),
                ));
            }
            if let Some(name) = sysctl_name(key) {
                parsed.sysctls.push((name.to_owned(), value.clone()));
                continue;
            }
            let (place, checked) = match key.as_str() {
                MODE => (&mut parsed.mode, one_of(value, &MODES)),
                ABOM => (&mut parsed.abom, one_of(value, &ABOM_CHOICES)),
                BOOT => (&mut parsed.boot, one_of(value, &BOOT_CHOICES)),
                DAX => (&mut parsed.dax, one_of(value, &["auto", "off"])),
                SECCOMP => (&mut parsed.seccomp, one_of(value, &SECCOMP_CHOICES)),
                VOLUME_WRITES => (
                    &mut parsed.volume_writes,
                    one_of(value, &["queued", "sync"]),
                ),
                ROOT => (&mut parsed.root, one_of(value, &["shared", "private"])),
                ROOT_SIZE => (
                    &mut parsed.root_size,
                    such_as(
                        value,
                        parse_size(value).is_some_and(|size| size > 0),
                        "512m",
                    ),
                ),
                CPU => (&mut parsed.cpu, crate::values::cpu_name(value)),
                MAX_CPUS => (
                    &mut parsed.max_cpus,
                    such_as(value, value.parse::<u8>().is_ok(), "4"),
                ),
                MAX_MEMORY => (
                    &mut parsed.max_memory,
                    such_as(value, parse_size(value).is_some(), "2g"),
                ),
                MERGE => (&mut parsed.tenant, Ok(value.clone())),
                KERNEL => (
                    &mut parsed.kernel,
                    check_kernel_name(value).map(|()| value.clone()),
                ),
                _ => {
                    return Err(invalid(format!(
                        "the known ones are {} and {SYSCTL}NAME",
                        ANNOTATIONS.join(", ")
                    )));
                }
            };
            *place = Some(checked.map_err(invalid)?);
        }
        // An image cannot take away a filter that the administrator wants.
        if settings.seccomp.as_deref() == Some("on") {
            parsed.seccomp.clone_from(&settings.seccomp);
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
            cpu: or(&self.cpu, settings.cpu.as_deref().unwrap_or("host")),
        }
    }

    /// A cold boot shares less with other VMs, so an image cannot overrule a setting that asks for it.
    pub fn wants_cold_boot(&self, settings: &Settings) -> bool {
        [&self.boot, &settings.boot]
            .iter()
            .any(|choice| choice.as_deref() == Some("cold"))
    }

    /// Whoever asks for a cold boot wants no pages in common with other VMs.
    pub fn dax(&self, settings: &Settings, is_restored: bool) -> Dax {
        match self.dax.as_deref() == Some("off") || self.wants_cold_boot(settings) {
            false => Dax::On,
            true if is_restored => Dax::NoNewFiles,
            true => Dax::Off,
        }
    }

    /// What a VM of this size may grow to, if it is to grow at all.
    pub fn ceiling(&self, size: VmSize) -> Result<Option<VmSize>> {
        let vcpus = self.max_cpus.as_deref().and_then(|text| text.parse().ok());
        let memory = self.max_memory.as_deref().and_then(parse_size);
        if vcpus.is_none() && memory.is_none() {
            return Ok(None);
        }
        let most = VmSize::at_most(
            vcpus.unwrap_or(size.vcpus.into()),
            memory.unwrap_or(size.capacity),
        );
        let below = |key| {
            Err(Error::invalid(
                format!("annotation {key}"),
                "it is below what the container starts with",
            ))
        };
        match (most.vcpus < size.vcpus, most.capacity < size.capacity) {
            (true, _) => below(MAX_CPUS),
            (_, true) => below(MAX_MEMORY),
            _ => Ok(Some(most)),
        }
    }

    /// A host has one pool of merged pages, so only one tenant may use it.
    pub fn wants_merging(&self, settings: &Settings) -> Result<bool> {
        if self.tenant.is_none() {
            return Ok(false);
        }
        if self.tenant != settings.merge_pages_for {
            let problem = "it does not name the tenant of this host's merge_pages_for";
            return Err(Error::invalid(format!("annotation {MERGE}"), problem));
        }
        if !std::fs::read(KSM_SWITCH).is_ok_and(|state| state.starts_with(b"1")) {
            log::warn!("no page is merged until {KSM_SWITCH} is 1");
        }
        Ok(true)
    }

    /// For a container that joins one.
    pub fn check_against(&self, vm: &Boot) -> Result<()> {
        let pairs = [
            (KERNEL, &self.kernel, &vm.kernel),
            (MODE, &self.mode, &vm.mode),
            (ABOM, &self.abom, &vm.abom),
            (CPU, &self.cpu, &vm.cpu),
        ];
        for (key, wanted, actual) in pairs {
            if let Some(wanted) = wanted.as_ref().filter(|wanted| *wanted != actual) {
                return Err(Error::refused(
                    format!("annotation {key}={wanted}"),
                    format!("the container's VM was started with {actual}"),
                ));
            }
        }
        Ok(())
    }

    /// The mount that keeps the root's changes in the VM, if they are to stay there.
    pub fn private_root(&self) -> Result<Option<Mount>> {
        let size = self.root_size.as_deref().and_then(parse_size);
        match (self.root.as_deref(), size) {
            (Some("private"), _) => Ok(Some(Mount::private_root(size))),
            (_, None) => Ok(None),
            _ => Err(Error::invalid(
                format!("annotation {ROOT_SIZE}"),
                format!("it needs {ROOT}=private"),
            )),
        }
    }

    pub fn wants_synchronous_volumes(&self) -> bool {
        self.volume_writes.as_deref() == Some("sync")
    }

    /// In ring 0 a filter is no boundary, and slows every call.
    pub fn wants_seccomp(&self, vm: &Boot) -> bool {
        vm.mode == "ring3" || self.seccomp.as_deref() == Some("on")
    }
}

fn such_as(value: &str, is_good: bool, example: &str) -> Result<String, String> {
    match is_good {
        true => Ok(value.to_owned()),
        false => Err(format!("{value:?} is not a value such as {example}")),
    }
}

#[test]
fn an_annotation_can_ask_for_the_seccomp_profile_but_not_overrule_the_setting() {
    let wants = |setting: &str, annotation: &str| {
        let text = format!("seccomp = {setting:?}");
        let settings = Settings::parse(text.as_bytes(), "f".as_ref()).unwrap();
        let all = [(SECCOMP.to_owned(), annotation.to_owned())].into();
        let options = Annotations::parse(&all, &settings).unwrap();
        options.wants_seccomp(&options.boot(&settings))
    };
    assert!(wants("on", "auto") && wants("auto", "on") && !wants("auto", "auto"));
}
