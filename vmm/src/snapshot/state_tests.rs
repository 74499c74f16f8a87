//! Each part of a VM takes the state that the first release saved for it. KVM's parts are only decoded.

use std::fs::{self, File};
use std::sync::Arc;

use super::machine::Board;
use super::tests::from_hex;
use crate::config::{self, NIC_SLOTS, Share};
use crate::console::Console;
use crate::cpu::{Identity, VcpuState};
use crate::exit::Ending;
use crate::memory::{self, PAGE};
use crate::state::{Saved, State};
use crate::sync::event;
use crate::virtio::{Balloon, Fs, Net, Rng, Vsock, Worker};

const PAGES: u64 = 18944;
const CONTAINER: &str = "29c4eb6de09e49df";
const STATUS: u64 = 0x70;
const DRIVER_OK: u8 = 4;

/// The processor's, and the rest.
fn sections() -> (Vec<Saved>, Vec<Saved>) {
    postcard::from_bytes(&from_hex(include_str!("version-1-state.hex"))).unwrap()
}

#[track_caller]
fn assert_decodes<S: State>(saved: &Saved) {
    assert_eq!(&Saved::of(&saved.open::<S>().unwrap()).unwrap(), saved);
}

#[test]
fn the_processor_the_board_and_the_console() {
    let (processor, state) = sections();
    assert_decodes::<Identity>(&processor[0]);
    assert_decodes::<Board>(&state[0]);
    assert_decodes::<VcpuState>(&state[2]);
    let mut console = Console::new(event().unwrap(), None);
    assert_ne!(console.save().unwrap(), state[1]);
    console.restore(&state[1]).unwrap();
    assert_eq!(console.save().unwrap(), state[1]);
}

#[test]
fn every_virtio_device() {
    // The file server's umask must not be that of other tests.
    // SAFETY: affects only this thread's.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_FS) }, 0);
    let share = tempfile::tempdir().unwrap();
    let root = share.path().join(CONTAINER);
    fs::create_dir_all(root.join("bin")).unwrap();
    for name in ["bin/witness", "count"] {
        fs::write(root.join(name), "").unwrap();
    }
    let config = Share {
        tag: "runxc".into(),
        root: share.path().into(),
        proc_self_fd: File::open("/proc/self/fd").unwrap(),
    };
    let memory = memory::allocate(PAGES * PAGE).unwrap();
    let mut worker = Worker::new(&memory, &Arc::new(Ending::new().unwrap())).unwrap();
    let line = || Box::new(|| ());
    let mut devices = Vec::new();
    for _ in 0..NIC_SLOTS {
        devices.push(worker.add(line(), |watcher| Ok(Net::new(watcher))));
    }
    devices.extend([
        worker.add(line(), |watcher| {
            Vsock::new(config::Vsock::default(), watcher)
        }),
        worker.add(line(), |_| Ok(Rng)),
        worker.add(line(), |_| Ok(Balloon)),
        worker.add(line(), |watcher| {
            Fs::new(config, None, None, &memory, None, &watcher)
        }),
    ]);

    let saved = sections().1.split_off(3);
    assert_eq!(saved.len(), devices.len());
    let devices: Vec<_> = devices.into_iter().map(Result::unwrap).collect();
    for (index, (device, saved)) in devices.iter().zip(&saved).enumerate() {
        device.restore(saved).unwrap();
        let mut status = [0; 4];
        device.read(STATUS, &mut status);
        let is_empty_slot = (1..NIC_SLOTS.into()).contains(&index);
        assert_eq!(status[0] & DRIVER_OK == 0, is_empty_slot, "device {index}");
        // Files get new handles, and so the file server's next number differs.
        if index + 1 < devices.len() {
            assert_eq!(&device.save().unwrap(), saved, "device {index}");
        }
    }
    let count = File::open(root.join("count")).unwrap();
    devices.last().unwrap().take_up().unwrap();
    assert!(count.try_lock().is_err());
}
