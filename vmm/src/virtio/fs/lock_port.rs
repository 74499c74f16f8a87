//! Takes X-LibOS's file locks on the thread of the vCPU that asks. Waking a file thread, and then the
//! vCPU, costs many times what a lock does.

use std::sync::Arc;

use super::coherence::page::LOCK;
use super::locks::{Range, Request};
use super::service::Service;
use super::xlibos::code_of;

pub struct LockPort(pub(super) Arc<Service>);

impl LockPort {
    /// Carries out the lock that is in the shared page, and gives 0 or an errno. None leaves it to a
    /// file thread, because a vCPU must not wait for a file system.
    pub fn read(&self) -> Option<u32> {
        let coherence = &self.0.xlibos.coherence;
        // Others may learn of a lock, so it comes after the writes.
        if coherence.queue.pending().is_some() {
            return None;
        }
        let word = |index: u64| coherence.page.get(LOCK + 8 * index);
        let request = Request {
            handle: word(0)?,
            range: Range {
                kind: word(1)? as i32,
                start: word(2)?,
                end: word(3)?,
            },
            owner: (word(4)? != 0).then_some(word(5)?),
        };
        let result = self.0.requests.session.set_lock_at_once(request)?;
        // The last holder may have written.
        coherence.watches.catch_up();
        Some(result.map_or_else(|error| code_of(&error), |()| 0))
    }
}
