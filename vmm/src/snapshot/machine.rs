//! All of a paused VM but its memory, as named sections.

use std::time::UNIX_EPOCH;

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use serde::{Deserialize, Serialize};

use super::sections::{DAMAGED, Format, Sections, decode, encode, vcpu_name};
use crate::error::{During, Error};
use crate::state::{Saved, State};
use crate::sync::lock;
use crate::vm::Vm;

/// What KVM keeps for the whole VM.
#[derive(Serialize, Deserialize)]
pub(super) struct Board {
    interrupt_controllers: [kvm_irqchip; 3],
    /// kvm-clock's nanoseconds. It stands still until the VM is restored.
    clock: u64,
}

impl State for Board {
    const KIND: &str = "board";
    const VERSION: u16 = 1;
}

/// The host's time of day when an image was saved, in microseconds.
#[derive(Serialize, Deserialize)]
struct SavedAt(i64);

impl State for SavedAt {
    const KIND: &str = "saved-at";
    const VERSION: u16 = 1;
}

impl SavedAt {
    fn now() -> Self {
        Self(UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64)
    }
}

pub fn describe_processor(vm: &Vm) -> Result<Vec<u8>, Error> {
    Ok(encode(&*lock(&vm.0.identities))?)
}

pub fn assume_processor(vm: &Vm, bytes: &[u8]) -> Result<(), Error> {
    let identities: Vec<Saved> = decode(bytes)?;
    if identities.len() != vm.0.vcpus.len() {
        return Err(DAMAGED.into());
    }
    for (vcpu, identity) in vm.0.vcpus.iter().zip(&identities) {
        lock(vcpu).assume(identity.open()?, &vm.0.supported, vm.0.vcpus.len() as u8)?;
    }
    *lock(&vm.0.identities) = identities;
    Ok(())
}

/// The board, the console, each vCPU, and each virtio device.
pub fn save(vm: &Vm) -> Result<Sections, Error> {
    let mut sections = Sections::default();
    if vm.0.is_in_image {
        sections.add(SavedAt::KIND, Saved::of(&SavedAt::now())?, false);
    }
    for (index, vcpu) in vm.0.vcpus.iter().enumerate() {
        sections.add(vcpu_name(index), Saved::of(&lock(vcpu).save()?)?, true);
    }
    let chips = [
        KVM_IRQCHIP_PIC_MASTER,
        KVM_IRQCHIP_PIC_SLAVE,
        KVM_IRQCHIP_IOAPIC,
    ];
    let mut board = Board {
        interrupt_controllers: chips.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        }),
        clock: vm.0.kvm.get_clock().during("read the guest's clock")?.clock,
    };
    for chip in &mut board.interrupt_controllers {
        let read = vm.0.kvm.get_irqchip(chip);
        read.during("read an interrupt controller")?;
    }
    sections.add("board", Saved::of(&board)?, true);
    sections.add("console", lock(&vm.0.bus.console).save()?, true);
    for (name, device) in vm.devices() {
        // A guest cannot miss a device that it has never driven.
        sections.add(name, device.save()?, device.has_driver());
    }
    for pair in &vm.0.bus.queue_pairs {
        if pair.transport.has_driver() {
            sections.add(pair.name(), pair.transport.save()?, true);
        }
    }
    Ok(sections)
}

/// A device that has no section stays as it is at power-on.
pub fn restore(vm: &Vm, bytes: &[u8], format: Format) -> Result<(), Error> {
    let mut sections = Sections::decode(bytes, format, vm.0.vcpus.len())?;
    let board: Board = sections.take_essential("board")?.open()?;
    let console = sections.take_essential("console")?;
    for (index, vcpu) in vm.0.vcpus.iter().enumerate() {
        lock(vcpu).restore(&sections.take_essential(&vcpu_name(index))?.open()?)?;
    }
    let devices = vm
        .devices()
        .filter_map(|(name, device)| Some((device, sections.take(name)?)));
    let mut devices: Vec<_> = devices.collect();
    let pairs = vm.0.bus.queue_pairs.iter();
    devices.extend(pairs.filter_map(|pair| Some((&pair.transport, sections.take(&pair.name())?))));
    let saved_at = sections.take(SavedAt::KIND);
    sections.skip_rest()?;
    for chip in &board.interrupt_controllers {
        let set = vm.0.kvm.set_irqchip(chip);
        set.during("restore an interrupt controller")?;
    }
    let clock = kvm_clock_data {
        clock: board.clock,
        ..Default::default()
    };
    vm.0.kvm.set_clock(&clock).during("set the guest's clock")?;
    if let Some(saved_at) = saved_at {
        let SavedAt(then) = saved_at.open()?;
        *lock(&vm.0.clock_lag_us) = SavedAt::now().0.saturating_sub(then);
    }
    // Last, as they raise interrupts.
    lock(&vm.0.bus.console).restore(&console)?;
    for (device, saved) in devices {
        device.restore(&saved)?;
    }
    Ok(())
}
