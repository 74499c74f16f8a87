//! Compresses frames for as long as that gets them across sooner.

use std::io;
use std::time::Duration;

use zstd::bulk::Compressor;

/// What every compressed frame starts with, and no other does.
pub const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const LEVEL: i32 = 1;
/// A small container is compressed whole: the link has not shown its speed by then.
const FIRST_BYTES: u64 = 32 << 20;
/// The slower way is tried for two frames in this many.
const PERIOD: u64 = 64;
/// The time of a shorter frame says nothing about the link.
const MIN_SAMPLE: usize = 256 << 10;

pub struct Compression {
    compressor: Compressor<'static>,
    bytes: u64,
    frames: u64,
    /// Nanoseconds a byte, without it and with it.
    costs: [f64; 2],
}

impl Compression {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            compressor: Compressor::new(LEVEL)?,
            bytes: 0,
            frames: 0,
            costs: [0.0; 2],
        })
    }

    fn is_on(&self) -> bool {
        let is_trial = self.frames % PERIOD >= PERIOD - 2;
        self.bytes < FIRST_BYTES || (self.costs[1] < self.costs[0]) != is_trial
    }

    /// From now on it compresses only if that has proved faster.
    pub fn hurry(&mut self) {
        (self.bytes, self.frames) = (FIRST_BYTES, 0);
    }

    pub fn apply(&mut self, body: &[u8]) -> Option<Vec<u8>> {
        let packed = self
            .is_on()
            .then(|| self.compressor.compress(body).ok())??;
        Some(packed).filter(|packed| packed.len() < body.len())
    }

    /// How long the last frame took to compress and to write.
    pub fn note(&mut self, len: usize, time: Duration) {
        if len >= MIN_SAMPLE {
            let (way, now) = (
                usize::from(self.is_on()),
                time.as_nanos() as f64 / len as f64,
            );
            let cost = &mut self.costs[way];
            *cost = if *cost == 0.0 {
                now
            } else {
                (*cost + now) / 2.0
            };
            self.frames += 1;
        }
        self.bytes += len as u64;
    }
}

#[test]
fn only_a_slow_link_is_worth_it() {
    for (link_millis, is_worth_it) in [(1, false), (100, true)] {
        let (mut compression, mut compressed) = (Compression::new().unwrap(), 0);
        for _ in 0..1000 {
            let is_on = compression.is_on();
            compressed += u32::from(is_on);
            compression.note(
                1 << 20,
                Duration::from_millis(if is_on {
                    3 + link_millis / 2
                } else {
                    link_millis
                }),
            );
        }
        assert!(
            if is_worth_it {
                compressed > 900
            } else {
                compressed < 100
            },
            "{compressed}"
        );
    }
}
