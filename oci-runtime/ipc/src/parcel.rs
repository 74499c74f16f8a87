//! Hands a trusted process a value of any size, together with the descriptors in it.
//!
//! A parcel is a socket with messages waiting. They carry the descriptors, the last of which is a
//! file with the value as JSON. Mark each field that is a descriptor `#[serde(with = "parcel::fd")]`.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::{Channel, MAX_FDS, send_bytes};

thread_local! {
    /// Those of the parcel that this thread is packing or unpacking. The JSON has their indices.
    static FDS: RefCell<Vec<Option<OwnedFd>>> = const { RefCell::new(Vec::new()) };
}

pub fn pack(value: &impl Serialize) -> io::Result<OwnedFd> {
    let (text, fds) = (serde_json::to_vec(value), FDS.take());
    let mut file = File::from(memfd_create("parcel", MemfdFlags::CLOEXEC)?);
    file.write_all(&text?)?;
    file.rewind()?;
    let fds = fds.iter().flatten().map(AsFd::as_fd);
    let fds: Vec<_> = fds.chain([file.as_fd()]).collect();
    let (sender, parcel) = Channel::pair()?;
    for chunk in fds.chunks(MAX_FDS) {
        send_bytes(sender.as_fd(), b"+", chunk)?;
    }
    Ok(parcel.into())
}

pub fn unpack<T: DeserializeOwned>(parcel: impl AsFd) -> io::Result<T> {
    let (mut fds, mut text) = (Vec::new(), Vec::new());
    while receive(&parcel, &mut fds)? {}
    File::from(fds.pop().ok_or(io::ErrorKind::InvalidData)?).read_to_end(&mut text)?;
    FDS.set(fds.into_iter().map(Some).collect());
    let value = serde_json::from_slice(&text);
    FDS.take();
    Ok(value?)
}

/// Returns whether there was another message.
fn receive(parcel: impl AsFd, fds: &mut Vec<OwnedFd>) -> io::Result<bool> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let received = match recvmsg(
        parcel,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        flags,
    ) {
        Err(Errno::AGAIN) => return Ok(false),
        received => received?,
    };
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(more) = message {
            fds.extend(more);
        }
    }
    Ok(received.bytes > 0)
}

/// For a field that owns a descriptor.
pub mod fd {
    use serde::{Deserializer, Serializer, de};

    use super::*;

    pub fn serialize<S: Serializer>(fd: &impl AsFd, to: S) -> Result<S::Ok, S::Error> {
        optional_fd::serialize(&Some(fd), to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: From<OwnedFd>>(
        from: D,
    ) -> Result<T, D::Error> {
        optional_fd::deserialize(from)?.ok_or_else(|| de::Error::custom("a descriptor is missing"))
    }
}

/// For a field that may own one.
pub mod optional_fd {
    use serde::{Deserialize, Deserializer, Serializer, de, ser};

    use super::*;

    pub fn serialize<S: Serializer>(fd: &Option<impl AsFd>, to: S) -> Result<S::Ok, S::Error> {
        let Some(fd) = fd else {
            return to.serialize_none();
        };
        let copy = fd
            .as_fd()
            .try_clone_to_owned()
            .map_err(ser::Error::custom)?;
        to.serialize_some(&FDS.with_borrow_mut(|fds| {
            fds.push(Some(copy));
            fds.len() - 1
        }))
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: From<OwnedFd>>(
        from: D,
    ) -> Result<Option<T>, D::Error> {
        let take = |index: usize| {
            let fd = FDS.with_borrow_mut(|fds| fds.get_mut(index)?.take());
            fd.map(T::from)
                .ok_or_else(|| de::Error::custom("a descriptor did not arrive"))
        };
        Option::deserialize(from)?.map(take).transpose()
    }
}

#[test]
fn more_descriptors_and_text_than_one_message_holds_arrive_in_their_places() {
    #[derive(Serialize, serde::Deserialize)]
    struct Item(#[serde(with = "optional_fd")] Option<File>, String);

    let item = |number: u64| {
        let file = tempfile::tempfile().unwrap();
        file.set_len(number).unwrap();
        Item((number != 7).then_some(file), "x".repeat(1000))
    };
    let parcel = pack(&Vec::from_iter((0..300).map(item))).unwrap();
    let items: Vec<Item> = unpack(parcel).unwrap();
    let sizes = items
        .iter()
        .map(|item| Some(item.0.as_ref()?.metadata().unwrap().len()));
    assert!(sizes.eq((0..300).map(|number| (number != 7).then_some(number))));
}
