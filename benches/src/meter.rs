//! What a piece of work costs: time on hardware, instructions in the testbed, and VM exits.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::cycles::Events;

pub struct Cost {
    /// Nanoseconds, or instructions.
    pub amount: f64,
    /// Of all this machine's VMs, if debugfs tells.
    pub exits: Option<f64>,
    /// The part of `amount` that is not in the programs that the work ran. Only a count can tell.
    pub without_children: Option<f64>,
    pub events: Option<Events>,
}

impl Cost {
    fn combine(&self, other: &Self, each: impl Fn(f64, f64) -> f64) -> Self {
        let both = |a: Option<f64>, b| a.zip(b).map(|(a, b)| each(a, b));
        Self {
            amount: each(self.amount, other.amount),
            exits: both(self.exits, other.exits),
            without_children: both(self.without_children, other.without_children),
            events: (self.events.zip(other.events)).map(|(a, b)| a.combine(b, &each)),
        }
    }

    pub fn per(&self, count: f64) -> Self {
        self.combine(self, |total, _| total / count)
    }
}

fn clock() -> Option<String> {
    std::env::var("RUNXC_CLOCK").ok()
}

pub fn counts_instructions() -> bool {
    clock().is_some_and(|clock| clock == "instructions")
}

/// The unit of [`Cost::amount`].
pub fn unit() -> &'static str {
    match counts_instructions() {
        true => "Instructions",
        false => "Nanoseconds",
    }
}

/// How often to repeat a measurement. Counts hardly vary.
pub fn rounds() -> usize {
    if counts_instructions() { 3 } else { 7 }
}

/// The same for work of billions of instructions, which takes the testbed minutes.
pub fn rounds_of_long_work() -> usize {
    if counts_instructions() { 1 } else { rounds() }
}

/// Multiplies an amount of work that suits the testbed, so that hardware has enough to time.
pub fn scaled(count: u64) -> u64 {
    count * if counts_instructions() { 1 } else { 10 }
}

/// The sentence that goes with every result.
pub fn method() -> Result<String> {
    if counts_instructions() {
        return Ok(
            "Instructions of the whole system, without idle time, counted in the emulated \
                   testbed on one CPU. These are not hardware figures."
                .to_owned(),
        );
    }
    if clock().is_some() {
        bail!("time under emulation means nothing; use --count-instructions");
    }
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = field(&cpus, "model name").unwrap_or("an unknown CPU");
    let (count, kernel) = (
        std::thread::available_parallelism()?,
        fs::read_to_string("/proc/sys/kernel/osrelease")?,
    );
    let kernel = kernel.trim();
    Ok(format!("Wall time on {count} x {model}, Linux {kernel}."))
}

pub fn measure<T>(work: impl FnOnce() -> T) -> (T, Cost) {
    let (exits_before, idle_before) = (exits(), idle_nanoseconds());
    let children_before = children_nanoseconds();
    let start = Instant::now();
    let result = work();
    let elapsed = start.elapsed().as_nanos() as f64;
    let amount = elapsed - (idle_nanoseconds() - idle_before);
    let children = children_nanoseconds() - children_before;
    let cost = Cost {
        amount,
        without_children: counts_instructions().then_some(amount - children),
        exits: exits().zip(exits_before).map(|(now, then)| now - then),
        events: None,
    };
    (result, cost)
}

/// Only for long work: reading the counts adds some 150,000 instructions to its cost.
pub fn measure_with_events<T>(work: impl FnOnce() -> T) -> (T, Cost) {
    let before = Events::so_far();
    let (result, cost) = measure(work);
    let both = Events::so_far().zip(before);
    let events = both.map(|(now, then)| now.combine(then, |now, then| now - then));
    (result, Cost { events, ..cost })
}

/// A guest soon asks again about a file that has just changed. An image's files have long been at rest.
pub fn let_files_settle() {
    std::thread::sleep(Duration::from_secs(3));
}

/// The cost of one operation in each round, after one to warm up. `work` returns how many it did.
pub fn per_operation(rounds: usize, mut work: impl FnMut() -> f64) -> Vec<Cost> {
    let_files_settle();
    work();
    let round = |_| {
        let (count, cost) = measure_with_events(&mut work);
        cost.per(count)
    };
    (0..rounds).map(round).collect()
}

/// The same for work with a fixed cost, which a run of `few` operations shows and takes away.
pub fn per_further_operation(
    rounds: usize,
    [few, many]: [u64; 2],
    work: impl Fn(u64) -> f64,
) -> Vec<Cost> {
    let_files_settle();
    work(many);
    let round = |_| {
        let [(few, short), (many, long)] =
            [few, many].map(|count| measure_with_events(|| work(count)));
        long.combine(&short, |long, short| (long - short) / (many - few))
    };
    (0..rounds).map(round).collect()
}

/// The whole machine's available memory, whose fall includes what the kernel takes.
pub fn available_mib() -> f64 {
    let read = |path| fs::read_to_string(path).unwrap();
    // Free pages on the CPUs' own lists are not counted as available.
    let zones = read("/proc/zoneinfo");
    let listed = zones.lines().filter_map(|line| number(line, "count:"));
    let counted = number(&read("/proc/meminfo"), "MemAvailable").unwrap();
    (counted + listed.sum::<f64>() * 4.0) / 1024.0
}

fn exits() -> Option<f64> {
    let text = fs::read_to_string("/sys/kernel/debug/kvm/exits").ok()?;
    text.trim().parse().ok()
}

fn children_nanoseconds() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    (usage.user_time() + usage.system_time()).num_nanoseconds() as f64
}

/// The testbed's clock also advances while its one CPU sleeps.
fn idle_nanoseconds() -> f64 {
    if !counts_instructions() {
        return 0.0;
    }
    let timers = fs::read_to_string("/proc/timer_list").unwrap();
    let slept = |name| number(&timers, name).expect("/proc/timer_list has no idle time");
    slept(".idle_sleeptime") + slept(".iowait_sleeptime")
}

/// What follows `name` on the first line that starts with it, as in `name : value`.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut lines = text.lines();
    let rest = lines.find_map(|line| line.trim_start().strip_prefix(name))?;
    Some(rest.trim_start_matches([' ', '\t', ':']))
}

/// The number that follows `name`, without its unit.
pub fn number(text: &str, name: &str) -> Option<f64> {
    field(text, name)?.split_whitespace().next()?.parse().ok()
}
