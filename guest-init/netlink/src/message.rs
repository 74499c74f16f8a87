//! Builds requests and takes answers apart.

use std::net::IpAddr;

pub(crate) const HEADER_LEN: usize = 16;
const TYPE_MASK: u16 = libc::NLA_TYPE_MASK as u16;

/// A message for the kernel.
#[derive(Clone)]
#[must_use]
pub struct Request(Vec<u8>);

impl Request {
    /// `fixed` is the structure that comes before the attributes, such as `struct ifinfomsg`.
    pub fn new(kind: u16, flags: i32, fixed: &[u8]) -> Self {
        let mut bytes = vec![0; HEADER_LEN];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&(flags as u16).to_ne_bytes());
        Self(bytes).raw(fixed)
    }

    pub fn bytes(self, kind: u16, value: &[u8]) -> Self {
        self.nest(kind, |mut request| {
            request.0.extend(value);
            request
        })
    }

    pub fn u32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_ne_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    /// Adds nothing for `None`.
    pub fn ip(self, kind: u16, value: Option<IpAddr>) -> Self {
        match value {
            Some(address) => self.bytes(kind, &octets(address)),
            None => self,
        }
    }

    /// An attribute that holds whatever `fill` adds.
    pub fn nest(mut self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        let start = self.0.len();
        self.0.extend([0; 2].into_iter().chain(kind.to_ne_bytes()));
        let mut filled = fill(self);
        let len = (filled.0.len() - start) as u16;
        filled.0[start..start + 2].copy_from_slice(&len.to_ne_bytes());
        filled.raw(&[])
    }

    pub(crate) fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub(crate) fn finish(mut self, more_flags: i32, sequence: u32) -> Vec<u8> {
        let len = self.0.len() as u32;
        let flags = u16::from_ne_bytes([self.0[6], self.0[7]]) | more_flags as u16;
        self.0[..4].copy_from_slice(&len.to_ne_bytes());
        self.0[6..8].copy_from_slice(&flags.to_ne_bytes());
        self.0[8..12].copy_from_slice(&sequence.to_ne_bytes());
        self.0
    }
}

/// A run of attributes. It ends early at one that is malformed.
#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    /// Each kind, with the flags that share its field, and value.
    pub(crate) fn entries(mut self) -> impl Iterator<Item = (u16, &'a [u8])> {
        std::iter::from_fn(move || {
            let &[l0, l1, k0, k1] = self.0.first_chunk()?;
            let len = usize::from(u16::from_ne_bytes([l0, l1]));
            let value = self.0.get(4..len)?;
            self.0 = self.0.get(len.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([k0, k1]), value))
        })
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        let found = self.entries().find(|entry| entry.0 & TYPE_MASK == kind);
        found.map(|entry| entry.1)
    }

    pub fn u32(self, kind: u16) -> Option<u32> {
        u32_at(self.bytes(kind)?, 0)
    }

    pub fn text(self, kind: u16) -> Option<String> {
        let text = self.bytes(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub fn ip(self, kind: u16) -> Option<IpAddr> {
        ip(self.bytes(kind)?)
    }
}

pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub(crate) fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub(crate) fn family(address: IpAddr) -> u8 {
    match address {
        IpAddr::V4(_) => libc::AF_INET as u8,
        IpAddr::V6(_) => libc::AF_INET6 as u8,
    }
}

#[cfg(test)]
impl Request {
    /// What a dump would hold for this request.
    pub(crate) fn body(&self) -> &[u8] {
        &self.0[HEADER_LEN..]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_are_padded_and_nest() {
        let request = Request::new(0, 0, &[]).text(1, "eth10");
        let request = request.nest(2, |inner| inner.u32(3, 7));
        let expected = b"\x0a\0\x01\0eth10\0\0\0\x0c\0\x02\0\x08\0\x03\0\x07\0\0\0";
        assert_eq!(request.body(), expected);
        assert_eq!(Attributes(expected).text(1).unwrap(), "eth10");
        let inner = Attributes(Attributes(expected).bytes(2).unwrap());
        assert_eq!(inner.u32(3), Some(7));
    }

    #[test]
    fn a_bad_length_ends_the_run() {
        assert_eq!(Attributes(b"\0\0\x01\0").entries().count(), 0);
        assert_eq!(Attributes(b"\x09\0\x01\0abcd").entries().count(), 0);
    }
}
