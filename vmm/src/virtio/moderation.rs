//! Lets work gather for a busy thread, as a network card moderates its interrupts.
//!
//! A thread that wakes usually takes the CPU from the one that woke it. Where the two must share
//! a CPU, each packet of a burst then costs two switches and an interrupt of the guest. Under
//! `SCHED_BATCH` the thread waits until the burst is over, and still takes an idle CPU at once.
//! But a lone packet could wait for a whole time slice, so the policy follows the load.

use libc::{SCHED_BATCH, SCHED_OTHER, c_int};

/// So many buffers in one turn are a burst.
const BURST: usize = 8;
/// The load is over after so many turns without one.
const QUIET_TURNS: u8 = 16;

pub struct Moderation {
    turns_left: u8,
}

impl Moderation {
    /// For a thread that the caller will start. `None` if the administrator has chosen a policy.
    pub fn new() -> Option<Self> {
        (policy() == SCHED_OTHER).then_some(Self { turns_left: 0 })
    }

    /// Notes how many buffers the calling thread took in one turn.
    pub fn note(&mut self, buffers: usize) {
        let was_busy = self.turns_left > 0;
        self.turns_left = match buffers {
            BURST.. => QUIET_TURNS,
            _ => self.turns_left.saturating_sub(1),
        };
        match (was_busy, self.turns_left > 0) {
            (false, true) => set_policy(SCHED_BATCH),
            (true, false) => set_policy(SCHED_OTHER),
            _ => {}
        }
    }
}

fn policy() -> c_int {
    // SAFETY: takes no pointer.
    unsafe { libc::sched_getscheduler(0) }
}

/// A refusal costs only speed.
fn set_policy(policy: c_int) {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the call reads one sched_param.
    unsafe { libc::sched_setscheduler(0, policy, &raw const parameters) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_policy_follows_bursts_unless_one_was_chosen() {
        let test = || {
            set_policy(SCHED_OTHER);
            let mut moderation = Moderation::new().unwrap();
            moderation.note(BURST - 1);
            assert_eq!(policy(), SCHED_OTHER);
            for _ in 0..2 {
                moderation.note(BURST);
                (1..QUIET_TURNS).for_each(|_| moderation.note(1));
                assert_eq!(policy(), SCHED_BATCH);
            }
            moderation.note(1);
            assert_eq!(policy(), SCHED_OTHER);

            set_policy(libc::SCHED_IDLE);
            assert!(Moderation::new().is_none());
        };
        std::thread::spawn(test).join().unwrap();
    }
}
