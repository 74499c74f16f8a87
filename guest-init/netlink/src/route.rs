//! Routes, in all tables.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use libc::{
    RTA_DST, RTA_GATEWAY, RTA_METRICS, RTA_MULTIPATH, RTA_OIF, RTA_PREFSRC, RTA_PRIORITY, RTA_TABLE,
};
use runxc_protocol::{NextHop, Route};

use crate::link::Link;
use crate::message::{family, ip, octets, u32_at};
use crate::{Attributes, Request, Socket};

const FIXED_LEN: usize = 12;
/// A gateway of another family than the destination.
const RTA_VIA: u16 = 18;
const RTNH_F_ONLINK: u8 = 4;
/// The one metric that is text.
const RTAX_CC_ALGO: u16 = 16;

/// Those that use no interface beyond `links`.
pub fn list(socket: &mut Socket, links: &[Link]) -> io::Result<Vec<Route>> {
    let bodies = socket.dump(Request::new(libc::RTM_GETROUTE, 0, &[0; FIXED_LEN]))?;
    Ok(bodies.iter().filter_map(|b| parse(b, links)).collect())
}

pub(crate) fn parse(body: &[u8], links: &[Link]) -> Option<Route> {
    let attributes = Attributes(body.get(FIXED_LEN..)?);
    let &[family, prefix_len, _, _, table, protocol, scope, kind] = body.first_chunk()?;
    let flags = u32_at(body, 8).filter(|flags| flags & libc::RTM_F_CLONED == 0)?;
    let anywhere: IpAddr = match family.into() {
        libc::AF_INET => Ipv4Addr::UNSPECIFIED.into(),
        libc::AF_INET6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let hop = |index, [flags, hops]: [u8; 2], attributes: Attributes| {
        let via = || ip(attributes.bytes(RTA_VIA)?.get(2..)?);
        Some(NextHop {
            interface: links.iter().find(|link| link.index == index)?.name.clone(),
            gateway: attributes.ip(RTA_GATEWAY).or_else(via),
            on_link: flags & RTNH_F_ONLINK != 0,
            hops,
        })
    };
    let next_hops = match (kind, attributes.bytes(RTA_MULTIPATH)) {
        (libc::RTN_BLACKHOLE..=libc::RTN_THROW, _) => Vec::new(),
        (_, None) => vec![hop(attributes.u32(RTA_OIF)?, [flags as u8, 0], attributes)?],
        // A `struct rtnexthop` is laid out as an attribute whose kind is its flags and weight.
        (_, Some(paths)) => Attributes(paths)
            .entries()
            .map(|(kind, rest)| hop(u32_at(rest, 0)?, kind.to_ne_bytes(), Attributes(&rest[4..])))
            .collect::<Option<_>>()?,
    };
    let metrics = Attributes(attributes.bytes(RTA_METRICS).unwrap_or_default()).entries();
    Some(Route {
        destination: attributes.ip(RTA_DST).unwrap_or(anywhere),
        prefix_len,
        next_hops,
        preferred_source: attributes.ip(RTA_PREFSRC),
        metric: attributes.u32(RTA_PRIORITY),
        table: attributes.u32(RTA_TABLE).unwrap_or(table.into()),
        scope,
        kind,
        protocol,
        metrics: metrics
            .filter(|(kind, _)| *kind != RTAX_CC_ALGO)
            .filter_map(|(kind, value)| Some((kind, u32_at(value, 0)?)))
            .collect(),
    })
}

/// Whether the kernel would send a packet for this address to one other host.
pub fn leads_out(socket: &mut Socket, address: Ipv4Addr) -> io::Result<bool> {
    let mut fixed = [0; FIXED_LEN];
    fixed[..2].copy_from_slice(&[libc::AF_INET as u8, 32]);
    let request = Request::new(libc::RTM_GETROUTE, 0, &fixed).ip(RTA_DST, Some(address.into()));
    let kind = socket.ask(request)?.and_then(|body| body.get(7).copied());
    Ok(kind == Some(libc::RTN_UNICAST))
}

pub fn default_via(gateway: Ipv4Addr, interface: &str) -> Route {
    let mut route = direct(Ipv4Addr::UNSPECIFIED.into(), 0, interface);
    route.next_hops[0].gateway = Some(gateway.into());
    route
}

/// A route of the main table that has no gateway.
pub fn direct(destination: IpAddr, prefix_len: u8, interface: &str) -> Route {
    Route {
        destination,
        prefix_len,
        next_hops: vec![NextHop {
            interface: interface.into(),
            gateway: None,
            on_link: false,
            hops: 0,
        }],
        preferred_source: None,
        metric: None,
        table: libc::RT_TABLE_MAIN.into(),
        scope: libc::RT_SCOPE_UNIVERSE,
        kind: libc::RTN_UNICAST,
        protocol: libc::RTPROT_STATIC,
        metrics: Vec::new(),
    }
}

/// Puts the route behind its equals. This and the others fail if `links` lacks an interface of it.
pub fn append(route: &Route, links: &[Link]) -> io::Result<Request> {
    let flags = libc::NLM_F_CREATE | libc::NLM_F_APPEND;
    request(libc::RTM_NEWROUTE, flags, route, links)
}

/// Puts an IPv4 route before its equals.
pub fn prepend(route: &Route, links: &[Link]) -> io::Result<Request> {
    request(libc::RTM_NEWROUTE, libc::NLM_F_CREATE, route, links)
}

pub fn delete(route: &Route, links: &[Link]) -> io::Result<Request> {
    request(libc::RTM_DELROUTE, 0, route, links)
}

fn request(kind: u16, flags: i32, route: &Route, links: &[Link]) -> io::Result<Request> {
    let mut hops = Vec::new();
    for hop in &route.next_hops {
        let link = links.iter().find(|link| link.name == hop.interface);
        let index = link.ok_or(rustix::io::Errno::NODEV)?.index;
        hops.push((index, if hop.on_link { RTNH_F_ONLINK } else { 0 }, hop));
    }
    let own_family = family(route.destination);
    let with_gateway = |request: Request, hop: &NextHop| match hop.gateway {
        Some(via) if family(via) != own_family => {
            request.bytes(RTA_VIA, &[&[family(via), 0], &octets(via)[..]].concat())
        }
        gateway => request.ip(RTA_GATEWAY, gateway),
    };
    let hop_flags = if let [(_, flags, _)] = hops[..] {
        flags
    } else {
        0
    };
    let fixed = [
        [own_family, route.prefix_len, 0, 0],
        [0, route.protocol, route.scope, route.kind],
        u32::from(hop_flags).to_ne_bytes(),
    ];
    let mut request = Request::new(kind, flags, fixed.as_flattened())
        .u32(RTA_TABLE, route.table)
        .ip(RTA_DST, Some(route.destination))
        .ip(RTA_PREFSRC, route.preferred_source);
    if let Some(metric) = route.metric {
        request = request.u32(RTA_PRIORITY, metric);
    }
    if !route.metrics.is_empty() {
        let add = |request: Request, &(kind, value): &(u16, u32)| request.u32(kind, value);
        request = request.nest(RTA_METRICS, |all| route.metrics.iter().fold(all, add));
    }
    let add_path = |paths: Request, &(index, flags, hop): &(u32, u8, &NextHop)| {
        let path = |path: Request| with_gateway(path.raw(&index.to_ne_bytes()), hop);
        paths.nest(u16::from_ne_bytes([flags, hop.hops]), path)
    };
    Ok(match hops[..] {
        [] => request,
        [(index, _, hop)] => with_gateway(request.u32(RTA_OIF, index), hop),
        _ => request.nest(RTA_MULTIPATH, |paths| hops.iter().fold(paths, add_path)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_survive_the_round_trip() {
        let links = [Link {
            index: 5,
            name: "eth0".into(),
            mac: None,
            mtu: 1500,
            up: true,
            is_loopback: false,
            is_port: false,
        }];
        let hop = |gateway: &str, on_link, hops| NextHop {
            interface: "eth0".into(),
            gateway: gateway.parse().ok(),
            on_link,
            hops,
        };
        let cases = [
            (libc::RTN_BLACKHOLE, vec![]),
            (libc::RTN_UNICAST, vec![hop("", false, 0)]),
            (libc::RTN_UNICAST, vec![hop("10.0.0.1", true, 0)]),
            (
                libc::RTN_UNICAST,
                vec![hop("10.0.0.1", true, 200), hop("fe80::1", false, 0)],
            ),
        ];
        for (kind, next_hops) in cases {
            let route = Route {
                destination: [10, 1, 0, 0].into(),
                prefix_len: 16,
                next_hops,
                preferred_source: Some([10, 0, 0, 2].into()),
                metric: Some(100),
                table: 1000,
                scope: 0,
                kind,
                protocol: libc::RTPROT_STATIC,
                metrics: vec![(2, 1300)],
            };
            let request = append(&route, &links).unwrap();
            assert_eq!(parse(request.body(), &links), Some(route));
        }
    }
}
