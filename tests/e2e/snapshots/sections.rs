//! Snapshots as a VMM with other devices would write them. They are edited here by the layout in
//! docs/snapshots.md, without the VMM's code.

use std::collections::BTreeMap;
use std::fs;

use runxc_tests::{Container, Counter, Run};

/// The label, the number of pages, the extents, the memory's checksum, the processor and the state.
type Index = (Vec<u8>, u64, Vec<(u64, u64)>, u32, Vec<u8>, Vec<u8>);
/// Whether it is required, and then its kind, version and payload.
type Section = (bool, String, u16, Vec<u8>);
type Sections = BTreeMap<String, Section>;

fn edited(snapshot: &[u8], edit: impl FnOnce(&mut Sections)) -> Vec<u8> {
    assert_eq!(snapshot[..12], *b"RUNXCSNP\x02\0\0\0");
    let offset = u64::from_le_bytes(snapshot[16..24].try_into().unwrap());
    let (start, index) = snapshot.split_at(offset as usize);
    let mut index: Index = postcard::from_bytes(index).unwrap();
    let mut sections = postcard::from_bytes(&index.5).unwrap();
    edit(&mut sections);
    index.5 = postcard::to_stdvec(&sections).unwrap();
    let index = postcard::to_stdvec(&index).unwrap();

    let mut file = [start, &index].concat();
    file[24..32].copy_from_slice(&(index.len() as u64).to_le_bytes());
    let mut checksum = crc32fast::Hasher::new_with_initial(1);
    checksum.update(&file[16..32]);
    checksum.update(&index);
    file[12..16].copy_from_slice(&checksum.finalize().to_le_bytes());
    file
}

#[test]
fn a_missing_device_and_an_optional_section_are_accepted_and_a_required_one_is_named() {
    let (container, counter) = Counter::in_container(Container::busybox(), "count");
    let mut running = container.spawn();
    running.wait_for("ready");
    container.command(&["checkpoint"]).run().ok();
    running.wait().exits_with(137);
    let path = container.bundle().join("checkpoint/runxc.snapshot");
    let restore = |edit: &dyn Fn(&mut Sections), snapshot: &[u8]| {
        fs::write(&path, edited(snapshot, edit)).unwrap();
        container.command(&["restore", "--detach"]).run()
    };
    let add = |is_required| {
        move |sections: &mut Sections| {
            sections.insert("tpm0".into(), (is_required, "tpm".into(), 1, vec![1, 2, 3]));
        }
    };

    let snapshot = fs::read(&path).unwrap();
    restore(&add(true), &snapshot).fails_with(r#"the saved state needs "tpm0""#);
    assert_eq!(container.status(), "absent");
    restore(&add(false), &snapshot).ok();
    counter.assert_goes_on();

    container.command(&["checkpoint"]).run().ok();
    container.command(&["delete", "--force"]).run().ok();
    let remove = |sections: &mut Sections| drop(sections.remove("net7").unwrap());
    restore(&remove, &fs::read(&path).unwrap()).ok();
    counter.assert_goes_on();
    assert_eq!(container.exec("echo answered").ok(), "answered");
}
