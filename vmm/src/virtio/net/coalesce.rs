//! Joins TCP segments that follow each other in the queue, as GRO does. Many servers write a
//! response's header and body apart, and the host's work is in each frame and not in its bytes.
//!
//! X-LibOS gives each the size that its connection allows, in `gso_size`. Of another kernel's, only
//! the size of the longest part is known to pass. A larger result asks for segmentation.

use virtio_bindings::virtio_net::{
    VIRTIO_NET_HDR_F_NEEDS_CSUM, VIRTIO_NET_HDR_GSO_NONE, VIRTIO_NET_HDR_GSO_TCPV4,
    VIRTIO_NET_HDR_GSO_TCPV6,
};

use super::HEADER_LEN;

// In virtio's header
const FLAGS: usize = 0;
const GSO_TYPE: usize = 1;
const HEADERS_LEN: usize = 2;
const GSO_SIZE: usize = 4;
const CHECKSUM_START: usize = 6;
const CHECKSUM_OFFSET: usize = 8;

const IP: usize = HEADER_LEN + 14;
const IPV4_CHECKSUM: usize = IP + 10;
const TCP_PROTOCOL: u8 = 6;

// In TCP's header
const SEQUENCE: usize = 4;
const DATA_OFFSET: usize = 12;
const TCP_FLAGS: usize = 13;
const TCP_CHECKSUM: usize = 16;
const MIN_TCP_LEN: usize = 20;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;

/// Where a version of IP has what.
struct Layout {
    length_field: usize,
    /// Where the bytes begin that it counts.
    counted_from: usize,
    /// Of that field, and of the identifier that follows it in IPv4.
    varying_len: usize,
    tcp: usize,
    gso_type: u8,
}

const IPV4: Layout = Layout {
    length_field: IP + 2,
    counted_from: IP,
    varying_len: 4,
    tcp: IP + 20,
    gso_type: VIRTIO_NET_HDR_GSO_TCPV4 as u8,
};
const IPV6: Layout = Layout {
    length_field: IP + 4,
    counted_from: IP + 40,
    varying_len: 2,
    tcp: IP + 40,
    gso_type: VIRTIO_NET_HDR_GSO_TCPV6 as u8,
};

/// Plain data with an offloaded checksum: no IP option, no fragment, and no flag but ACK and PSH.
pub struct Segment<'a> {
    front: &'a [u8],
    layout: &'static Layout,
    /// Where the data begins, and how much there is.
    data: usize,
    len: u16,
    /// The most data that one packet may carry.
    size: u16,
}

impl<'a> Segment<'a> {
    /// `front` is the start of a packet of `whole` bytes.
    pub fn parse(front: &'a [u8], whole: usize) -> Option<Self> {
        let layout = match *front.get(IP - 2..IP + 10)? {
            [
                0x08,
                0x00,
                0x45,
                _,
                _,
                _,
                _,
                _,
                0 | 0x40,
                0,
                _,
                TCP_PROTOCOL,
            ] => &IPV4,
            [0x86, 0xdd, 0x60..0x70, _, _, _, _, _, TCP_PROTOCOL, ..] => &IPV6,
            _ => return None,
        };
        let tcp = front.get(layout.tcp..layout.tcp + MIN_TCP_LEN)?;
        let data = layout.tcp + 4 * usize::from(tcp[DATA_OFFSET] >> 4);
        let len = u16::try_from(whole.checked_sub(data)?).ok()?;
        let virtio = |at| u16::from_le_bytes(field(front, at));
        let size = match front[GSO_TYPE] {
            kind if kind == VIRTIO_NET_HDR_GSO_NONE as u8 => virtio(GSO_SIZE).max(len),
            kind if kind == layout.gso_type => virtio(GSO_SIZE),
            _ => return None,
        };
        let is_plain = len.min(size) > 0
            && (layout.tcp + MIN_TCP_LEN..=front.len()).contains(&data)
            && tcp[TCP_FLAGS] & !PSH == ACK
            && front[FLAGS] == VIRTIO_NET_HDR_F_NEEDS_CSUM as u8
            && usize::from(virtio(CHECKSUM_START)) == layout.tcp - HEADER_LEN
            && usize::from(virtio(CHECKSUM_OFFSET)) == TCP_CHECKSUM
            && usize::from(number(front, layout.length_field)) == whole - layout.counted_from;
        is_plain.then_some(Self {
            front,
            layout,
            data,
            len,
            size,
        })
    }

    fn sequence(&self) -> u32 {
        u32::from_be_bytes(field(self.front, self.layout.tcp + SEQUENCE))
    }

    fn continues(&self, first: &Segment) -> bool {
        let (ip, tcp) = (self.layout, self.layout.tcp);
        let agree = |from, to| self.front[from..to] == first.front[from..to];
        let after_length = ip.length_field + ip.varying_len;
        // The ports first, since most segments are of another connection.
        (self.data, tcp) == (first.data, first.layout.tcp)
            && agree(tcp, tcp + SEQUENCE)
            && self.sequence() == first.sequence().wrapping_add(first.len.into())
            && agree(HEADER_LEN, ip.length_field)
            && match tcp == IPV4.tcp {
                true => agree(after_length, IPV4_CHECKSUM) && agree(IPV4_CHECKSUM + 2, tcp),
                false => agree(after_length, tcp),
            }
            && agree(tcp + SEQUENCE + 4, tcp + TCP_FLAGS)
            && agree(tcp + TCP_FLAGS + 1, tcp + TCP_CHECKSUM)
            && agree(tcp + TCP_CHECKSUM + 2, self.data)
    }

    /// Adds its data to a whole packet, if it continues that. The caller adds what is beyond `front`.
    pub fn append_to(&self, packet: &mut Vec<u8>) -> bool {
        let (ip, tcp) = (self.layout, self.layout.tcp);
        let first = Segment::parse(packet, packet.len()).filter(|first| self.continues(first));
        let sum = |first: Segment| {
            let length = number(first.front, ip.length_field).checked_add(self.len)?;
            Some((length, first.len + self.len, first.size.max(self.size)))
        };
        let Some((length, len, size)) = first.and_then(sum) else {
            return false;
        };
        put(packet, GSO_SIZE, size.to_le_bytes());
        if len > size {
            let headers_len = (self.data - HEADER_LEN) as u16;
            packet[GSO_TYPE] = ip.gso_type;
            put(packet, HEADERS_LEN, headers_len.to_le_bytes());
        }
        put(packet, ip.length_field, length.to_be_bytes());
        if tcp == IPV4.tcp {
            let checksum = !add(!number(packet, IPV4_CHECKSUM), self.len);
            put(packet, IPV4_CHECKSUM, checksum.to_be_bytes());
        }
        // Until the host completes it, this is the sum of the pseudo-header.
        let partial = add(number(packet, tcp + TCP_CHECKSUM), self.len);
        put(packet, tcp + TCP_CHECKSUM, partial.to_be_bytes());
        packet[tcp + TCP_FLAGS] |= self.front[tcp + TCP_FLAGS];
        packet.extend_from_slice(&self.front[self.data..]);
        true
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

fn number(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(bytes, at))
}

fn put(bytes: &mut [u8], at: usize, value: [u8; 2]) {
    bytes[at..at + 2].copy_from_slice(&value);
}

/// In ones' complement.
fn add(a: u16, b: u16) -> u16 {
    let (sum, carry) = a.overflowing_add(b);
    sum + u16::from(carry)
}
