//! What the host takes from a guest is bounded.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use runxc_protocol::*;

#[test]
fn a_failure_is_shown_short() {
    assert_eq!(Failure::new("x".repeat(99_999)).to_string().len(), 2048);
}

#[test]
fn output_beyond_the_window_ends_the_session() {
    let (host, mut guest) = UnixStream::pair().unwrap();
    let (unread, sink) = io::pipe().unwrap();
    let mut session = Session::new(host).unwrap();
    session.output(1, sink).unwrap();
    let chunk = StreamEvent::Data(vec![0; MAX_CHUNK].into());
    let frame = encode(&FromProcess::Stream(1, chunk)).unwrap();
    let flood = thread::spawn(move || {
        let sent = (0..100)
            .take_while(|_| guest.write_all(&frame).is_ok())
            .count();
        drop(unread);
        sent
    });
    assert!(matches!(session.wait(|| ()), Err(Error::Violation(_))));
    assert!(flood.join().unwrap() < 100);
}

#[test]
fn a_task_is_told_from_a_request_and_from_an_older_guest_s_answer() {
    let opening = |frame: Vec<u8>| receive_opening(&mut &frame[..]).unwrap();
    assert_eq!(
        opening(encode(&Task::WriteBack {}).unwrap()),
        Opening::Task(Task::WriteBack {})
    );
    assert_eq!(
        opening(encode(&Request::Compact).unwrap()),
        Opening::Request(Request::Compact)
    );
    let refusal = encode(&Reply::Failed(Failure::new("unknown"))).unwrap();
    assert!(matches!(
        receive::<Progress>(&mut &refusal[..]),
        Err(Error::Version(1))
    ));
}
