//! virtio-rng: entropy from the host's kernel.

use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Device, Fault, Model, Queues};
use crate::state::{Saved, State, StateError};

/// getrandom(2) gives this much without interruption. The driver asks again.
const MAX_REPLY: usize = 256;

pub struct Rng;

#[derive(Serialize, Deserialize)]
struct RngState;

impl State for RngState {
    const KIND: &str = "virtio-rng";
    const VERSION: u16 = 1;
}

impl Device for Rng {
    fn model(&self) -> &'static Model {
        &Model {
            name: RngState::KIND,
            id: VIRTIO_ID_RNG,
            features: 0,
            queues: 1,
            queue_size: 16,
        }
    }

    fn process(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        while let Some(mut chain) = queues.pop(0)? {
            let mut bytes = [0; MAX_REPLY];
            let wanted = chain.writable.len().min(MAX_REPLY);
            let got = getrandom(&mut bytes[..wanted], GetRandomFlags::empty());
            let written = chain.writable.write(&bytes[..got.unwrap_or(0)]);
            queues.push(0, chain.head, written)?;
        }
        Ok(())
    }

    fn save(&self) -> Result<Saved, StateError> {
        Saved::of(&RngState)
    }

    fn restore(&mut self, saved: &Saved) -> Result<(), StateError> {
        saved.open().map(|RngState| ())
    }
}
