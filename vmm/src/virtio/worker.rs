//! The event loop of a thread that serves devices.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{io, mem};

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use super::mmio::Pass;
use super::moderation::Moderation;
use super::{Device, Interrupt, Transport};
use crate::error::{During, Error};
use crate::exit::{Ending, ExitReason};
use crate::memory::Memory;

/// The tag of an event that only asks for a pass.
const KICK: u32 = u32::MAX;
/// In place of a device's index.
const NO_DEVICE: u32 = u32::MAX;

/// Tells one device of the host's descriptors. Events are edge-triggered, so
/// that an eventfd need never be read.
#[derive(Clone)]
pub struct Watcher {
    epoll: Arc<Epoll>,
    device: u32,
}

impl Watcher {
    /// Lasts until the descriptor is closed.
    pub fn watch(&self, fd: &impl AsRawFd, tag: u32, events: EventSet) -> io::Result<()> {
        let token = u64::from(self.device) << 32 | u64::from(tag);
        let event = EpollEvent::new(events | EventSet::EDGE_TRIGGERED, token);
        self.epoll.ctl(ControlOperation::Add, fd.as_raw_fd(), event)
    }

    pub fn unwatch(&self, fd: &impl AsRawFd) -> io::Result<()> {
        (self.epoll).ctl(
            ControlOperation::Delete,
            fd.as_raw_fd(),
            EpollEvent::default(),
        )
    }

    /// Gives the device a pass after each write to this eventfd.
    pub fn wake_on(&self, event: &impl AsRawFd) -> io::Result<()> {
        self.watch(event, KICK, EventSet::IN)
    }
}

pub struct Worker {
    epoll: Arc<Epoll>,
    memory: Memory,
    ending: Arc<Ending>,
    devices: Vec<Arc<Transport>>,
    moderation: Option<Moderation>,
    is_replaced: bool,
}

impl Worker {
    pub fn new(memory: &Memory, ending: &Arc<Ending>) -> io::Result<Self> {
        let worker = Self {
            epoll: Arc::new(Epoll::new()?),
            memory: memory.clone(),
            ending: ending.clone(),
            devices: Vec::new(),
            moderation: None,
            is_replaced: false,
        };
        worker.watcher(NO_DEVICE).wake_on(ending.begun_event())?;
        Ok(worker)
    }

    /// For devices whose work comes in bursts.
    pub fn moderated(self) -> Self {
        let moderation = Moderation::new();
        Self { moderation, ..self }
    }

    /// For a thread that serves the same devices once this one has been replaced.
    pub fn spare(&self) -> Self {
        Self {
            epoll: self.epoll.clone(),
            memory: self.memory.clone(),
            ending: self.ending.clone(),
            devices: self.devices.clone(),
            moderation: None,
            is_replaced: false,
        }
    }

    fn watcher(&self, device: u32) -> Watcher {
        let epoll = self.epoll.clone();
        Watcher { epoll, device }
    }

    pub fn add<D: Device>(
        &mut self,
        interrupt: Interrupt,
        make: impl FnOnce(Watcher) -> Result<D, Error>,
    ) -> Result<Arc<Transport>, Error> {
        let watcher = self.watcher(self.devices.len() as u32);
        let device = Box::new(make(watcher.clone())?);
        let transport = Transport::new(device, &self.memory, interrupt);
        let transport = Arc::new(transport.during("create a device")?);
        watcher
            .wake_on(transport.kick_event())
            .during("create a device")?;
        self.devices.push(transport.clone());
        Ok(transport)
    }

    /// Serves the devices until the VM ends, or another thread takes this one's place.
    pub fn run(&mut self, before_closing: impl Fn()) {
        while !self.ending.has_begun() {
            if let Err(reason) = self.turn(-1) {
                self.ending.begin(reason);
            }
            if mem::take(&mut self.is_replaced) {
                return;
            }
        }
        before_closing();
        for device in &self.devices {
            // The guest's last words may still be queued. The VM has its reason for ending already.
            let _ = device.process();
            device.close();
        }
    }

    /// Waits for events, at most `timeout` milliseconds, and handles them.
    pub fn turn(&mut self, timeout: i32) -> Result<usize, ExitReason> {
        let mut events = [EpollEvent::default(); 32];
        let count = match self.epoll.wait(timeout, &mut events) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => 0,
            result => result.map_err(|error| ExitReason::Failed(format!("epoll: {error}")))?,
        };
        let mut due = 0u64;
        for event in &events[..count] {
            let (index, tag) = ((event.data() >> 32) as usize, event.data() as u32);
            if let Some(device) = self.devices.get(index) {
                due |= 1 << index;
                if tag != KICK {
                    device.ready(tag, EventSet::from_bits_truncate(event.events()));
                }
            }
        }
        let mut taken = 0;
        for (index, device) in self.devices.iter().enumerate() {
            if due & (1 << index) != 0 {
                match device.process()? {
                    Pass::Took(count) => taken += count,
                    Pass::Replaced => self.is_replaced = true,
                }
            }
        }
        if let Some(moderation) = &mut self.moderation {
            moderation.note(taken);
        }
        Ok(count)
    }
}
