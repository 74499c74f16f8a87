//! The tun device, and the default route through it.

use std::fs::File;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use anyhow::Result;
use runxc_netlink::{Socket, address, link, route};
use runxc_protocol::agent::GATEWAY;

use crate::sys;

const NAME: &str = "egress0";
/// Each packet passes through guest-init, so there should be few.
const MTU: u32 = 65520;

pub fn create(own: Ipv4Addr) -> Result<File> {
    let device = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    // SAFETY: all zeros is an ifreq, which TUNSETIFF reads and writes.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        let name = request.ifr_name.iter_mut().zip(NAME.bytes());
        name.for_each(|(place, byte)| *place = byte as libc::c_char);
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as i16;
        sys::check(libc::ioctl(
            device.as_raw_fd(),
            libc::TUNSETIFF,
            &raw mut request,
        ))?;
    }
    let mut socket = Socket::open()?;
    let index = rustix::net::netdevice::name_to_index(&socket, NAME)?;
    socket.change(link::no_link_local(index))?;
    socket.change(link::set_up(index, true).u32(libc::IFLA_MTU, MTU))?;
    socket.change(address::add(index, &address::ipv4(own, 30)))?;
    let links = link::list(&mut socket)?;
    socket.change(route::append(&route::default_via(GATEWAY, NAME), &links)?)?;
    Ok(device)
}
