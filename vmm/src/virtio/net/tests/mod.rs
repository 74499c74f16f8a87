//! A datagram socket stands in for the tap.

mod coalesce;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use runxc_fuzz as fuzz;

use super::*;
use crate::seccomp::Kind;
use crate::virtio::driver::Driver;
use crate::virtio::mmio::{CONFIG, DEVICE_ID};

const OUR_MAC: [u8; 6] = [2, 0, 0, 0xaa, 0xbb, 0xcc];

fn slot() -> Driver {
    Driver::new(Kind::Devices, |watcher, _| Ok(Net::new(watcher)))
}

fn plug(driver: &Driver) -> UnixDatagram {
    let (tap, wire) = UnixDatagram::pair().unwrap();
    tap.set_nonblocking(true)
        .and(wire.set_nonblocking(true))
        .unwrap();
    let nic = Nic {
        tap: OwnedFd::from(tap).into(),
        mac: OUR_MAC,
    };
    driver
        .transport
        .with(|net: &mut Net| net.link_to(nic))
        .unwrap();
    wire
}

fn transmit(driver: &mut Driver, wire: &UnixDatagram, packet: &[u8]) -> Option<Vec<u8>> {
    let (front, back) = packet.split_at(packet.len() / 3);
    driver.offer(TX, &[front, back], &[]);
    driver.settle().unwrap();
    driver.take(TX).unwrap();
    let mut received = vec![0; 2 * MAX_PACKET];
    let len = wire.recv(&mut received).ok()?;
    Some(received[..len].into())
}

/// Asks for a checksum from `start` on, in a frame with this type and IPv6 next header.
fn offloaded(kind: u16, protocol: u8, start: u8) -> Vec<u8> {
    let mut packet = vec![0; 100];
    (packet[0], packet[6], packet[HEADER_LEN + 20]) = (1, start, protocol);
    packet[HEADER_LEN + 12..][..2].copy_from_slice(&kind.to_be_bytes());
    packet
}

#[test]
fn a_checksum_aimed_at_the_sender_s_addresses_is_dropped() {
    let mut driver = slot();
    let wire = plug(&driver);
    driver.start(0);
    let cases = [
        (0x0800, 0, 34, true),
        (0x0800, 0, 26, false),
        (0x0800, 0, 6, false),
        (0x0806, 0, 40, false),
        (0x86dd, 6, 54, true),
        (0x86dd, 6, 36, false),
        (0x86dd, 58, 54, false),
    ];
    for (kind, protocol, start, passes) in cases {
        let mut packet = offloaded(kind, protocol, start);
        assert_eq!(
            transmit(&mut driver, &wire, &packet).is_some(),
            passes,
            "{kind:x} {start}"
        );
        packet[0] = 0;
        assert_eq!(transmit(&mut driver, &wire, &packet), Some(packet));
    }
}

#[test]
fn a_large_frame_waits_for_enough_buffers_and_comes_whole() {
    let mut driver = slot();
    let wire = plug(&driver);
    driver.start(MERGE_BUFFERS);
    let mut packet: Vec<u8> = (0..2500).map(|index| index as u8).collect();
    wire.send(&packet).unwrap();
    for _ in 0..3 {
        assert_eq!(driver.take(RX), None);
        driver.offer(RX, &[], &[1000]);
        driver.settle().unwrap();
    }
    packet[BUFFER_COUNT].copy_from_slice(&[3, 0]);
    assert_eq!([(); 3].map(|()| driver.take(RX).unwrap()).concat(), packet);
}

#[test]
fn a_run_of_large_frames_takes_only_the_buffers_that_it_fills() {
    let mut driver = slot();
    let wire = plug(&driver);
    driver.start(MERGE_BUFFERS);
    for _ in 0..60 {
        driver.offer(RX, &[], &[96, 4000]);
    }
    let lengths = [9000, MAX_PACKET, 8192, 20_000, 100, 9000, 9000];
    let packet = |len: usize| {
        (0..len)
            .map(|at| (at % 251 + len) as u8)
            .collect::<Vec<_>>()
    };
    for batch in lengths.chunks(4) {
        for &len in batch {
            wire.send(&packet(len)).unwrap();
        }
        driver.settle().unwrap();
        for &len in batch {
            let (mut expected, parts) = (packet(len), len.div_ceil(4096));
            expected[BUFFER_COUNT].copy_from_slice(&[parts as u8, 0]);
            let received = (0..parts).flat_map(|_| driver.take(RX).unwrap());
            assert!(received.eq(expected), "{len}");
        }
        assert_eq!(driver.take(RX), None);
    }
}

#[test]
fn a_frame_that_can_never_fit_does_not_block_the_next() {
    let mut driver = slot();
    let wire = plug(&driver);
    driver.start(0);
    wire.send(&[0; 101]).and(wire.send(&[0; 100])).unwrap();
    driver.offer(RX, &[], &[100]);
    driver.settle().unwrap();
    assert_eq!(driver.take(RX).unwrap().len(), 100);
}

#[test]
fn a_backlog_ends_with_its_own_frames() {
    let mut driver = slot();
    let _wire = plug(&driver);
    driver.start(0);
    let mut send = || {
        driver.settle().unwrap();
        assert!(driver.transport.backlog(TX).is_none());
        driver.offer(TX, &[&[0; 60]], &[]);
        driver.transport.backlog(TX).unwrap()
    };
    let (first, second) = (send(), send());
    assert!(first.remains_in(first) && !first.remains_in(second));
    driver.transport.pause().unwrap();
    assert!(driver.transport.backlog(TX).is_none());
}

#[test]
fn a_slot_is_filled_emptied_and_filled_again() {
    let mut driver = slot();
    for _ in 0..2 {
        assert_eq!(driver.get(DEVICE_ID), 0);
        let wire = plug(&driver);
        assert_eq!(
            (driver.get(DEVICE_ID), driver.get(CONFIG)),
            (1, 0xaa00_0002)
        );
        driver.start(0);
        assert!(transmit(&mut driver, &wire, &[0; 60]).is_some());

        let saved = driver.transport.save().unwrap();
        driver.transport.restore(&saved).unwrap();
        driver.transport.with(Net::detach).unwrap();
        assert!(wire.send(b"the tap is closed").is_err());
        assert_eq!(transmit(&mut driver, &wire, &[0; 60]), None);
    }
    assert!(driver.transport.with(Net::detach).is_err());
}

/// Frames of any size into buffers of any size: each comes whole and in order.
#[test]
fn fuzz_net() {
    fuzz::run(40, |rng| {
        let mut driver = slot();
        let wire = plug(&driver);
        driver.start(
            MERGE_BUFFERS | (rng.u64(..) & (GUEST_CSUM | GUEST_TSO4 | GUEST_TSO6 | GUEST_ECN)),
        );
        for _ in 0..30 {
            let most = fuzz::pick(rng, &[30, 1500, MAX_PACKET + 9]);
            let packet = fuzz::bytes(rng, most);
            let passes = packet.len() <= MAX_PACKET && checksum::spares_the_sender(&packet);
            assert!(transmit(&mut driver, &wire, &packet).as_ref() == passes.then_some(&packet));

            let mut aimed = offloaded(fuzz::pick(rng, &[0x0800, 0x0806, 0x86dd]), 6, rng.u8(..60));
            fuzz::mutate(rng, &mut aimed);
            if let Some(sent) = transmit(&mut driver, &wire, &aimed) {
                assert!(sent[0] & 1 == 0 || u16::from_le_bytes([sent[6], sent[7]]) >= 34);
            }
            if !(HEADER_LEN..=MAX_PACKET).contains(&packet.len()) {
                continue;
            }
            wire.send(&packet).unwrap();
            let mut received = loop {
                driver.settle().unwrap();
                if let Some(first) = driver.take(RX) {
                    break first;
                }
                driver.offer(RX, &[], &[rng.usize(..20), rng.usize(HEADER_LEN..8000)]);
            };
            for _ in 1..u16::from_le_bytes([received[10], received[11]]) {
                received.extend(driver.take(RX).unwrap());
            }
            assert!(received[..10] == packet[..10] && received[12..] == packet[12..]);
        }
    });
}
