//! Hosts and guests of different releases.

use std::os::unix::net::UnixStream;

use ciborium::{Value, cbor};
use runxc_protocol::*;

fn frame(message: Value) -> Vec<u8> {
    let mut body = Vec::new();
    ciborium::into_writer(&message, &mut body).unwrap();
    [&[2, 0][..], &(body.len() as u32).to_le_bytes(), &body].concat()
}

fn hello_answered_with(answer: Vec<u8>) -> Features {
    let (mut host, mut guest) = UnixStream::pair().unwrap();
    std::io::Write::write_all(&mut guest, &answer).unwrap();
    hello(&mut host).unwrap()
}

#[test]
fn the_first_release_s_guest_has_no_features() {
    let refusal = encode(&Reply::Failed(Failure::new("protocol 2 and 1"))).unwrap();
    assert_eq!(hello_answered_with(refusal), Features::empty());
}

#[test]
fn a_later_guest_s_bits_and_fields_are_skipped() {
    let answer = cbor!({"Hello" => {"features" => (1u64 << 40 | 1), "release" => [9, 9]}});
    assert_eq!(
        hello_answered_with(frame(answer.unwrap())),
        Features::WRITE_BACK
    );
}

#[test]
fn a_later_host_s_field_is_skipped_and_its_task_is_told_apart() {
    let opening = |message| receive_opening(&mut &frame(message)[..]).unwrap();
    let known = cbor!({"RefreshFiles" => {"depth" => 3, "id" => "c"}}).unwrap();
    assert_eq!(
        opening(known),
        Opening::Task(Task::RefreshFiles { id: "c".into() })
    );
    assert_eq!(
        opening(cbor!({"Hibernate" => {}}).unwrap()),
        Opening::UnknownTask
    );
}
