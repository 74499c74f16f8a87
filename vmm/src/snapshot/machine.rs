//! All of a paused VM but its memory, as a list of sections.

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use serde::{Deserialize, Serialize};

use crate::error::{During, Error};
use crate::state::{Saved, State, StateError};
use crate::thread::lock;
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

pub fn describe_processor(vm: &Vm) -> Result<Vec<u8>, Error> {
    Ok(encode(&lock(&vm.0.identities))?)
}

pub fn assume_processor(vm: &Vm, bytes: &[u8]) -> Result<(), Error> {
    let identities = decode(bytes, vm.0.vcpus.len())?;
    for (vcpu, identity) in vm.0.vcpus.iter().zip(&identities) {
        lock(vcpu).assume(identity.open()?, &vm.0.supported, vm.0.vcpus.len() as u8)?;
    }
    *lock(&vm.0.identities) = identities;
    Ok(())
}

/// The board, the console, each vCPU, and each virtio device.
pub fn save(vm: &Vm) -> Result<Vec<u8>, Error> {
    let vcpus =
        vm.0.vcpus
            .iter()
            .map(|cpu| Ok(Saved::of(&lock(cpu).save()?)?));
    let vcpus = vcpus.collect::<Result<Vec<_>, Error>>()?;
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
    let mut sections = vec![Saved::of(&board)?, lock(&vm.0.bus.console).save()?];
    sections.extend(vcpus);
    for device in &vm.0.bus.virtio {
        sections.push(device.save()?);
    }
    Ok(encode(&sections)?)
}

pub fn restore(vm: &Vm, bytes: &[u8]) -> Result<(), Error> {
    let sections = decode(bytes, 2 + vm.0.vcpus.len() + vm.0.bus.virtio.len())?;
    let (board, console): (Board, _) = (sections[0].open()?, &sections[1]);
    let (vcpus, devices) = sections[2..].split_at(vm.0.vcpus.len());
    for (vcpu, saved) in vm.0.vcpus.iter().zip(vcpus) {
        lock(vcpu).restore(&saved.open()?)?;
    }
    for chip in &board.interrupt_controllers {
        let set = vm.0.kvm.set_irqchip(chip);
        set.during("restore an interrupt controller")?;
    }
    let clock = kvm_clock_data {
        clock: board.clock,
        ..Default::default()
    };
    vm.0.kvm.set_clock(&clock).during("set the guest's clock")?;
    // Last, as they raise interrupts.
    lock(&vm.0.bus.console).restore(console)?;
    for (device, saved) in vm.0.bus.virtio.iter().zip(devices) {
        device.restore(saved)?;
    }
    Ok(())
}

fn encode(sections: &[Saved]) -> Result<Vec<u8>, StateError> {
    postcard::to_stdvec(sections).map_err(|_| StateError::Damaged("the VM"))
}

pub(super) fn decode(bytes: &[u8], count: usize) -> Result<Vec<Saved>, StateError> {
    match postcard::take_from_bytes::<Vec<Saved>>(bytes) {
        Ok((sections, [])) if sections.len() == count => Ok(sections),
        _ => Err(StateError::Damaged("the VM")),
    }
}
