//! Calls systemd's manager. As for systemctl, no D-Bus daemon need be running.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustbus::message_builder::{MarshalledMessage, MessageBuilder, MessageType};
use rustbus::wire::unmarshal::{
    HEADER_LEN, unmarshal_dynamic_header, unmarshal_header, unmarshal_next_message,
};

use super::PATIENCE;

/// The identity is left to the socket: in a user namespace our own user ID is not the one that
/// systemd sees, so rustbus's greeting would be refused.
const GREETING: &[u8] = b"\0AUTH EXTERNAL\r\nDATA\r\nBEGIN\r\n";

pub fn method(name: &str) -> MarshalledMessage {
    let call = MessageBuilder::new()
        .call(name)
        .at("org.freedesktop.systemd1");
    let call = call.on("/org/freedesktop/systemd1");
    call.with_interface("org.freedesktop.systemd1.Manager")
        .build()
}

/// Fails with systemd's own words if it refuses.
pub fn call(is_user: bool, request: &MarshalledMessage) -> io::Result<()> {
    let (dir, bus) = match is_user {
        true => (runxc_sys::runtime_dir(), "bus"),
        false => (PathBuf::from("/run"), "dbus/system_bus_socket"),
    };
    // From another PID namespace only the bus may be in reach.
    let direct = UnixStream::connect(dir.join("systemd/private"));
    let is_bus = direct.is_err();
    let socket = direct.or_else(|_| UnixStream::connect(dir.join(bus)));
    let socket = socket.map_err(|error| {
        io::Error::other(format!("it has no socket in {}: {error}", dir.display()))
    })?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut link = BufReader::new(socket);
    link.get_mut().write_all(GREETING)?;
    let answer = link
        .by_ref()
        .lines()
        .find(|line| !matches!(line, Ok(line) if line == "DATA"));
    if !answer
        .transpose()?
        .is_some_and(|line| line.starts_with("OK"))
    {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    if is_bus {
        exchange(&mut link, &rustbus::standard_messages::hello(), 1)?;
    }
    exchange(&mut link, request, 2)
}

fn exchange(
    link: &mut BufReader<UnixStream>,
    request: &MarshalledMessage,
    serial: u32,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    rustbus::wire::marshal::marshal(request, serial, &mut bytes).map_err(io::Error::other)?;
    link.get_mut()
        .write_all(&[&bytes, request.get_buf()].concat())?;
    loop {
        let mut reply = receive(link)?;
        match (reply.dynheader.response_serial == Some(serial), reply.typ) {
            (true, MessageType::Error) => {
                let name = reply.dynheader.error_name.take().unwrap_or_default();
                return Err(io::Error::other(
                    reply.body.parser().get::<String>().unwrap_or(name),
                ));
            }
            (true, _) => return Ok(()),
            // A signal.
            (false, _) => {}
        }
    }
}

fn receive(link: &mut impl Read) -> io::Result<MarshalledMessage> {
    let mut bytes = vec![0; HEADER_LEN + 4];
    link.read_exact(&mut bytes)?;
    let (_, header) = unmarshal_header(&bytes, 0).map_err(io::Error::other)?;
    let fields = rustbus::wire::util::parse_u32(&bytes[HEADER_LEN..], header.byteorder);
    let fields = u64::from(fields.map_err(io::Error::other)?.1).next_multiple_of(8);
    link.take(fields + u64::from(header.body_len))
        .read_to_end(&mut bytes)?;
    let parse = |(len, fields)| unmarshal_next_message(&header, fields, &bytes, HEADER_LEN + len);
    let message = unmarshal_dynamic_header(&header, &bytes, HEADER_LEN).and_then(parse);
    Ok(message.map_err(io::Error::other)?.1)
}
