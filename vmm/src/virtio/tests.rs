//! The transport and the queues, through the two simplest devices.

use runxc_fuzz as fuzz;
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, GuestAddress};

use super::driver::*;
use super::mmio::*;
use super::queue::QUEUE_SIZE;
use super::{Balloon, Fault, Net, Rng, StateError, Vsock};
use crate::exit::ExitReason;
use crate::seccomp::Kind;

fn entropy() -> Driver {
    let mut driver = Driver::new(Kind::Devices, |_, _| Ok(Rng));
    driver.start(0);
    driver
}

fn blamed(fault: Fault) -> Result<(), ExitReason> {
    Err(ExitReason::Failed(format!(
        "the guest gave virtio-rng {fault}"
    )))
}

#[test]
fn entropy_fills_scattered_buffers_and_is_bounded() {
    let mut driver = entropy();
    driver.offer(0, &[], &[5, 0, 27]);
    driver.offer(0, &[], &[1 << 20]);
    driver.settle().unwrap();
    let (first, second) = (driver.take(0).unwrap(), driver.take(0).unwrap());
    assert_eq!((first.len(), second.len()), (32, 256));
    assert_ne!(first, second[..32]);
}

#[test]
fn indices_wrap_around_without_a_lost_kick() {
    let mut driver = entropy();
    for _ in 0..140 {
        (0..QUEUE_SIZE).for_each(|_| driver.offer(0, &[], &[1]));
        driver.settle().unwrap();
        (0..QUEUE_SIZE).for_each(|_| assert_eq!(driver.take(0).unwrap().len(), 1));
    }
}

#[test]
fn the_guest_is_interrupted_only_at_the_index_it_names() {
    let mut driver = entropy();
    driver.poke(rings(0)[1] + 4 + 2 * u64::from(QUEUE_SIZE), 2u16);
    let interrupted = [(); 4].map(|()| {
        driver.offer(0, &[], &[1]);
        driver.settle().unwrap();
        driver.was_interrupted()
    });
    assert_eq!(interrupted, [false, false, true, false]);
}

#[test]
fn features_that_were_not_offered_are_refused() {
    let mut driver = entropy();
    for (features, status) in [(VERSION_1, FEATURES_OK), (0, 0), (VERSION_1 | 1, 0)] {
        driver.configure(features);
        assert_eq!(driver.get(STATUS), status);
    }
}

#[test]
fn a_queue_of_impossible_shape_ends_the_vm() {
    let used_ring = QUEUE_ADDRESSES + 32;
    let cases = [
        (QUEUE_SIZE_CHOSEN, 0),
        (QUEUE_SIZE_CHOSEN, 3),
        (QUEUE_SIZE_CHOSEN, 1024),
        (QUEUE_SIZE_CHOSEN, 0x1_0001),
        (QUEUE_ADDRESSES, 8),
        (used_ring, MEMORY as u32 - 16),
        (used_ring + 4, u32::MAX),
        (used_ring, rings(0)[1] as u32),
    ];
    for (register, value) in cases {
        let mut driver = entropy();
        driver.configure(VERSION_1);
        driver.set(QUEUE_SELECT, 0);
        driver.set(register, value);
        let outcome = driver
            .transport
            .write(STATUS, &(FEATURES_OK | DRIVER_OK).to_le_bytes());
        assert_eq!(outcome, blamed(Fault::Layout), "{register:#x} = {value:#x}");
    }
}

#[test]
fn a_malformed_chain_ends_the_vm() {
    let cases: [(&[_], _); 8] = [
        (&[(MEMORY, 1, WRITE)], Fault::Address),
        (&[(MEMORY - 1, 2, WRITE)], Fault::Address),
        (&[(u64::MAX, u32::MAX, WRITE)], Fault::Address),
        (&[(0, 1, WRITE), (0, 1, 0)], Fault::Chain),
        (&[(0, 17, INDIRECT)], Fault::Chain),
        (&[(0, 0, INDIRECT)], Fault::Chain),
        (&[(MEMORY - 16, 32, INDIRECT)], Fault::Address),
        (&[(rings(0)[0], 16, INDIRECT)], Fault::Chain),
    ];
    for (chain, fault) in cases {
        let mut driver = entropy();
        driver.offer_raw(0, chain);
        assert_eq!(driver.settle(), blamed(fault), "{chain:x?}");
    }
    for head in [0, QUEUE_SIZE] {
        let mut driver = entropy();
        driver.poke(rings(0)[0], Descriptor::new(0, 1, WRITE | NEXT, 0));
        driver.publish(0, head);
        assert_eq!(driver.settle(), blamed(Fault::Chain));
    }
    let driver = entropy();
    driver.poke(rings(0)[1] + 2, QUEUE_SIZE + 1);
    assert_eq!(driver.settle(), blamed(Fault::Overrun));
}

#[test]
fn reported_pages_are_freed_and_their_neighbours_kept() {
    let mut driver = Driver::new(Kind::Devices, |_, _| Ok(Balloon));
    driver.start(0);
    let start = MEMORY - 4 * 4096;
    driver
        .memory
        .write_slice(&[7; 4 * 4096], GuestAddress(start))
        .unwrap();
    driver.offer_raw(2, &[(start + 1, 3 * 4096, WRITE)]);
    driver.settle().unwrap();
    assert_eq!(driver.take(2), Some(vec![]));
    let pages = [0, 1, 2, 3].map(|page| driver.peek::<u8>(start + page * 4096 + 9));
    assert_eq!(pages, [7, 0, 0, 7]);
}

#[test]
fn a_restored_device_goes_on_where_it_was() {
    let mut old = entropy();
    old.offer(0, &[], &[1]);
    old.settle().unwrap();
    old.take(0).unwrap();
    old.offer(0, &[], &[2]);
    let mut new = Driver::new(Kind::Devices, |_, _| Ok(Rng));
    new.resume(&old);
    new.settle().unwrap();
    assert_eq!((new.take(0).unwrap().len(), new.take(0)), (2, None));
}

#[test]
fn a_restore_interrupts_only_a_driver_that_has_not_seen_everything() {
    for is_seen in [false, true] {
        let mut old = entropy();
        old.offer(0, &[], &[1]);
        old.settle().unwrap();
        old.poke(
            rings(0)[1] + 4 + 2 * u64::from(QUEUE_SIZE),
            u16::from(is_seen),
        );
        let mut new = Driver::new(Kind::Devices, |_, _| Ok(Rng));
        new.resume(&old);
        assert_eq!(new.was_interrupted(), !is_seen);
    }
}

#[test]
fn state_of_another_version_or_device_is_refused() {
    let driver = entropy();
    let mut saved = driver.transport.save().unwrap();
    saved.version += 1;
    assert!(matches!(
        driver.transport.restore(&saved),
        Err(StateError::Mismatch { version: 2, .. })
    ));
    let balloon = Driver::new(Kind::Devices, |_, _| Ok(Balloon))
        .transport
        .save()
        .unwrap();
    let vsock = Driver::new(Kind::Devices, |watcher, _| {
        Vsock::new(Default::default(), watcher)
    });
    assert!(matches!(
        vsock.transport.restore(&balloon),
        Err(StateError::Mismatch { .. })
    ));
}

fn any_device(rng: &mut fuzz::Input) -> Driver {
    let mut driver = match rng.u8(..4) {
        0 => Driver::new(Kind::Devices, |_, _| Ok(Rng)),
        1 => Driver::new(Kind::Devices, |_, _| Ok(Balloon)),
        2 => Driver::new(Kind::Devices, |watcher, _| Ok(Net::new(watcher))),
        _ => Driver::new(Kind::Devices, |watcher, _| {
            Vsock::new(Default::default(), watcher)
        }),
    };
    driver.start(0);
    driver
}

/// Random registers, descriptors and rings. Buffers may overlap the rings.
#[test]
fn fuzz_transport() {
    fuzz::run(200, |rng| {
        let mut driver = any_device(rng);
        for _ in 0..100 {
            let queue = rng.usize(..3);
            let place = |rng: &mut fuzz::Input| match rng.u8(..8) {
                0 => fuzz::number(rng),
                1 => MEMORY - rng.u64(..5000),
                _ => fuzz::pick(rng, &rings(queue)) + 16 * rng.u64(..8),
            };
            let mut outcome = Ok(());
            match rng.u8(..12) {
                0 => driver
                    .transport
                    .read(rng.u64(..0x1000), &mut fuzz::bytes(rng, 8)),
                1 => {
                    outcome = driver
                        .transport
                        .write(rng.u64(..0x1000), &fuzz::bytes(rng, 8))
                }
                2 => driver.configure(VERSION_1),
                3..6 => {
                    let value = fuzz::number(rng) as u32;
                    outcome = driver
                        .transport
                        .write(4 * rng.u64(..0x30), &value.to_le_bytes());
                }
                6 => outcome = driver.transport.write(STATUS, &15u32.to_le_bytes()),
                7 => driver.poke(
                    fuzz::pick(rng, &rings(queue)) + 2 * rng.u64(..40),
                    fuzz::number(rng) as u16,
                ),
                _ => {
                    let buffer = |rng: &mut fuzz::Input| {
                        let len = if rng.u8(..8) == 0 {
                            fuzz::number(rng) as u32
                        } else {
                            16 * rng.u32(..9)
                        };
                        (
                            place(rng),
                            len,
                            fuzz::pick(rng, &[0, 0, WRITE, WRITE, WRITE, INDIRECT, NEXT]),
                        )
                    };
                    let chain: Vec<_> = (0..rng.u8(1..4)).map(|_| buffer(rng)).collect();
                    driver.offer_raw(queue, &chain);
                }
            }
            if let Err(reason) = outcome.and_then(|()| driver.settle()) {
                assert!(
                    reason.to_string().contains("the guest gave virtio-"),
                    "{reason}"
                );
                driver.start(0);
            }
        }
    });
}

#[test]
fn fuzz_saved_state() {
    fuzz::run(100, |rng| {
        let mut driver = any_device(rng);
        let good = driver.transport.save().unwrap();
        for _ in 0..50 {
            let mut saved = good.clone();
            fuzz::mutate(rng, &mut saved.payload);
            if driver.transport.restore(&saved).is_ok() {
                driver.offer(rng.usize(..3), &[], &[64]);
                let _ = driver.settle();
            }
        }
        driver.transport.restore(&good).unwrap();
        assert_eq!(driver.transport.save().unwrap(), good);
    });
}

#[test]
fn a_paused_device_rests_and_its_writes_are_noted() {
    let mut driver = entropy();
    driver.transport.track(true);
    driver.transport.pause().unwrap();
    driver.offer_raw(0, &[(101 * 4096 - 1, 2, WRITE)]);
    driver.settle().unwrap();
    assert_eq!(driver.take(0), None);

    driver.transport.resume();
    driver.settle().unwrap();
    assert_eq!(driver.take(0).unwrap().len(), 2);
    let mut written = crate::pages::PageSet::new(MEMORY / 4096);
    driver.transport.collect_writes(&mut written);
    let used_ring = rings(0)[2] / 4096;
    let pages: Vec<_> = std::iter::from_fn(|| written.pop(0)).collect();
    assert_eq!(pages, [used_ring, used_ring + 1, 100, 101]);
}
