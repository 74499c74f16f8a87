use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::fs::FileExt;

use runxc_fuzz as fuzz;

use super::batch::Piece;
use super::sections::Format;
use super::{Snapshot, SnapshotWriter};
use crate::error::Error;

const PAGES: u64 = 1024;
const CONTENT: [(u64, u8); 3] = [(1, 0x11), (3, 0x33), (900, 0x99)];

fn batch() -> Vec<u8> {
    batch_in(Format::V1)
}

fn batch_in(format: Format) -> Vec<u8> {
    let mut batch = Vec::new();
    Piece::Processor(b"processor").append_to(&mut batch);
    for (page, byte) in CONTENT {
        Piece::Page(page, &[byte; 4096]).append_to(&mut batch);
    }
    for piece in [
        Piece::State(format, b"sta"),
        Piece::State(format, b"te"),
        Piece::End,
    ] {
        piece.append_to(&mut batch);
    }
    batch
}

fn write(batch: &[u8]) -> Result<Vec<u8>, Error> {
    let (mut file, mut bytes) = (tempfile::tempfile().unwrap(), Vec::new());
    SnapshotWriter::new(&file, PAGES * 4096, b"label".into())?.accept(batch)?;
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    Ok(bytes)
}

fn open(bytes: &[u8]) -> Result<Snapshot, Error> {
    let mut file: File = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Snapshot::open(file)
}

fn golden() -> Vec<u8> {
    from_hex(include_str!("version-1.hex"))
}

/// A fixture has lines of hexadecimal bytes, in which `XX*N` stands for N of one.
pub fn from_hex(fixture: &str) -> Vec<u8> {
    let lines = fixture.lines();
    let words = lines.flat_map(|line| line.split('#').next().unwrap().split_whitespace());
    let run = |word: &str| {
        let (byte, count) = word.split_once('*').unwrap_or((word, "1"));
        vec![u8::from_str_radix(byte, 16).unwrap(); count.parse().unwrap()]
    };
    words.flat_map(run).collect()
}

#[test]
fn version_1_is_written_and_read_as_the_fixture_has_it() {
    assert!(write(&batch()).unwrap() == golden());
    let snapshot = open(&golden()).unwrap();
    assert_eq!(snapshot.label(), b"label");
    assert_eq!(snapshot.index.processor, b"processor");
    assert_eq!(snapshot.index.state, b"state");
    let mut stored = Vec::new();
    for (extent, offset) in snapshot.extents() {
        for (page, offset) in extent.zip((offset..).step_by(4096)) {
            let mut byte = [0];
            snapshot.file.read_exact_at(&mut byte, offset).unwrap();
            stored.push((page, byte[0]));
        }
    }
    assert_eq!(stored, [(1, 0x11), (2, 0), (3, 0x33), (900, 0x99)]);
}

#[test]
fn version_2_has_the_same_layout() {
    let written = write(&batch_in(Format::V2)).unwrap();
    // The version, and the index's CRC-32 begun from 1.
    assert_eq!(written[8..16], [2, 0, 0, 0, 0x09, 0xa7, 0xfc, 0x6c]);
    assert!(written[16..] == golden()[16..]);
    assert_eq!(open(&written).unwrap().format, Format::V2);
    assert_eq!(open(&golden()).unwrap().format, Format::V1);
}

#[test]
fn runs_of_pages_give_the_same_file_as_batches_and_are_bounded() {
    let pages = CONTENT.map(|(_, byte)| [byte; 4096]);
    let write = |runs: &[std::ops::Range<u64>]| {
        let (mut file, mut bytes, mut rest) =
            (tempfile::tempfile().unwrap(), Vec::new(), Vec::new());
        for piece in [
            Piece::Processor(b"processor"),
            Piece::State(Format::V1, b"state"),
            Piece::End,
        ] {
            piece.append_to(&mut rest);
        }
        let mut writer = SnapshotWriter::new(&file, PAGES * 4096, b"label".into()).unwrap();
        writer.accept_pages(runs, pages.as_flattened()).ok()?;
        writer.accept(&rest).unwrap();
        file.read_to_end(&mut bytes).ok().map(|_| bytes)
    };
    assert!(write(&CONTENT.map(|(page, _)| page..page + 1)) == Some(golden()));
    for bad in [
        [3..4, 1..2],
        [1..2, 1..2],
        [0..2, 5..7],
        [1..2, 9..9],
        [0..1, PAGES..PAGES + 1],
        [0..1, 1..u64::MAX],
    ] {
        assert!(write(&bad).is_none(), "{bad:?}");
    }
}

#[test]
fn each_kind_of_bad_file_is_refused_with_its_cause() {
    let good = golden();
    let refusal = |bytes: &[u8]| open(bytes).err().unwrap().to_string();
    let flipped = |at: usize| {
        let mut bytes = good.clone();
        bytes[at] ^= 2;
        refusal(&bytes)
    };
    for len in [0, 5, 31, 5000, good.len() - 1] {
        assert!(refusal(&good[..len]).contains("cut short"), "{len}");
    }
    assert!(refusal(b"#!/bin/sh").contains("not a snapshot"));
    assert!(flipped(8).contains("version 3, and this runxc reads up to 2"));
    assert!(flipped(12).contains("index is corrupt"));
    assert!(flipped(3 * 4096 - 1).contains("memory is corrupt"));
    assert!(flipped(good.len() - 1).contains("index is corrupt"));
    assert!(refusal(&[&good[..], &[0]].concat()).contains("header is corrupt"));
}

#[test]
fn fuzz_batches_and_snapshots() {
    fuzz::run(300, |rng| {
        let mut batch = batch();
        // Most of its bytes are memory, where any value is right.
        let mut start: Vec<u8> = batch.drain(..41).collect();
        fuzz::mutate(rng, &mut start);
        if let Ok(bytes) = write(&[start, batch].concat())
            && bytes.starts_with(b"RUNXCSNP")
        {
            let snapshot = open(&bytes).unwrap();
            assert!(
                snapshot
                    .extents()
                    .iter()
                    .all(|(extent, _)| extent.end <= PAGES)
            );
        }

        let good = golden();
        let (mut header, mut index) = (good[..32].to_vec(), good[5 * 4096..].to_vec());
        let part = if rng.bool() { &mut header } else { &mut index };
        fuzz::mutate(rng, part);
        let changed = [&header, &good[32..5 * 4096], &index].concat();
        assert_eq!(open(&changed).is_ok(), changed == good);
    });
}
