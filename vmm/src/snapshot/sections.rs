//! The state of a VM beside its memory, as named sections.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::layout::VIRTIO_DEVICES;
use crate::state::{Saved, StateError};

/// Format 1 has the board, the console, the vCPUs, and then at most this many devices.
const FORMAT_1_DEVICES: usize = 12;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Format {
    /// A list without names. The first release reads and writes only this.
    V1 = 1,
    #[default]
    V2 = 2,
}

#[derive(Debug, Serialize, Deserialize)]
struct Section {
    /// Whether a VMM that does not know the name must refuse the snapshot.
    is_required: bool,
    state: Saved,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sections(BTreeMap<String, Section>);

impl Sections {
    pub fn add(&mut self, name: impl Into<String>, state: Saved, is_required: bool) {
        self.0.insert(name.into(), Section { is_required, state });
    }

    pub fn take(&mut self, name: &str) -> Option<Saved> {
        self.0.remove(name).map(|section| section.state)
    }

    /// For what no VM is without.
    pub fn take_essential(&mut self, name: &str) -> Result<Saved, StateError> {
        self.take(name)
            .ok_or_else(|| StateError::Missing(name.into()))
    }

    /// Call this once every known section is taken.
    pub fn skip_rest(self) -> Result<(), StateError> {
        match self.0.into_iter().find(|(_, section)| section.is_required) {
            Some((name, _)) => Err(StateError::Unknown(name)),
            None => Ok(()),
        }
    }

    pub fn encode(mut self, format: Format, vcpus: usize) -> Result<Vec<u8>, StateError> {
        if format == Format::V2 {
            return encode(&self);
        }
        let list: Vec<_> = format_1_names(vcpus)
            .map_while(|name| self.take(&name))
            .collect();
        self.skip_rest().and_then(|()| encode(&list))
    }

    pub fn decode(bytes: &[u8], format: Format, vcpus: usize) -> Result<Self, StateError> {
        if format == Format::V2 {
            return decode(bytes);
        }
        let (mut sections, mut names) = (Self::default(), format_1_names(vcpus));
        for state in decode::<Vec<Saved>>(bytes)? {
            sections.add(names.next().ok_or(DAMAGED)?, state, true);
        }
        Ok(sections)
    }
}

pub fn vcpu_name(index: usize) -> String {
    format!("vcpu{index}")
}

fn format_1_names(vcpus: usize) -> impl Iterator<Item = String> {
    let first = ["board", "console"].map(String::from).into_iter();
    let devices = VIRTIO_DEVICES.into_iter().take(FORMAT_1_DEVICES);
    (first.chain((0..vcpus).map(vcpu_name))).chain(devices.map(String::from))
}

pub const DAMAGED: StateError = StateError::Damaged("the VM");

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>, StateError> {
    postcard::to_stdvec(value).map_err(|_| DAMAGED)
}

pub fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, StateError> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(DAMAGED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sections(extra: &[(&str, bool)]) -> Sections {
        let mut sections = Sections::default();
        let known = format_1_names(2).map(|name| (name, true));
        for (name, is_required) in known.chain(extra.iter().map(|&(name, is)| (name.into(), is))) {
            let (kind, version, payload) = (name.clone(), 1, Vec::new());
            sections.add(
                name,
                Saved {
                    kind,
                    version,
                    payload,
                },
                is_required,
            );
        }
        sections
    }

    #[test]
    fn each_format_gives_each_section_back_under_its_name() {
        for format in [Format::V1, Format::V2] {
            let bytes = sections(&[("later", false)]).encode(format, 2).unwrap();
            let mut read = Sections::decode(&bytes, format, 2).unwrap();
            for name in format_1_names(2) {
                assert_eq!(read.take_essential(&name).unwrap().kind, name);
            }
            assert_eq!(read.take("later").is_some(), format == Format::V2);
        }
    }

    #[test]
    fn format_1_cannot_drop_a_required_section() {
        let refusal = sections(&[("disk0", true)]).encode(Format::V1, 2);
        assert_eq!(refusal, Err(StateError::Unknown("disk0".into())));
    }

    #[test]
    fn fuzz_sections() {
        runxc_fuzz::run(2000, |rng| {
            let format = runxc_fuzz::pick(rng, &[Format::V1, Format::V2]);
            let mut bytes = sections(&[]).encode(format, 2).unwrap();
            runxc_fuzz::mutate(rng, &mut bytes);
            if let Ok(read) = Sections::decode(&bytes, format, 2) {
                let stored: usize = read.0.values().map(|s| s.state.payload.len()).sum();
                assert!(stored + read.0.len() <= bytes.len());
            }
        });
    }
}
