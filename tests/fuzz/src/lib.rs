//! The runner of the fuzz targets, which are the tests named `fuzz_*`.
//!
//! A target builds a case from the choices of an [`Input`]. Under `cargo xtask test` libFuzzer makes
//! those choices, guided by coverage. Under plain `cargo test` each case has a seed of its own.
//! A target runs a fixed number of cases, or for RUNXC_FUZZ_SECONDS; RUNXC_FUZZ_SEED varies them.

#[cfg(feature = "guided")]
mod guided;
mod input;

pub use input::Input;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().expect(name))
}

#[cfg(feature = "guided")]
pub fn run(cases: u64, mut case: impl FnMut(&mut Input)) {
    guided::run(cases, &mut case);
}

#[cfg(not(feature = "guided"))]
pub fn run(cases: u64, mut case: impl FnMut(&mut Input)) {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    let (first, seconds) = (setting("RUNXC_FUZZ_SEED"), setting("RUNXC_FUZZ_SECONDS"));
    let (start, mut done) = (std::time::Instant::now(), 0);
    while seconds.map_or(done < cases, |seconds| start.elapsed().as_secs() < seconds) {
        let seed = first.unwrap_or(0).wrapping_add(done);
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Input::with_seed(seed))));
        assert!(outcome.is_ok(), "repeat this with RUNXC_FUZZ_SEED={seed}");
        done += 1;
    }
}

pub fn pick<T: Clone>(rng: &mut Input, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// Favours small numbers, and those next to a power of two.
pub fn number(rng: &mut Input) -> u64 {
    match rng.u8(..5) {
        0 | 1 => rng.u64(..8),
        2 => rng.u64(..5000),
        3 => (1u64 << rng.u8(..64))
            .wrapping_mul(rng.u64(1..3))
            .wrapping_add_signed(rng.i64(-2..3)),
        _ => rng.u64(..),
    }
}

pub fn bytes(rng: &mut Input, most: usize) -> Vec<u8> {
    let mut bytes = vec![0; rng.usize(..=most)];
    rng.fill(&mut bytes);
    bytes
}

/// Makes a few changes to a valid message.
pub fn mutate(rng: &mut Input, message: &mut Vec<u8>) {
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

/// Makes a few changes to valid text, with the words that its format is made of.
pub fn mutate_text(rng: &mut Input, text: &str) -> Vec<u8> {
    const ODD: [&str; 12] = [
        "-1",
        "0",
        "1e99",
        "18446744073709551615",
        "4294967296",
        "null",
        "true",
        "[]",
        "{}",
        "..",
        "\\u0000",
        "é",
    ];
    let is_part = |c: char| c.is_alphanumeric() || "._/-".contains(c);
    let words: Vec<_> = text
        .split(|c| !is_part(c))
        .filter(|word| !word.is_empty())
        .collect();
    let mut text = text.to_owned();
    for _ in 0..rng.u8(1..4) {
        let (old, choices) = (
            pick(rng, &words),
            if rng.bool() { &words[..] } else { &ODD },
        );
        text = text.replacen(old, pick(rng, choices), 1);
    }
    let mut bytes = text.into_bytes();
    if rng.u8(..4) == 0 {
        mutate(rng, &mut bytes);
    }
    bytes
}
