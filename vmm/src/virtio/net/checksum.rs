//! The host writes an offloaded checksum wherever the guest says, and does so
//! after its traffic filters have seen the frame. Aimed at a source address, it
//! would forge one that the filters had approved.

use virtio_bindings::virtio_net::VIRTIO_NET_HDR_F_NEEDS_CSUM;

use super::HEADER_LEN;

const NEEDS_CHECKSUM: u8 = VIRTIO_NET_HDR_F_NEEDS_CSUM as u8;
const START_FIELD: usize = 6;

const ETHERNET_LEN: usize = 14;
const ARP: [u8; 2] = [0x08, 0x06];
const IPV6: [u8; 2] = [0x86, 0xdd];
const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const ICMPV6: u8 = 58;

/// Whether a packet's checksum, if it asks for one, lies clear of all that names
/// its sender. ARP and neighbour discovery do that in their payload, and Linux
/// offloads neither.
pub fn spares_the_sender(packet: &[u8]) -> bool {
    let Some((header, frame)) = packet.split_at_checked(HEADER_LEN) else {
        return false;
    };
    if header[0] & NEEDS_CHECKSUM == 0 {
        return true;
    }
    let protected = match frame.get(ETHERNET_LEN - 2..) {
        Some(&[a, b, ..]) if [a, b] == ARP => return false,
        Some(&[a, b, _, _, _, _, _, _, ICMPV6, ..]) if [a, b] == IPV6 => return false,
        Some(&[a, b, ..]) if [a, b] == IPV6 => IPV6_LEN,
        _ => IPV4_LEN,
    };
    let start = u16::from_le_bytes([header[START_FIELD], header[START_FIELD + 1]]);
    usize::from(start) >= ETHERNET_LEN + protected
}
