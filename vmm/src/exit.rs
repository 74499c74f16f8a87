//! How a VM ends.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::{fmt, io};

use vmm_sys_util::eventfd::EventFd;

use crate::pause_gate::PauseGate;
use crate::sync::{event, ring};

#[derive(Clone, Debug)]
pub struct Exit {
    pub reason: ExitReason,
    /// As from [`Vm::kernel_log`](crate::Vm::kernel_log).
    pub kernel_log: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ExitReason {
    /// The guest rebooted, which is its way to end cleanly.
    Reset,
    /// By [`Vm::stop`](crate::Vm::stop).
    Stopped,
    Panic,
    TripleFault,
    /// Where it happened.
    EmulationFailure(String),
    /// The guest broke a device's rules, or KVM or the VMM failed.
    Failed(String),
}

impl fmt::Display for ExitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reset => write!(f, "the guest reset its VM"),
            Self::Stopped => write!(f, "the VM was stopped"),
            Self::Panic => write!(f, "the guest kernel panicked"),
            Self::TripleFault => write!(f, "the guest crashed with a triple fault"),
            Self::EmulationFailure(place) => {
                write!(
                    f,
                    "KVM could not emulate an instruction of the guest ({place})"
                )
            }
            Self::Failed(cause) => write!(f, "the VM failed: {cause}"),
        }
    }
}

/// The end has two steps, so that what the guest sent last is passed on before
/// anyone hears that it has gone.
pub(crate) struct Ending {
    reason: OnceLock<ExitReason>,
    pub pause_gate: PauseGate,
    begun: EventFd,
    completed: EventFd,
    outcome: OnceLock<ExitReason>,
}

impl Ending {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            reason: OnceLock::new(),
            pause_gate: PauseGate::default(),
            begun: event()?,
            completed: event()?,
            outcome: OnceLock::new(),
        })
    }

    /// Tells every thread to stop. The first reason counts.
    pub fn begin(&self, reason: ExitReason) {
        if self.reason.set(reason).is_err() {
            return;
        }
        self.pause_gate.end();
        ring(&self.begun);
    }

    pub fn has_begun(&self) -> bool {
        self.reason.get().is_some()
    }

    pub fn begun_event(&self) -> &EventFd {
        &self.begun
    }

    /// Announces an end that has begun.
    pub fn complete(&self) {
        if let Some(reason) = self.reason.get() {
            self.outcome.get_or_init(|| reason.clone());
            ring(&self.completed);
        }
    }

    pub fn wait(&self) -> ExitReason {
        self.outcome.wait().clone()
    }

    pub fn completed_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as `self` is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.completed.as_raw_fd()) }
    }
}
