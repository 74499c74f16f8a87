//! The runner of the fuzz targets, which are the tests named `fuzz_*`.
//!
//! Each case draws its input from a seed of its own. A target runs a fixed number
//! of cases, or for RUNXC_FUZZ_SECONDS; RUNXC_FUZZ_SEED is the first seed.

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

pub use fastrand::Rng;

pub fn run(cases: u64, mut case: impl FnMut(&mut Rng)) {
    let setting = |name| {
        env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect(name))
    };
    let (first, seconds) = (
        setting("RUNXC_FUZZ_SEED").unwrap_or(0),
        setting("RUNXC_FUZZ_SECONDS"),
    );
    let (start, mut done) = (Instant::now(), 0);
    while seconds.map_or(done < cases, |seconds| start.elapsed().as_secs() < seconds) {
        let seed = first.wrapping_add(done);
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "repeat this with RUNXC_FUZZ_SEED={seed}");
        done += 1;
    }
    println!("{done} cases");
}

pub fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// Favours small numbers, and those next to a power of two.
pub fn number(rng: &mut Rng) -> u64 {
    match rng.u8(..5) {
        0 | 1 => rng.u64(..8),
        2 => rng.u64(..5000),
        3 => (1u64 << rng.u8(..64))
            .wrapping_mul(rng.u64(1..3))
            .wrapping_add_signed(rng.i64(-2..3)),
        _ => rng.u64(..),
    }
}

pub fn bytes(rng: &mut Rng, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(..=most)];
    rng.fill(&mut bytes);
    bytes
}

/// Makes a few changes to a valid message.
pub fn mutate(rng: &mut Rng, message: &mut Vec<u8>) {
    for _ in 0..rng.u8(1..4) {
        let at = rng.usize(..=message.len());
        match rng.u8(..8) {
            0 => message.truncate(at),
            1 => message.extend(bytes(rng, 32)),
            2..5 if at < message.len() => message[at] ^= 1 << rng.u8(..8),
            _ => {
                let width = 1 << rng.u8(..4);
                let field = message[at / width * width..].iter_mut().take(width);
                field
                    .zip(number(rng).to_le_bytes())
                    .for_each(|(old, new)| *old = new);
            }
        }
    }
}
