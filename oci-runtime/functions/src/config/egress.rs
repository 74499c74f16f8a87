//! Where a sandbox may connect, as the file and the API write it.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Egress {
    Off,
    /// Every public address.
    Open,
    Only(Vec<Destination>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Destination {
    Network(Ipv4Net),
    /// In lower case. One that starts with `*.` stands for all below it.
    Domain(String),
}

impl TryFrom<toml::Value> for Egress {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value.as_str() {
            Some("off") => Ok(Self::Off),
            Some("open") => Ok(Self::Open),
            _ if value.is_array() => (value.try_into().map(Self::Only))
                .map_err(|error: toml::de::Error| error.message().to_owned()),
            _ => Err(r#"`egress` is "off", "open" or a list of domains and CIDRs"#.into()),
        }
    }
}

impl TryFrom<String> for Destination {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let single = |_| text.parse::<Ipv4Addr>().map(Ipv4Net::from);
        if let Ok(network) = text.parse().or_else(single) {
            return Ok(Self::Network(network));
        }
        let (stars, name) = text.split_at(if text.starts_with("*.") { 2 } else { 0 });
        let refusal = || format!("{text:?} is not a domain, an IPv4 address or a CIDR");
        let name = Self::domain(name).ok_or_else(refusal)?;
        Ok(Self::Domain(format!("{stars}{name}")))
    }
}

impl From<Destination> for String {
    fn from(destination: Destination) -> Self {
        match destination {
            Destination::Network(network) => network.to_string(),
            Destination::Domain(name) => name,
        }
    }
}

impl Destination {
    /// The name as it is compared, if it is one. A last label of digits makes it an address.
    pub fn domain(name: &str) -> Option<String> {
        let name = name.strip_suffix('.').unwrap_or(name);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        let is_label = |label: &str| !label.is_empty() && label.chars().all(is_plain);
        let is_number = name.rsplit('.').next()?.parse::<u32>().is_ok();
        let is_name = name.len() <= 253 && name.split('.').all(is_label) && !is_number;
        is_name.then(|| name.to_ascii_lowercase())
    }

    /// Without an address, only a network that has them all matches.
    pub fn matches(&self, address: Option<Ipv4Addr>, name: Option<&str>) -> bool {
        match self {
            Self::Network(net) => address.map_or(net.prefix_len() == 0, |it| net.contains(&it)),
            Self::Domain(own) => name.is_some_and(|name| match own.strip_prefix('*') {
                Some(suffix) => name.ends_with(suffix),
                None => name == own,
            }),
        }
    }
}
