//! Decides where a sandbox may connect.

use std::collections::VecDeque;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::config::{Destination, Egress};

const MAX_LEARNED: usize = 1024;

const fn net(octets: [u8; 4], len: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::from_octets(octets), len)
}

/// No rule opens these: this host, loopback, link-local, multicast and above, and the metadata
/// services of Alibaba Cloud and Azure, which are not link-local.
const FORBIDDEN: [Ipv4Net; 6] = [
    net([0, 0, 0, 0], 8),
    net([127, 0, 0, 0], 8),
    net([169, 254, 0, 0], 16),
    net([224, 0, 0, 0], 3),
    net([100, 100, 100, 200], 32),
    net([168, 63, 129, 16], 32),
];
const PRIVATE: [Ipv4Net; 6] = [
    net([10, 0, 0, 0], 8),
    net([100, 64, 0, 0], 10),
    net([172, 16, 0, 0], 12),
    net([192, 0, 0, 0], 24),
    net([192, 168, 0, 0], 16),
    net([198, 18, 0, 0], 15),
];

#[derive(Clone)]
pub struct Policy {
    /// The template's. No client can go beyond it.
    pub ceiling: Option<Egress>,
    pub rules: Rules,
}

/// What the client has asked for.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Rules {
    pub allows_internet: Option<bool>,
    /// These win over `denied`.
    pub allowed: Vec<Destination>,
    pub denied: Vec<Destination>,
}

/// The addresses that the host has given the guest for names, the latest last.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Learned(VecDeque<(String, Ipv4Addr)>);

impl Policy {
    fn allows_the_rest(&self) -> bool {
        (self.rules.allows_internet)
            .unwrap_or(self.rules.allowed.is_empty() && self.ceiling.is_some())
    }

    pub fn is_off(&self) -> bool {
        self.ceiling == Some(Egress::Off)
            || self.rules.allowed.is_empty() && !self.allows_the_rest()
    }

    /// Without an address, it says whether the name may be looked up.
    pub fn allows(&self, address: Option<Ipv4Addr>, name: Option<&str>) -> bool {
        let is_in =
            |nets: &[Ipv4Net]| address.is_some_and(|it| nets.iter().any(|net| net.contains(&it)));
        let has = |list: &[Destination]| list.iter().any(|it| it.matches(address, name));
        let is_wanted =
            has(&self.rules.allowed) || self.allows_the_rest() && !has(&self.rules.denied);
        let is_public = !is_in(&PRIVATE);
        let is_permitted = match &self.ceiling {
            Some(Egress::Off) => false,
            None | Some(Egress::Open) => is_public,
            Some(Egress::Only(list)) => {
                (list.iter()).any(|it| it.matches(address, name) && (is_public || is_specific(it)))
            }
        };
        is_wanted && is_permitted && !is_in(&FORBIDDEN)
    }
}

/// Whoever owns a name below a wildcard could point it at a private address.
fn is_specific(destination: &Destination) -> bool {
    match destination {
        Destination::Network(net) => net.prefix_len() > 0,
        Destination::Domain(name) => !name.starts_with('*'),
    }
}

impl Learned {
    pub fn add(&mut self, name: &str, address: Ipv4Addr) {
        self.0
            .retain(|old| (old.0.as_str(), old.1) != (name, address));
        self.0
            .drain(..(self.0.len() + 1).saturating_sub(MAX_LEARNED));
        self.0.push_back((name.into(), address));
    }

    pub fn names_of(&self, address: Ipv4Addr) -> impl Iterator<Item = &str> {
        (self.0.iter().filter(move |it| it.1 == address)).map(|it| it.0.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(text: &str) -> Vec<Destination> {
        text.split_whitespace()
            .map(|it| it.to_owned().try_into().unwrap())
            .collect()
    }

    fn allows(ceiling: &str, asked: (Option<bool>, &str, &str), to: &str) -> bool {
        let ceiling = match ceiling {
            "" => None,
            "off" => Some(Egress::Off),
            "open" => Some(Egress::Open),
            _ => Some(Egress::Only(list(ceiling))),
        };
        let rules = Rules {
            allows_internet: asked.0,
            allowed: list(asked.1),
            denied: list(asked.2),
        };
        let (address, name) = to.split_once('=').unwrap_or((to, ""));
        let policy = Policy { ceiling, rules };
        let verdict = policy.allows(address.parse().ok(), Some(name).filter(|it| !it.is_empty()));
        assert!(!verdict || !policy.is_off());
        verdict
    }

    #[test]
    fn a_client_narrows_its_template_and_never_widens_it() {
        let (nothing, all) = ((None, "", ""), (Some(true), "", ""));
        for (ceiling, asked, to, verdict) in [
            ("", nothing, "192.0.2.1", false),
            ("", all, "192.0.2.1", true),
            ("off", all, "192.0.2.1", false),
            ("open", nothing, "192.0.2.1", true),
            ("open", (Some(false), "", ""), "192.0.2.1", false),
            ("open", (None, "", "192.0.2.0/24"), "192.0.2.1", false),
            ("open", (None, "192.0.2.1", "0.0.0.0/0"), "192.0.2.1", true),
            ("open", (None, "a.org", ""), "192.0.2.1", false),
            ("open", (None, "a.org", ""), "192.0.2.1=a.org", true),
            ("open", (None, "10.0.0.0/8", ""), "10.0.0.1", false),
            ("*.a.org", all, "=b.a.org", true),
            ("*.a.org", all, "=a.org", false),
            ("*.a.org", all, "=evila.org", false),
            ("*.a.org", all, "10.0.0.1=b.a.org", false),
            ("b.a.org", all, "10.0.0.1=b.a.org", true),
            ("10.0.0.0/8", nothing, "10.0.0.1", true),
            ("10.0.0.0/8", all, "=a.org", false),
            ("0.0.0.0/0", all, "10.0.0.1", false),
        ] {
            assert_eq!(
                allows(ceiling, asked, to),
                verdict,
                "{ceiling:?} {asked:?} {to}"
            );
        }
    }

    #[test]
    fn no_rule_opens_loopback_link_local_or_multicast() {
        for to in [
            "0.0.0.0",
            "127.0.0.53",
            "169.254.7.7",
            "224.0.0.1",
            "255.255.255.255",
        ] {
            assert!(!allows(to, (Some(true), to, ""), to), "{to}");
        }
    }

    #[test]
    fn only_the_latest_answers_are_kept() {
        let mut learned = Learned::default();
        (0..=MAX_LEARNED as u32).for_each(|n| learned.add("a", n.into()));
        learned.add("a", 1.into());
        assert_eq!([0, 1].map(|n| learned.names_of(n.into()).count()), [0, 1]);
    }
}
