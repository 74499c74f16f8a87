//! The header of a vsock packet.

pub const HOST: u64 = 2;
/// No other VM can be reached, so all guests have the same address.
pub const GUEST: u64 = 3;
pub const STREAM: u16 = 1;

pub const REQUEST: u16 = 1;
pub const RESPONSE: u16 = 2;
pub const RESET: u16 = 3;
pub const SHUTDOWN: u16 = 4;
pub const DATA: u16 = 5;
pub const CREDIT_UPDATE: u16 = 6;
pub const CREDIT_REQUEST: u16 = 7;

/// The flags of a shutdown.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;

pub const HEADER_LEN: usize = 44;
pub const MAX_PAYLOAD: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C, packed)]
pub struct Header {
    pub source: u64,
    pub destination: u64,
    pub source_port: u32,
    pub destination_port: u32,
    pub len: u32,
    pub socket_type: u16,
    pub operation: u16,
    pub flags: u32,
    /// The size of the sender's receive buffer.
    pub capacity: u32,
    /// How many bytes have left that buffer so far.
    pub forwarded: u32,
}

const _: () = assert!(size_of::<Header>() == HEADER_LEN);

// SAFETY: only integers, and no padding.
unsafe impl vm_memory::ByteValued for Header {}

impl Header {
    pub fn to_guest(host_port: u32, guest_port: u32, operation: u16) -> Self {
        Self {
            source: HOST,
            destination: GUEST,
            source_port: host_port,
            destination_port: guest_port,
            socket_type: STREAM,
            operation,
            ..Self::default()
        }
    }
}
