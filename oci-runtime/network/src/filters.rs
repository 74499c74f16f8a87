//! Which frames pass between an interface and its tap.

use std::net::{IpAddr, Ipv6Addr};

use runxc_protocol::Interface;

use crate::resolver::HOST_PORTS;
use crate::tc::{Action, Class, Rule};

// Offsets from the network header.
const MAC_SOURCE: i32 = -8;
const ARP_OPERATION: i32 = 6;
const ARP_SENDER_MAC: i32 = 8;
const ARP_SENDER_IP: i32 = 14;
pub const ARP_TARGET_IP: i32 = 24;
const IPV4_PROTOCOL: i32 = 9;
const IPV4_SOURCE: i32 = 12;
pub const IPV4_DESTINATION: i32 = 16;
const IPV4_PAYLOAD: i32 = 20;
const IPV6_NEXT_HEADER: i32 = 6;
const IPV6_HOP_LIMIT: i32 = 7;
pub const IPV6_SOURCE: i32 = 8;
const IPV6_PAYLOAD: i32 = 40;
const ADVERTISED_TARGET: i32 = IPV6_PAYLOAD + 8;

const ARP_REPLY: [u8; 2] = [0, 2];
const ROUTER_ADVERTISEMENT: u8 = 134;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;
const DNS_PORT: [u8; 2] = 53u16.to_be_bytes();

fn icmpv6(kind: u8, action: Action) -> Rule {
    let rule = Rule::new(Class::Ipv6, action).at(IPV6_NEXT_HEADER, &[libc::IPPROTO_ICMPV6 as u8]);
    rule.at(IPV6_PAYLOAD, &[kind])
}

/// For what arrives from the network. With `has_resolver`, the answers to the queries that Docker's
/// resolver sends from this namespace stay in it.
pub fn inbound(tap: u32, has_resolver: bool) -> Vec<Rule> {
    // The namespace makes addresses and routes of these, which are then mirrored.
    let mut rules = vec![icmpv6(ROUTER_ADVERTISEMENT, Action::Keep)];
    if has_resolver {
        rules.push(Rule::new(Class::Arp, Action::Copy(tap)).at(ARP_OPERATION, &ARP_REPLY));
        rules.push(icmpv6(NEIGHBOUR_ADVERTISEMENT, Action::Copy(tap)));
        let [prefix, _] = HOST_PORTS.start().to_be_bytes();
        for protocol in [libc::IPPROTO_UDP, libc::IPPROTO_TCP] {
            for (class, protocol_at, ports_at) in [
                (Class::Ipv4, IPV4_PROTOCOL, IPV4_PAYLOAD),
                (Class::Ipv6, IPV6_NEXT_HEADER, IPV6_PAYLOAD),
            ] {
                let rule = Rule::new(class, Action::Keep).at(protocol_at, &[protocol as u8]);
                rules.push(
                    rule.at(ports_at, &DNS_PORT)
                        .masked(ports_at + 2, prefix, prefix),
                );
            }
        }
    }
    rules.push(Rule::new(Class::Any, Action::Redirect(tap)));
    rules
}

/// For what the guest sends, when it may be anything.
pub fn outbound(link: u32) -> Vec<Rule> {
    vec![Rule::new(Class::Any, Action::Redirect(link))]
}

/// For what the guest sends, when it must be from the interface's own addresses. The guest kernel
/// cannot be trusted to check for `CAP_NET_RAW`.
pub fn guarded_outbound(send: Action, interface: &Interface) -> Vec<Rule> {
    let own = |rule: Rule| rule.at(MAC_SOURCE, &interface.mac);
    let (mut v4, mut v6) = (Vec::new(), Vec::new());
    for address in &interface.addresses {
        match address.local {
            IpAddr::V4(address) => v4.push(address.octets()),
            IpAddr::V6(address) => v6.push(address.octets()),
        }
    }

    let mut rules = Vec::new();
    for address in &v4 {
        rules.push(own(Rule::new(Class::Ipv4, send)).at(IPV4_SOURCE, address));
        let arp = own(Rule::new(Class::Arp, send)).at(ARP_SENDER_MAC, &interface.mac);
        rules.push(arp.at(ARP_SENDER_IP, address));
    }
    if !v6.is_empty() {
        rules.extend(guarded_discovery(&v6, own, send));
    }
    for address in &v6 {
        rules.push(own(Rule::new(Class::Ipv6, send)).at(IPV6_SOURCE, address));
    }
    rules.push(Rule::new(Class::Any, Action::Drop));
    rules
}

/// Neighbour discovery names addresses in its payload, and can claim to be a router.
fn guarded_discovery(
    addresses: &[[u8; 16]],
    own: impl Fn(Rule) -> Rule,
    send: Action,
) -> Vec<Rule> {
    let mut rules = Vec::new();
    for address in addresses {
        // Linux advertises an address from that address.
        let rule = own(icmpv6(NEIGHBOUR_ADVERTISEMENT, send)).at(IPV6_SOURCE, address);
        rules.push(rule.at(ADVERTISED_TARGET, address));
    }
    let forbidden = [NEIGHBOUR_ADVERTISEMENT, ROUTER_ADVERTISEMENT, REDIRECT];
    rules.extend(forbidden.map(|kind| icmpv6(kind, Action::Drop)));
    // Discovery counts only with a hop limit of 255, and could hide behind these headers.
    for header in [
        libc::IPPROTO_HOPOPTS,
        libc::IPPROTO_ROUTING,
        libc::IPPROTO_DSTOPTS,
    ] {
        let rule = Rule::new(Class::Ipv6, Action::Drop).at(IPV6_NEXT_HEADER, &[header as u8]);
        rules.push(rule.at(IPV6_HOP_LIMIT, &[255]));
    }
    // Multicast listener reports come from no address until the interface has one.
    let report = own(Rule::new(Class::Ipv6, send)).at(IPV6_SOURCE, &Ipv6Addr::UNSPECIFIED.octets());
    rules.push(report.at(IPV6_NEXT_HEADER, &[libc::IPPROTO_HOPOPTS as u8, 1]));
    rules
}

#[test]
fn a_guarded_guest_cannot_pose_as_a_router() {
    let rules = guarded_discovery(&[[1; 16]], |rule| rule, Action::Keep);
    for kind in [ROUTER_ADVERTISEMENT, REDIRECT] {
        assert!(rules.contains(&icmpv6(kind, Action::Drop)), "{kind}");
    }
}
