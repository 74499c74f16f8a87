//! The virtio-mmio transport, version 2.

use std::any::Any;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};
use vmm_sys_util::epoll::EventSet;
use vmm_sys_util::eventfd::EventFd;

use super::queue::{Backlog, QUEUE_SIZE, Queues, Ring};
use super::{Coherence, Device, Fault, Interrupt};
use crate::exit::ExitReason;
use crate::memory::{self, Memory};
use crate::pages::PageSet;
use crate::pause_gate::DRAIN_LIMIT;
use crate::state::{Saved, State, StateError};
use crate::sync::{event, lock, ring};

pub const MAGIC: u64 = VIRTIO_MMIO_MAGIC_VALUE as u64;
pub const VERSION: u64 = VIRTIO_MMIO_VERSION as u64;
pub const DEVICE_ID: u64 = VIRTIO_MMIO_DEVICE_ID as u64;
pub const DEVICE_FEATURES: u64 = VIRTIO_MMIO_DEVICE_FEATURES as u64;
pub const DEVICE_FEATURES_SELECT: u64 = VIRTIO_MMIO_DEVICE_FEATURES_SEL as u64;
pub const DRIVER_FEATURES: u64 = VIRTIO_MMIO_DRIVER_FEATURES as u64;
pub const DRIVER_FEATURES_SELECT: u64 = VIRTIO_MMIO_DRIVER_FEATURES_SEL as u64;
pub const QUEUE_SELECT: u64 = VIRTIO_MMIO_QUEUE_SEL as u64;
pub const QUEUE_SIZE_MAX: u64 = VIRTIO_MMIO_QUEUE_NUM_MAX as u64;
pub const QUEUE_SIZE_CHOSEN: u64 = VIRTIO_MMIO_QUEUE_NUM as u64;
pub const QUEUE_READY: u64 = VIRTIO_MMIO_QUEUE_READY as u64;
pub const QUEUE_NOTIFY: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;
pub const INTERRUPT_STATUS: u64 = VIRTIO_MMIO_INTERRUPT_STATUS as u64;
pub const STATUS: u64 = VIRTIO_MMIO_STATUS as u64;
/// The descriptor table and the two rings, 16 bytes apart, each in two halves.
pub const QUEUE_ADDRESSES: u64 = VIRTIO_MMIO_QUEUE_DESC_LOW as u64;
pub const SHARED_MEMORY_LENGTH: [u64; 2] = [
    VIRTIO_MMIO_SHM_LEN_LOW as u64,
    VIRTIO_MMIO_SHM_LEN_HIGH as u64,
];
pub const CONFIG: u64 = VIRTIO_MMIO_CONFIG as u64;

pub const DRIVER_OK: u32 = VIRTIO_CONFIG_S_DRIVER_OK;
pub const FEATURES_OK: u32 = VIRTIO_CONFIG_S_FEATURES_OK;
const USED_BUFFER: u32 = VIRTIO_MMIO_INT_VRING;

pub const EVENT_INDEX: u64 = 1 << VIRTIO_RING_F_EVENT_IDX;
pub const VERSION_1: u64 = 1 << VIRTIO_F_VERSION_1;

pub enum Pass {
    /// This many chains.
    Took(usize),
    /// The thread waited so long for the host that another now serves the device.
    Replaced,
}

/// A device with its registers.
pub struct Transport {
    memory: Memory,
    kick: Arc<EventFd>,
    interrupt: Interrupt,
    coherence: OnceLock<Arc<Coherence>>,
    inner: Mutex<Inner>,
}

struct Inner {
    device: Box<dyn Device>,
    registers: Registers,
    /// Empty unless the driver is running. Later writes to the queue registers
    /// do not reach these.
    rings: Vec<Option<Ring>>,
    /// The driver has reset the device. That is left to the device's own thread,
    /// whose system calls a vCPU may not make.
    reset_due: bool,
    /// The same holds for [`Device::take_up`].
    take_up_due: bool,
    /// For a confined thread that waits to hear how that went.
    take_up_caller: Option<Sender<Result<(), StateError>>>,
    paused: bool,
    /// The pages that the device has written, while anyone wants to know. KVM sees only the guest's writes.
    written: Option<PageSet>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    features: u64,
    queue_select: u32,
    queues: Vec<QueueRegisters>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct QueueRegisters {
    size: u32,
    ready: bool,
    addresses: [u64; 3],
}

#[derive(Serialize, Deserialize)]
struct TransportState {
    registers: Registers,
    /// The next available and used indices of each queue.
    positions: Vec<(u16, u16)>,
    device: Saved,
}

impl State for TransportState {
    const KIND: &str = "virtio-mmio";
    const VERSION: u16 = 1;
}

impl Transport {
    pub fn new(device: Box<dyn Device>, memory: &Memory, interrupt: Interrupt) -> io::Result<Self> {
        Ok(Self {
            memory: memory.clone(),
            kick: event()?.into(),
            interrupt,
            coherence: OnceLock::new(),
            inner: Mutex::new(Inner {
                registers: Registers::new(&*device),
                device,
                rings: Vec::new(),
                reset_due: false,
                take_up_due: false,
                take_up_caller: None,
                paused: false,
                written: None,
            }),
        })
    }

    /// Keeps what passes this device in step with the guest's files.
    pub fn follow(&self, coherence: &Arc<Coherence>) {
        self.coherence.get_or_init(|| coherence.clone());
    }

    /// Waits for the writes that the guest has queued. False if the host does not take them in time.
    pub fn flush_writes(&self) -> bool {
        self.coherence.get().is_none_or(|files| files.queue.flush())
    }

    /// Has the device's thread call [`process`](Self::process).
    pub fn kick_event(&self) -> &EventFd {
        &self.kick
    }

    fn kick(&self) {
        ring(&self.kick);
    }

    /// Changes the device, which must be a `D`, from the host's side.
    pub fn with<D: Device, T>(&self, change: impl FnOnce(&mut D) -> T) -> T {
        let mut inner = lock(&self.inner);
        let device: &mut dyn Any = &mut *inner.device;
        let result = change(device.downcast_mut().expect("devices have fixed places"));
        self.kick();
        result
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        if offset >= CONFIG {
            let config = lock(&self.inner).device.config();
            let bytes = config.iter().skip((offset - CONFIG) as usize);
            data.iter_mut()
                .zip(bytes)
                .for_each(|(to, from)| *to = *from);
        } else if data.len() == 4 {
            let value = match offset {
                // The only cause we have. A constant spares the interrupt handler
                // the lock, and the VMM the acknowledgement.
                INTERRUPT_STATUS => USED_BUFFER,
                _ => lock(&self.inner).read(offset),
            };
            data.copy_from_slice(&value.to_le_bytes());
        }
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> Result<(), ExitReason> {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else {
            return Ok(());
        };
        let mut inner = lock(&self.inner);
        match offset {
            QUEUE_NOTIFY => self.kick(),
            STATUS => {
                inner
                    .set_status(value, &self.memory)
                    .map_err(|fault| inner.blame(fault))?;
                if value == 0 || value & DRIVER_OK != 0 {
                    self.kick();
                }
            }
            _ => inner.registers.write(offset, value),
        }
        Ok(())
    }

    pub fn ready(&self, tag: u32, events: EventSet) {
        lock(&self.inner).device.ready(tag, events);
    }

    /// Lets the device work through its queues.
    pub fn process(&self) -> Result<Pass, ExitReason> {
        let mut taken = 0;
        for _ in 0..QUEUE_SIZE {
            let mut inner = lock(&self.inner);
            taken += self.pass(&mut inner)?;
            let Some(work) = inner.device.take_blocking_work() else {
                return Ok(Pass::Took(taken));
            };
            drop(inner);
            if !work() {
                return Ok(Pass::Replaced);
            }
        }
        self.kick();
        Ok(Pass::Took(taken))
    }

    fn pass(&self, inner: &mut Inner) -> Result<usize, ExitReason> {
        inner.finish_reset();
        if let Some(caller) = inner.take_up_caller.take() {
            // The caller may have given up.
            let _ = caller.send(inner.take_up());
        }
        if inner.rings.is_empty() || inner.paused {
            return Ok(0);
        }
        let taken = inner.take_up();
        taken.map_err(|error| ExitReason::Failed(error.to_string()))?;
        let features = inner.registers.features;
        let mut queues = Queues::new(&self.memory, &mut inner.rings, &self.interrupt, features);
        queues.note_writes_in(inner.written.as_mut());
        queues.follow(self.coherence.get().map(Arc::as_ref), &self.kick);
        let outcome = inner
            .device
            .process(&mut queues)
            .and_then(|()| queues.announce())
            .map(|()| queues.taken());
        if queues.is_unfinished() {
            self.kick();
        }
        outcome.map_err(|fault| inner.blame(fault))
    }

    /// The indices of the chains that the device's thread has yet to take from this queue.
    pub fn backlog(&self, queue: usize) -> Option<Backlog> {
        let inner = lock(&self.inner);
        let ring = inner.rings.get(queue)?.as_ref().filter(|_| !inner.paused)?;
        ring.backlog(&self.memory)
    }

    pub fn close(&self) {
        lock(&self.inner).device.close();
    }
}

impl Transport {
    /// The vCPUs must be stopped, or the device may never come to rest.
    pub fn pause(&self) -> Result<(), StateError> {
        let start = Instant::now();
        while start.elapsed() < DRAIN_LIMIT {
            let mut inner = lock(&self.inner);
            if !inner.reset_due && !inner.device.is_busy() {
                inner.paused = true;
                return Ok(());
            }
            drop(inner);
            thread::park_timeout(Duration::from_millis(1));
        }
        Err(self.is_stuck())
    }

    fn is_stuck(&self) -> StateError {
        let name = lock(&self.inner).device.model().name;
        StateError::Unavailable(format!("{name} does not finish its requests"))
    }

    pub fn resume(&self) {
        let mut inner = lock(&self.inner);
        inner.paused = false;
        if !inner.rings.is_empty() {
            self.kick();
        }
    }

    pub fn let_go(&self) {
        let mut inner = lock(&self.inner);
        inner.device.let_go();
        inner.take_up_due = true;
    }

    pub fn take_up(&self) -> Result<(), StateError> {
        lock(&self.inner).take_up()
    }

    /// The same from a confined thread. The device's own does the work.
    pub fn ask_to_take_up(&self) -> Result<(), StateError> {
        let (caller, answer) = channel();
        lock(&self.inner).take_up_caller = Some(caller);
        self.kick();
        (answer.recv_timeout(DRAIN_LIMIT)).unwrap_or_else(|_| Err(self.is_stuck()))
    }

    /// Begins or ends noting the device's writes.
    pub fn track(&self, on: bool) {
        lock(&self.inner).written = on.then(|| PageSet::new(memory::pages(&self.memory)));
    }

    /// Moves the pages noted so far to `all`. A write that is still to come is noted again then.
    pub fn collect_writes(&self, all: &mut PageSet) {
        if let Some(written) = &mut lock(&self.inner).written {
            let files = self.coherence.get().into_iter();
            for (address, len) in files.flat_map(|files| files.page.written_buffers()) {
                written.insert_buffer(address, len);
            }
            all.absorb(written);
        }
    }

    pub fn has_driver(&self) -> bool {
        lock(&self.inner).registers.status != 0
    }

    /// The vCPUs must be stopped.
    pub fn save(&self) -> Result<Saved, StateError> {
        let mut inner = lock(&self.inner);
        inner.finish_reset();
        let position = |ring: &Ring| (ring.queue.next_avail(), ring.queue.next_used());
        Saved::of(&TransportState {
            registers: inner.registers.clone(),
            positions: inner
                .rings
                .iter()
                .map(|ring| ring.as_ref().map_or((0, 0), position))
                .collect(),
            device: inner.device.save()?,
        })
    }

    pub fn restore(&self, saved: &Saved) -> Result<(), StateError> {
        let damaged = || StateError::Damaged(TransportState::KIND);
        let state: TransportState = saved.open()?;
        let mut inner = lock(&self.inner);
        if state.registers.queues.len() != inner.device.model().queues {
            return Err(damaged());
        }
        let rings = state
            .registers
            .rings(&self.memory, &state.positions)
            .map_err(|_| damaged())?;
        inner.device.restore(&state.device)?;
        (inner.registers, inner.rings, inner.reset_due) = (state.registers, rings, false);
        inner.take_up_due = true;
        // Either may have been on its way when the state was saved. A paused device is kicked as it resumes.
        if !inner.rings.is_empty() && !inner.paused {
            self.kick();
        }
        let mut rings = inner.rings.iter().flatten();
        if !rings.all(|ring| ring.has_no_news(&self.memory)) {
            (self.interrupt)();
        }
        Ok(())
    }
}

impl Inner {
    fn offered(&self) -> u64 {
        self.device.model().features | VERSION_1 | EVENT_INDEX
    }

    fn read(&self, offset: u64) -> u32 {
        let registers = &self.registers;
        let queue = registers.queues.get(registers.queue_select as usize);
        match offset {
            MAGIC => u32::from_le_bytes(*b"virt"),
            VERSION => 2,
            DEVICE_ID if self.device.is_present() => self.device.model().id,
            DEVICE_FEATURES if registers.device_features_select < 2 => {
                (self.offered() >> (32 * registers.device_features_select)) as u32
            }
            QUEUE_SIZE_MAX if queue.is_some() => self.device.model().queue_size.into(),
            QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            STATUS => registers.status,
            // There is no such region.
            _ if SHARED_MEMORY_LENGTH.contains(&offset) => u32::MAX,
            _ => 0,
        }
    }

    fn set_status(&mut self, mut status: u32, memory: &Memory) -> Result<(), Fault> {
        if status == 0 {
            self.registers = Registers::new(&*self.device);
            self.reset_due |= !mem::take(&mut self.rings).is_empty();
            return Ok(());
        }
        let features = self.registers.features;
        if features & VERSION_1 == 0 || features & !self.offered() != 0 {
            status &= !FEATURES_OK;
        }
        let was_running = self.registers.is_running();
        self.registers.status |= status;
        if !was_running {
            self.rings = self.registers.rings(memory, &[])?;
        }
        Ok(())
    }

    fn take_up(&mut self) -> Result<(), StateError> {
        if self.take_up_due {
            self.device.take_up()?;
            self.take_up_due = false;
        }
        Ok(())
    }

    fn finish_reset(&mut self) {
        if mem::take(&mut self.reset_due) {
            self.device.reset();
        }
    }

    fn blame(&self, fault: Fault) -> ExitReason {
        fault.blame(self.device.model().name)
    }
}

impl Registers {
    fn new(device: &dyn Device) -> Self {
        let queues = vec![QueueRegisters::default(); device.model().queues];
        Self {
            queues,
            ..Self::default()
        }
    }

    fn is_running(&self) -> bool {
        self.status & (FEATURES_OK | DRIVER_OK) == FEATURES_OK | DRIVER_OK
    }

    fn write(&mut self, offset: u64, value: u32) {
        let running = self.is_running();
        let queue = self
            .queues
            .get_mut(self.queue_select as usize)
            .filter(|_| !running);
        match (offset, queue) {
            (DEVICE_FEATURES_SELECT, _) => self.device_features_select = value,
            (DRIVER_FEATURES_SELECT, _) => self.driver_features_select = value,
            (DRIVER_FEATURES, _) if self.status & FEATURES_OK == 0 => {
                set_half(
                    &mut self.features,
                    self.driver_features_select.into(),
                    value,
                );
            }
            (QUEUE_SELECT, _) => self.queue_select = value,
            (QUEUE_SIZE_CHOSEN, Some(queue)) => queue.size = value,
            (QUEUE_READY, Some(queue)) => queue.ready = value == 1,
            (QUEUE_ADDRESSES.., Some(queue)) if offset.is_multiple_of(4) => {
                let offset = offset - QUEUE_ADDRESSES;
                if let Some(address) = queue.addresses.get_mut(offset as usize / 16) {
                    set_half(address, offset % 16 / 4, value);
                }
            }
            _ => {}
        }
    }

    fn rings(&self, memory: &Memory, positions: &[(u16, u16)]) -> Result<Vec<Option<Ring>>, Fault> {
        let ring = |(index, registers): (usize, &QueueRegisters)| {
            if !registers.ready {
                return Ok(None);
            }
            let (next_avail, next_used) = positions.get(index).copied().unwrap_or_default();
            let [desc_table, avail_ring, used_ring] = registers.addresses;
            let queue = Queue::try_from(QueueState {
                max_size: QUEUE_SIZE,
                size: registers.size.try_into().map_err(|_| Fault::Layout)?,
                ready: true,
                event_idx_enabled: self.features & EVENT_INDEX != 0,
                next_avail,
                next_used,
                desc_table,
                avail_ring,
                used_ring,
            });
            Ring::new(queue.map_err(|_| Fault::Layout)?, memory).map(Some)
        };
        self.queues
            .iter()
            .enumerate()
            .filter(|_| self.is_running())
            .map(ring)
            .collect()
    }
}

fn set_half(whole: &mut u64, half: u64, value: u32) {
    if half < 2 {
        *whole = (*whole & !(0xffff_ffff << (32 * half))) | (u64::from(value) << (32 * half));
    }
}
