//! Traffic control: u32 filters on the frames that an interface receives or sends.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;

use libc::{TCA_KIND, TCA_OPTIONS};
use runxc_netlink::{Request, Socket};

const TC_H_ROOT: u32 = 0xffff_ffff;
const TC_H_CLSACT: u32 = 0xffff_fff1;
const CLSACT_HANDLE: u32 = 0xffff_0000;
const INGRESS: u32 = 0xffff_fff2;
const EGRESS: u32 = 0xffff_fff3;

const TCA_U32_SEL: u16 = 5;
const TCA_U32_ACT: u16 = 7;
const TC_U32_TERMINAL: u8 = 1;
const TCA_ACT_KIND: u16 = 1;
const TCA_ACT_OPTIONS: u16 = 2;
const TC_ACT_OK: u32 = 0;
const TC_ACT_SHOT: u32 = 2;
const TC_ACT_PIPE: u32 = 3;
const TC_ACT_STOLEN: u32 = 4;

/// The priorities that are ours: two banks, so that new rules are in place before the old ones go.
const PRIORITIES: Range<u16> = 0x7800..0x7800 + 2 * BANK_LEN;
const BANK_LEN: u16 = 8;

/// A bank is tried in this order, and the rules of one class in theirs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    Ipv4,
    Ipv6,
    Arp,
    Any,
    /// These two are of what the interface sends, and the others of what it receives.
    SentIpv4,
    SentIpv6,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// To the namespace's own network stack.
    Keep,
    Drop,
    /// Out of the interface with this index.
    Redirect(u32),
    /// Both `Redirect` and `Keep`.
    Copy(u32),
    /// `Keep`, with the first source address replaced by the second.
    MapSource(Ipv4Addr, Ipv4Addr),
    MapDestination(Ipv4Addr, Ipv4Addr),
    /// `Redirect`, with other addresses.
    SendAs(Rewrite, u32),
    /// The same, but as if that interface had received it.
    ReceiveAs(Rewrite, u32),
}

/// The new addresses of an IPv6 frame. No checksum is changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rewrite {
    /// The destination's.
    pub mac: [u8; 6],
    pub from: Ipv6Addr,
    pub to: Ipv6Addr,
}

/// An action's name, and the attribute and value of its parameters.
type Step = (&'static str, u16, Vec<u8>);

impl Rewrite {
    /// A `struct tc_pedit_sel`. Its keys are aligned words, counted from the network header.
    fn encode(self) -> Step {
        let [a, b, c, d, e, f] = self.mac;
        let mut keys = vec![
            (-16, [0xff, 0xff, 0, 0], [0, 0, a, b]),
            (-12, [0; 4], [c, d, e, f]),
        ];
        let addresses = [self.from.octets(), self.to.octets()].concat();
        keys.extend(
            (8i32..)
                .step_by(4)
                .zip(addresses.as_chunks().0)
                .map(|(at, word)| (at, [0; 4], *word)),
        );
        let mut bytes = [0, 0, TC_ACT_PIPE, 0, 0, keys.len() as u32]
            .map(u32::to_ne_bytes)
            .concat();
        for (at, kept, value) in keys {
            bytes.extend([kept, value, at.to_ne_bytes(), [0; 4], [0; 4], [0; 4]].as_flattened());
        }
        ("pedit", 2, bytes)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub class: Class,
    /// Offset from the network header, mask and value of each byte that must match.
    pub bytes: Vec<(i32, u8, u8)>,
    pub action: Action,
}

impl Rule {
    pub fn new(class: Class, action: Action) -> Self {
        let bytes = Vec::new();
        Self {
            class,
            bytes,
            action,
        }
    }

    pub fn at(mut self, offset: i32, value: &[u8]) -> Self {
        self.bytes
            .extend((offset..).zip(value).map(|(at, &byte)| (at, 0xff, byte)));
        self
    }

    pub fn masked(mut self, offset: i32, mask: u8, value: u8) -> Self {
        self.bytes.push((offset, mask, value & mask));
        self
    }

    /// A `struct tc_u32_sel`, whose keys are aligned words. A frame too short for one does not match.
    fn selector(&self) -> Vec<u8> {
        let mut words: BTreeSet<_> = self.bytes.iter().map(|byte| byte.0 & !3).collect();
        if words.is_empty() {
            words.insert(-4);
        }
        let mut selector = vec![0; 16];
        (selector[0], selector[2]) = (TC_U32_TERMINAL, words.len() as u8);
        for word in words {
            let (mut mask, mut value) = ([0; 4], [0; 4]);
            for &(at, bits, byte) in self.bytes.iter().filter(|byte| byte.0 & !3 == word) {
                mask[(at - word) as usize] |= bits;
                value[(at - word) as usize] |= byte;
            }
            selector.extend([mask, value, word.to_ne_bytes(), [0; 4]].as_flattened());
        }
        selector
    }
}

impl Action {
    fn steps(self) -> Vec<Step> {
        match self {
            Self::SendAs(rewrite, _) | Self::ReceiveAs(rewrite, _) => {
                vec![rewrite.encode(), self.last_step()]
            }
            _ => vec![self.last_step()],
        }
    }

    fn last_step(self) -> Step {
        const EGRESS_REDIRECT: u32 = 1;
        const EGRESS_MIRROR: u32 = 2;
        const INGRESS_REDIRECT: u32 = 3;
        let word = |address: Ipv4Addr| u32::from_ne_bytes(address.octets());
        let nat = |old, new, of_source| vec![word(old), word(new), u32::MAX, of_source];
        let (name, attribute, verdict, own) = match self {
            Self::Keep => ("gact", 2, TC_ACT_OK, vec![]),
            Self::Drop => ("gact", 2, TC_ACT_SHOT, vec![]),
            Self::ReceiveAs(_, to) => ("mirred", 2, TC_ACT_STOLEN, vec![INGRESS_REDIRECT, to]),
            Self::Redirect(to) | Self::SendAs(_, to) => {
                ("mirred", 2, TC_ACT_STOLEN, vec![EGRESS_REDIRECT, to])
            }
            Self::Copy(to) => ("mirred", 2, TC_ACT_OK, vec![EGRESS_MIRROR, to]),
            Self::MapSource(old, new) => ("nat", 1, TC_ACT_OK, nat(old, new, 1)),
            Self::MapDestination(old, new) => ("nat", 1, TC_ACT_OK, nat(old, new, 0)),
        };
        let words = [0, 0, verdict, 0, 0].into_iter().chain(own);
        (name, attribute, words.flat_map(u32::to_ne_bytes).collect())
    }
}

/// Our rules on one interface.
pub struct Filters {
    index: u32,
    rules: Vec<Rule>,
    bank: u16,
}

impl Filters {
    /// Clears away any rules that an earlier VM left.
    pub fn new(socket: &mut Socket, index: u32) -> io::Result<Self> {
        remove_all(socket, index)?;
        socket.ensure(qdisc(
            libc::RTM_NEWQDISC,
            libc::NLM_F_CREATE | libc::NLM_F_EXCL,
            index,
        ))?;
        let (rules, bank) = (Vec::new(), PRIORITIES.start);
        Ok(Self { index, rules, bank })
    }

    pub fn set(&mut self, socket: &mut Socket, rules: Vec<Rule>) -> io::Result<()> {
        if rules == self.rules {
            return Ok(());
        }
        let (old, new) = (self.bank, self.bank ^ BANK_LEN);
        let added = rules
            .iter()
            .try_for_each(|rule| socket.change(self.add(rule, new)));
        let unwanted = if added.is_ok() { old } else { new };
        if added.is_ok() {
            (self.rules, self.bank) = (rules, new);
        }
        let removed = remove(socket, self.index, unwanted..unwanted + BANK_LEN);
        added.and(removed.map(drop))
    }

    fn add(&self, rule: &Rule, bank: u16) -> Request {
        let (parent, protocol) = match rule.class {
            Class::Ipv4 => (INGRESS, libc::ETH_P_IP),
            Class::Ipv6 => (INGRESS, libc::ETH_P_IPV6),
            Class::Arp => (INGRESS, libc::ETH_P_ARP),
            Class::Any => (INGRESS, libc::ETH_P_ALL),
            Class::SentIpv4 => (EGRESS, libc::ETH_P_IP),
            Class::SentIpv6 => (EGRESS, libc::ETH_P_IPV6),
        };
        let info = u32::from(bank + rule.class as u16) << 16 | u32::from((protocol as u16).to_be());
        let add_step = |actions: Request, (order, (name, attribute, parameters)): (u16, Step)| {
            let options = |options: Request| options.bytes(attribute, &parameters);
            actions.nest(order, |action| {
                action
                    .text(TCA_ACT_KIND, name)
                    .nest(TCA_ACT_OPTIONS, options)
            })
        };
        message(
            libc::RTM_NEWTFILTER,
            libc::NLM_F_CREATE,
            [self.index, 0, parent, info],
        )
        .text(TCA_KIND, "u32")
        .nest(TCA_OPTIONS, |options| {
            let options = options.bytes(TCA_U32_SEL, &rule.selector());
            options.nest(TCA_U32_ACT, |actions| {
                (1..).zip(rule.action.steps()).fold(actions, add_step)
            })
        })
    }
}

/// Has an interface send each frame at once.
pub fn no_queue(index: u32) -> Request {
    let flags = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
    message(libc::RTM_NEWQDISC, flags, [index, 0, TC_H_ROOT, 0]).text(TCA_KIND, "noqueue")
}

/// Removes our rules, and with them the qdisc unless it holds another's. A set-up that was
/// cut short leaves one with no rules at all.
pub fn remove_all(socket: &mut Socket, index: u32) -> io::Result<()> {
    if remove(socket, index, PRIORITIES)? == 0 {
        // It fails if there is none, or if it is an `ingress` one, which we did not make.
        let _ = socket.change(qdisc(libc::RTM_DELQDISC, 0, index));
    }
    Ok(())
}

/// Returns how many priorities stay.
fn remove(socket: &mut Socket, index: u32, priorities: Range<u16>) -> io::Result<usize> {
    let mut kept = 0;
    for parent in [INGRESS, EGRESS] {
        let filters = socket.dump(message(libc::RTM_GETTFILTER, 0, [index, 0, parent, 0]))?;
        let info = |body: &Vec<u8>| Some(u32::from_ne_bytes(*body.get(16..)?.first_chunk()?));
        for info in filters.iter().filter_map(info).collect::<BTreeSet<_>>() {
            if priorities.contains(&((info >> 16) as u16)) {
                socket.change(message(libc::RTM_DELTFILTER, 0, [index, 0, parent, info]))?;
            } else {
                kept += 1;
            }
        }
    }
    Ok(kept)
}

fn qdisc(kind: u16, flags: i32, index: u32) -> Request {
    message(kind, flags, [index, CLSACT_HANDLE, TC_H_CLSACT, 0]).text(TCA_KIND, "clsact")
}

/// Starts with a `struct tcmsg`.
fn message(kind: u16, flags: i32, [index, handle, parent, info]: [u32; 4]) -> Request {
    let fixed = [0, index, handle, parent, info].map(u32::to_ne_bytes);
    Request::new(kind, flags, fixed.as_flattened())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_are_gathered_into_aligned_words() {
        let rule = Rule::new(Class::Any, Action::Keep).at(-5, &[1, 2]);
        let selector = rule.masked(-1, 0xf0, 0x34).selector();
        let key = |mask, value, at: i32| [mask, value, at.to_ne_bytes(), [0; 4]].concat();
        let first = key([0, 0, 0, 0xff], [0, 0, 0, 1], -8);
        let second = key([0xff, 0, 0, 0xf0], [2, 0, 0, 0x30], -4);
        assert_eq!(selector[2], 2);
        assert_eq!(selector[16..], [first, second].concat());
    }
}
