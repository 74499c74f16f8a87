//! When something fails, nothing is lost, and the cause is told.

mod changed_files;
mod crashes;
mod failed_checkpoint;
mod frozen_volume;
mod moving_steps;
mod saving_steps;
mod scarcity;
mod shared_mappings;
mod stalled_volume;
mod steps;
