//! virtio-balloon, for free page reporting alone: the host takes back the memory
//! that the guest has freed. The balloon itself is never inflated.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

use super::{Device, Fault, Model, Queues};
use crate::memory::discard;
use crate::state::{Saved, State, StateError};

const FREE_PAGE_REPORTING: u64 = 1 << 5;
/// After the queues to inflate and deflate.
const REPORTS: usize = 2;

pub struct Balloon;

#[derive(Serialize, Deserialize)]
struct BalloonState;

impl State for BalloonState {
    const KIND: &str = "virtio-balloon";
    const VERSION: u16 = 1;
}

impl Device for Balloon {
    fn model(&self) -> &'static Model {
        &Model {
            name: BalloonState::KIND,
            id: VIRTIO_ID_BALLOON,
            features: FREE_PAGE_REPORTING,
            queues: 3,
            // Linux reports 32 blocks at a time.
            queue_size: 64,
        }
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        for queue in 0..=REPORTS {
            while let Some(chain) = queues.pop(queue)? {
                if queue == REPORTS {
                    chain.writable.slices().for_each(discard);
                }
                queues.push(queue, chain.head, 0)?;
            }
        }
        Ok(())
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&BalloonState)
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        saved.open().map(|BalloonState| ())
    }
}
