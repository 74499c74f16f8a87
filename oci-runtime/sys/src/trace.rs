//! Logs each step of a command with its time, for `--debug`.

use std::cell::RefCell;
use std::fmt::Display;
use std::time::Instant;

struct Trace {
    command: String,
    start: Instant,
    last: Instant,
}

thread_local! {
    static TRACE: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

/// The calling thread's later steps are those of this command.
pub fn begin(verb: &str, id: &str) {
    if log::log_enabled!(log::Level::Debug) {
        let (command, start) = (format!("{verb} {id}"), Instant::now());
        let last = start;
        TRACE.set(Some(Trace {
            command,
            start,
            last,
        }));
    }
}

/// Call it once the step is done.
pub fn step(name: impl Display) {
    TRACE.with_borrow_mut(|trace| {
        let Some(trace) = trace else { return };
        let ms = |since: Instant| since.elapsed().as_secs_f64() * 1000.0;
        let (own, total) = (ms(trace.last), ms(trace.start));
        log::debug!(
            "{}: {name} ({own:.1} ms, {total:.1} ms in all)",
            trace.command
        );
        trace.last = Instant::now();
    });
}
