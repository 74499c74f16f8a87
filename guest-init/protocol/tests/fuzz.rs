//! The host's end of the protocol, against a guest that sends anything.

use std::fmt::Debug;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;

use runxc_fuzz::{self as fuzz, Input, bytes, number, pick};
use runxc_protocol::*;

fn reply(rng: &mut Input) -> Reply {
    let process = |rng: &mut Input| ProcessInfo {
        pid: number(rng) as u32,
        parent: 0,
        uid: 0,
        cpu_time: std::time::Duration::new(number(rng), 999_999_999),
        command: bytes(rng, 20).into(),
    };
    match rng.u8(..4) {
        0 => Reply::Done,
        1 => Reply::Stats(Stats::default()),
        2 => Reply::Processes((0..rng.u8(..4)).map(|_| process(rng)).collect()),
        _ => Reply::Failed(Failure::new(String::from_utf8_lossy(&bytes(rng, 200)))),
    }
}

fn event(rng: &mut Input) -> FromProcess {
    let most = pick(rng, &[10, 10, MAX_CHUNK]);
    let stream = if rng.u8(..50) == 0 {
        number(rng) as u32
    } else {
        3
    };
    match rng.u8(..60) {
        0 => FromProcess::Exited(Exit::Signal(rng.u8(..))),
        1 => FromProcess::OutOfMemory,
        2 => FromProcess::Stream(stream, StreamEvent::End),
        3 => FromProcess::Stream(stream, StreamEvent::Broken),
        4..20 => FromProcess::Stream(stream, StreamEvent::Consumed(number(rng) as u32)),
        _ => FromProcess::Stream(stream, StreamEvent::Data(bytes(rng, most).into())),
    }
}

/// Both decoders must agree on a damaged frame.
fn damage<M: Message + Debug + PartialEq>(rng: &mut Input, message: M) -> Option<M> {
    let mut frame = encode(&message).unwrap();
    assert_eq!(decode(&frame).unwrap(), Some((message, frame.len())));
    fuzz::mutate(rng, &mut frame);
    let whole = decode::<M>(&frame)
        .ok()
        .flatten()
        .map(|(message, _)| message);
    assert_eq!(receive::<M>(&mut &frame[..]).ok(), whole);
    whole
}

#[test]
fn fuzz_frames() {
    fuzz::run(5000, |rng| {
        let query = DnsMessage {
            id: rng.u32(..),
            tcp: rng.bool(),
            payload: bytes(rng, 99).into(),
        };
        let (reply, event) = (reply(rng), event(rng));
        damage(rng, query);
        damage(rng, event);
        let progress = Progress::Left(number(rng));
        damage(rng, progress);
        if let Some(Reply::Failed(failure)) = damage(rng, reply) {
            assert!(!failure.to_string().contains(char::is_control));
        }
    });
}

/// The session ends when the guest's side closes, though the guest never reads,
/// and passes on no bytes but those that were sent.
#[test]
fn fuzz_session() {
    fuzz::run(200, |rng| {
        let (mut wire, mut sent) = (Vec::new(), Vec::new());
        for _ in 0..rng.u8(..40) {
            let event = event(rng);
            wire.extend(encode(&event).unwrap());
            if let FromProcess::Stream(3, StreamEvent::Data(data)) = event {
                sent.extend(data);
            }
        }
        let intact = rng.bool();
        if !intact {
            fuzz::mutate(rng, &mut wire);
        }
        let (host, guest) = UnixStream::pair().unwrap();
        let (mut printed, sink) = io::pipe().unwrap();
        let mut session = Session::new(host).unwrap();
        session
            .input(3, io::repeat(0))
            .and(session.output(3, sink))
            .unwrap();
        let mut output = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| {
                (&guest)
                    .write_all(&wire)
                    .and(guest.shutdown(Shutdown::Write))
            });
            scope.spawn(|| printed.read_to_end(&mut output));
            let _ = session.wait(|| ());
        });
        assert!(output.len() <= wire.len());
        assert!(!intact || sent.starts_with(&output));
    });
}
