use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;

use runxc_fuzz as fuzz;

use super::connection::CAPACITY;
use super::*;
use crate::seccomp::Kind;
use crate::virtio::driver::Driver;

const PORT: u32 = 1024;

struct Guest {
    driver: Driver,
    capacity: u32,
    forwarded: u32,
}

impl Guest {
    fn new(config: config::Vsock) -> Self {
        let mut driver = Driver::new(Kind::Devices, |watcher, _| Vsock::new(config, watcher));
        driver.start(0);
        Self {
            driver,
            capacity: CAPACITY,
            forwarded: 0,
        }
    }

    fn header(&self, host_port: u32, operation: u16) -> Header {
        Header {
            source: GUEST,
            destination: HOST,
            capacity: self.capacity,
            forwarded: self.forwarded,
            ..Header::to_guest(PORT, host_port, operation)
        }
    }

    fn send(&mut self, header: Header, data: &[u8]) {
        let len = data.len() as u32;
        self.driver
            .offer(TX, &[Header { len, ..header }.as_slice(), data], &[]);
        self.driver.settle().unwrap();
        self.driver.take(TX).unwrap();
    }

    fn signal(&mut self, host_port: u32, operation: u16, flags: u32) {
        self.send(
            Header {
                flags,
                ..self.header(host_port, operation)
            },
            &[],
        );
    }

    fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        if self.driver.outstanding(RX) == 0 {
            self.driver.offer(RX, &[], &[20, 30, 4090]);
        }
        self.driver.settle().unwrap();
        let mut packet = self.driver.take(RX)?;
        let data = packet.split_off(HEADER_LEN);
        let header = *Header::from_slice(&packet).unwrap();
        assert_eq!(header.len as usize, data.len());
        Some((header, data))
    }

    fn expect(&mut self, operation: u16) -> Header {
        let (header, _) = self.receive().unwrap();
        assert_eq!({ header.operation }, operation);
        header
    }

    fn dial(&mut self) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        self.driver
            .transport
            .with(|vsock: &mut Vsock| vsock.connect(theirs, PORT))
            .unwrap();
        ours.set_nonblocking(true).unwrap();
        ours
    }

    fn connect(&mut self) -> (UnixStream, u32) {
        let stream = self.dial();
        let port = self.expect(REQUEST).source_port;
        self.signal(port, RESPONSE, 0);
        (stream, port)
    }

    fn connections(&self) -> usize {
        self.driver
            .transport
            .with(|vsock: &mut Vsock| vsock.connections.len())
    }

    /// What the host can read, and whether the stream then ends.
    fn drain(&self, mut stream: &UnixStream) -> (Vec<u8>, bool) {
        let mut bytes = Vec::new();
        loop {
            let before = bytes.len();
            self.driver.settle().unwrap();
            match stream.read_to_end(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && bytes.len() > before => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return (bytes, false),
                _ => return (bytes, true),
            }
        }
    }
}

#[test]
fn a_listener_s_clients_wait_until_the_guest_is_ready() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let listeners = vec![(UnixListener::bind(&path).unwrap(), PORT)];
    let mut guest = Guest::new(config::Vsock {
        listeners,
        ready_port: Some(7),
    });
    let mut client = UnixStream::connect(path).unwrap();
    client.write_all(b"early").unwrap();
    guest.signal(8, REQUEST, 0);
    guest.expect(RESET);
    assert_eq!(guest.receive(), None);

    guest.signal(7, REQUEST, 0);
    guest.expect(RESET);
    let request = guest.expect(REQUEST);
    assert_eq!({ request.destination_port }, PORT);
    guest.signal(request.source_port, RESPONSE, 0);
    assert_eq!(guest.receive().unwrap().1, b"early");
}

#[test]
fn a_refused_connection_ends() {
    let mut guest = Guest::new(Default::default());
    let stream = guest.dial();
    let port = guest.expect(REQUEST).source_port;
    guest.signal(port, RESET, 0);
    assert_eq!(
        (guest.drain(&stream), guest.connections()),
        ((vec![], true), 0)
    );
}

#[test]
fn the_host_sends_no_more_than_the_guest_s_credit() {
    let mut guest = Guest::new(Default::default());
    guest.capacity = 4;
    let (mut stream, port) = guest.connect();
    stream.write_all(b"abcdefg").unwrap();
    drop(stream);
    let mut data = Vec::new();
    while let Some((_, bytes)) = guest.receive() {
        data.extend(bytes);
    }
    assert_eq!(data, b"abcd");
    guest.forwarded = 4;
    guest.signal(port, CREDIT_UPDATE, 0);
    assert_eq!(guest.receive().unwrap().1, b"efg");
    assert_eq!({ guest.expect(SHUTDOWN).flags }, NO_RECEIVE | NO_SEND);
    assert_eq!(guest.connections(), 0);
}

#[test]
fn each_direction_closes_on_its_own() {
    let mut guest = Guest::new(Default::default());
    let (stream, port) = guest.connect();
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!({ guest.expect(SHUTDOWN).flags }, NO_SEND);
    guest.send(guest.header(port, DATA), b"still open");
    assert_eq!(guest.drain(&stream), (b"still open".into(), false));

    let (mut stream, port) = guest.connect();
    guest.signal(port, SHUTDOWN, NO_SEND);
    assert_eq!(guest.drain(&stream), (vec![], true));
    stream.write_all(b"back").unwrap();
    assert_eq!(guest.receive().unwrap().1, b"back");
}

#[test]
fn all_that_the_guest_sent_before_closing_reaches_a_slow_reader() {
    let mut guest = Guest::new(Default::default());
    let (stream, port) = guest.connect();
    let (mut sent, mut credit) = (Vec::new(), CAPACITY as usize);
    while sent.len() < credit {
        let chunk = vec![(sent.len() >> 12) as u8; (credit - sent.len()).min(50_000)];
        guest.send(guest.header(port, DATA), &chunk);
        sent.extend(chunk);
        if let Some((update, _)) = guest.receive() {
            credit = (update.forwarded + update.capacity) as usize;
        }
    }
    assert!(sent.len() > CAPACITY as usize);
    guest.signal(port, SHUTDOWN, NO_RECEIVE | NO_SEND);
    guest.expect(RESET);
    assert!(guest.drain(&stream) == (sent, true));
    assert_eq!(guest.connections(), 0);
}

#[test]
fn a_guest_that_ignores_its_credit_or_lies_about_a_length_loses_that_connection() {
    let mut guest = Guest::new(Default::default());
    let [(flooded, first), (_lied_to, second), (healthy, third)] =
        [(); 3].map(|()| guest.connect());
    for _ in 0..100 {
        guest.send(guest.header(first, DATA), &[0; MAX_PAYLOAD]);
    }
    assert_eq!({ guest.expect(RESET).source_port }, first);
    let (received, ended) = guest.drain(&flooded);
    assert!(ended && received.len() < 100 * MAX_PAYLOAD);

    let lie = Header {
        len: u32::MAX,
        ..guest.header(second, DATA)
    };
    guest.driver.offer(TX, &[lie.as_slice()], &[]);
    assert_eq!({ guest.expect(RESET).source_port }, second);
    guest.send(guest.header(third, DATA), b"fine");
    assert_eq!(guest.drain(&healthy), (b"fine".into(), false));
}

#[test]
fn stray_packets_queue_a_bounded_number_of_replies() {
    let mut guest = Guest::new(Default::default());
    for port in 0..MAX_REPLIES as u32 + 10 {
        guest.signal(port, REQUEST, 0);
    }
    assert_eq!(std::iter::from_fn(|| guest.receive()).count(), MAX_REPLIES);
    assert_eq!(guest.connections(), 0);
}

#[test]
fn a_restored_guest_sees_its_connections_reset() {
    let (mut old, mut new) = (
        Guest::new(Default::default()),
        Guest::new(Default::default()),
    );
    let (_stream, port) = old.connect();
    new.driver.resume(&old.driver);
    assert_eq!({ new.expect(RESET).source_port }, port);
    assert_ne!(new.connect().1, port);
}

/// Valid and damaged packets on a few connections, beside one that only gets
/// valid ones and must carry every byte.
#[test]
fn fuzz_vsock() {
    fuzz::run(40, |rng| {
        let mut guest = Guest::new(Default::default());
        let (witness, witness_port) = guest.connect();
        let mut streams: Vec<_> = (0..3).map(|_| guest.connect()).collect();
        for _ in 0..200 {
            let index = rng.usize(..streams.len());
            let (stream, port) = &mut streams[index];
            match rng.u8(..16) {
                0 => drop(stream.shutdown(fuzz::pick(rng, &[Shutdown::Read, Shutdown::Write]))),
                1 => *stream = guest.dial(),
                2 | 3 => drop(stream.write(&fuzz::bytes(rng, 9000))),
                4 => drop(guest.drain(stream)),
                5..8 => match guest.receive() {
                    Some((header, _)) if header.operation == REQUEST => *port = header.source_port,
                    _ => {}
                },
                8 => {
                    let data = fuzz::bytes(rng, 100);
                    guest.send(guest.header(witness_port, DATA), &data);
                    assert_eq!(guest.drain(&witness), (data, false));
                }
                _ => {
                    let data = vec![0; fuzz::pick(rng, &[0, 1, 500, MAX_PAYLOAD, 3 * MAX_PAYLOAD])];
                    let operation = fuzz::pick(
                        rng,
                        &[
                            DATA,
                            DATA,
                            DATA,
                            DATA,
                            RESPONSE,
                            CREDIT_REQUEST,
                            CREDIT_UPDATE,
                            SHUTDOWN,
                        ],
                    );
                    let header = Header {
                        len: data.len() as u32,
                        flags: rng.u32(..4),
                        ..guest.header(*port, operation)
                    };
                    let mut bytes = header.as_slice().to_vec();
                    if rng.u8(..3) == 0 {
                        fuzz::mutate(rng, &mut bytes);
                        bytes.resize(HEADER_LEN, 0);
                    }
                    if Header::from_slice(&bytes).unwrap().destination_port != witness_port {
                        let (front, back) = bytes.split_at(rng.usize(..HEADER_LEN));
                        guest.driver.offer(TX, &[front, back, &data], &[]);
                        guest.driver.settle().unwrap();
                        guest.driver.take(TX).unwrap();
                    }
                }
            }
        }
    });
}
