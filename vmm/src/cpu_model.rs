//! The names by which a guest's CPU features are chosen.

use std::fmt;
use std::str::FromStr;

/// The instructions that a guest is told of.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum CpuModel {
    /// The levels of the x86-64 psABI. Such a guest can move to any host that has its level.
    V2,
    V3,
    /// All that this host has.
    #[default]
    Host,
}

impl CpuModel {
    pub const NAMES: [&str; 3] = ["x86-64-v2", "x86-64-v3", "host"];
}

impl FromStr for CpuModel {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let mut all = Self::NAMES
            .into_iter()
            .zip([Self::V2, Self::V3, Self::Host]);
        all.find(|(known, _)| *known == name).ok_or(()).map(|m| m.1)
    }
}

impl fmt::Display for CpuModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize])
    }
}

/// A level of the psABI, and what every server of a generation has beyond it: AES, for one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum CpuGeneration {
    Westmere,
    Haswell,
    Zen,
    Zen3,
}

impl CpuGeneration {
    pub const ALL: &[Self] = &[Self::Westmere, Self::Haswell, Self::Zen, Self::Zen3];

    pub fn name(self) -> &'static str {
        ["westmere", "haswell", "zen", "zen3"][self as usize]
    }

    pub fn level(self) -> CpuModel {
        match self {
            Self::Westmere => CpuModel::V2,
            _ => CpuModel::V3,
        }
    }
}
