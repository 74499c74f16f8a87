//! Gives one listener every TCP connection to 127.0.0.1 in a namespace, whatever its port. Only a
//! BPF program at the socket lookup can do that without netfilter.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use runxc_netlink::{Socket, link};
use runxc_sys::checked;

use crate::local6::LOOPBACK_INDEX;
use crate::{Doing, Error, inside};

const MAP_CREATE: u32 = 0;
const MAP_UPDATE: u32 = 2;
const PROGRAM_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const SOCKET_MAP: u32 = 15;
const LOOKUP_PROGRAM: u32 = 30;
const LOOKUP_HOOK: u32 = 36;

/// Connections are caught until this is dropped.
pub struct PortForwarder {
    _link: OwnedFd,
}

/// The local address of each accepted connection has the port that was asked for.
pub fn catch(namespace: &File) -> Result<(TcpListener, PortForwarder), Error> {
    let set_up = || {
        Socket::open()?.change(link::set_up(LOOPBACK_INDEX, true))?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let number = |fd: &dyn AsRawFd| fd.as_raw_fd() as u32;
        let map = make(MAP_CREATE, &[SOCKET_MAP, 4, 8, 1])?;
        let (key, value) = (0_u32, u64::from(number(&listener)));
        let update = [[number(&map), 0], halves(&key), halves(&value), [0, 0]];
        bpf(MAP_UPDATE, update.as_flattened())?;

        let code = program(map.as_raw_fd());
        let mut load = [0; 18];
        load[..2].copy_from_slice(&[LOOKUP_PROGRAM, code.len() as u32]);
        load[2..4].copy_from_slice(&halves(code.as_ptr()));
        load[4..6].copy_from_slice(&halves(c"Apache-2.0".as_ptr()));
        load[17] = LOOKUP_HOOK;
        let program = make(PROGRAM_LOAD, &load)?;
        let link = [number(&program), number(namespace), LOOKUP_HOOK, 0];
        let _link = make(LINK_CREATE, &link)?;
        Ok((listener, PortForwarder { _link }))
    };
    inside(namespace, set_up).doing("catch connections to the pod's localhost with BPF")
}

fn program(map: i32) -> Vec<u64> {
    const MOVE: u8 = 0xbf;
    const SET: u8 = 0xb7;
    const ADD: u8 = 0x07;
    const LOAD_32: u8 = 0x61;
    const STORE_32: u8 = 0x62;
    const LOAD_MAP: u8 = 0x18;
    const SKIP_UNLESS: u8 = 0x55;
    const SKIP_IF: u8 = 0x15;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    // In struct bpf_sk_lookup.
    let (protocol, destination) = (12, 40);
    let (map_lookup, sk_release, sk_assign, pass) = (1, 86, 124, 1);
    let localhost = i32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets());
    // Operation, destination and source register, offset, constant.
    let steps: [(u8, u8, u8, i16, i32); 21] = [
        (MOVE, 6, 1, 0, 0),
        (LOAD_32, 2, 6, protocol, 0),
        (SKIP_UNLESS, 2, 0, 16, libc::IPPROTO_TCP),
        (LOAD_32, 2, 6, destination, 0),
        (SKIP_UNLESS, 2, 0, 14, localhost),
        (STORE_32, 10, 0, -4, 0),
        (MOVE, 2, 10, 0, 0),
        (ADD, 2, 0, 0, -4),
        (LOAD_MAP, 1, 1, 0, map),
        (0, 0, 0, 0, 0),
        (CALL, 0, 0, 0, map_lookup),
        (SKIP_IF, 0, 0, 7, 0),
        (MOVE, 7, 0, 0, 0),
        (MOVE, 1, 6, 0, 0),
        (MOVE, 2, 7, 0, 0),
        (SET, 3, 0, 0, 0),
        (CALL, 0, 0, 0, sk_assign),
        (MOVE, 1, 7, 0, 0),
        (CALL, 0, 0, 0, sk_release),
        (SET, 0, 0, 0, pass),
        (EXIT, 0, 0, 0, 0),
    ];
    let encode = |(operation, to, from, offset, constant): (u8, u8, u8, i16, i32)| {
        let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), constant.to_le_bytes());
        u64::from_le_bytes([operation, from << 4 | to, a, b, c, d, e, f])
    };
    steps.map(encode).into()
}

fn halves<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance();
    [address as u32, (address >> 32) as u32]
}

fn bpf(command: u32, fields: &[u32]) -> io::Result<i32> {
    // SAFETY: for these commands the kernel only reads `fields`, and what they point to.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, fields.as_ptr(), size_of_val(fields)) };
    checked(result).map(|result| result as i32)
}

fn make(command: u32, fields: &[u32]) -> io::Result<OwnedFd> {
    // SAFETY: these commands return a new descriptor.
    bpf(command, fields).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}
