//! Making a VM, and setting it going.

use std::sync::{Arc, Mutex, OnceLock};

use kvm_bindings::KVM_MAX_CPUID_ENTRIES;
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};

use crate::bus::Bus;
use crate::config::{Config, MAX_VCPUS, MIN_MEMORY, NIC_SLOTS, Share, Vsock};
use crate::console::Console;
use crate::cpu::Vcpu;
use crate::error::{During, Error};
use crate::exit::{Ending, ExitReason};
use crate::memory::{self, Memory};
use crate::seccomp::{self, Kind, Rule};
use crate::thread::{Spawner, event};
use crate::virtio::{self, Transport, Worker};
use crate::vm::Vm;
use crate::{boot, host, layout};

/// The network slots, vsock, rng and balloon. The share comes after them.
const FIXED_DEVICES: usize = NIC_SLOTS as usize + 3;

/// A VM that has not run yet. KVM ties it to this process: do not fork.
pub struct Machine {
    vm: VmFd,
    memory: Memory,
    vcpus: Vec<Vcpu>,
    console: Console,
    share: Option<Share>,
    vsock: Vsock,
}

impl Machine {
    /// Creates the VM and loads its kernel. Starts no thread.
    pub fn new(mut config: Config) -> Result<Self, Error> {
        validate(&config)?;
        let devices = FIXED_DEVICES + usize::from(config.share.is_some());
        let line = boot::command_line(
            config.memory,
            devices,
            config.debug_log.is_some(),
            &config.command_line,
        )?;
        let memory = memory::allocate(config.memory)?;
        let entry = boot::load(
            &memory,
            &mut config.kernel,
            &config.initramfs,
            &line,
            config.vcpus,
        )?;

        let kvm = host::adopt(config.kvm);
        let vm = host::create_vm(&kvm)?;
        // SAFETY: a vCPU runs only with a `Bus`, which holds the memory.
        unsafe { memory::register(&memory, &vm) }?;
        // No PIT: the guest has kvm-clock and the TSC deadline timer.
        vm.create_irq_chip()
            .during("create the interrupt controllers")?;
        let cpuid = kvm
            .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
            .during("read KVM's CPUID")?;
        let vcpus = (0..config.vcpus)
            .map(|id| Vcpu::new(&vm, &cpuid, id, config.vcpus, entry))
            .collect::<Result<_, _>>()?;

        let interrupt = event().during("create the serial port")?;
        vm.register_irqfd(&interrupt, layout::SERIAL_IRQ)
            .during("wire the serial port")?;
        Ok(Self {
            vm,
            memory,
            vcpus,
            console: Console::new(interrupt, config.debug_log),
            share: config.share,
            vsock: config.vsock,
        })
    }

    /// Boots the guest. Each of the VM's threads is under its seccomp filter by
    /// then. With a share, the process's umask becomes 0.
    pub fn start(self) -> Result<Vm, Error> {
        self.launch(None)
    }

    /// As [`start`](Self::start), but also [confines](seccomp::confine) the
    /// calling thread before the guest's first instruction.
    pub fn start_confined(self, rules: &[Rule]) -> Result<Vm, Error> {
        self.launch(Some(rules))
    }

    fn launch(self, caller: Option<&[Rule]>) -> Result<Vm, Error> {
        let ending = Arc::new(Ending::new().during("create the VM's events")?);
        let gate = Arc::new(OnceLock::new());
        let started = self.spawn_threads(&ending, &gate).and_then(|vm| {
            caller.map_or(Ok(()), seccomp::confine)?;
            Ok(vm)
        });
        if started.is_err() {
            ending.begin(ExitReason::Stopped);
        }
        gate.get_or_init(|| ());
        started
    }

    fn spawn_threads(self, ending: &Arc<Ending>, gate: &Arc<OnceLock<()>>) -> Result<Vm, Error> {
        let new_worker = || Worker::new(&self.memory, ending).during("create a device thread");
        let mut devices = new_worker()?;
        let mut transports = Vec::new();
        for _ in 0..NIC_SLOTS {
            transports.push(devices.add(|watcher| Ok(virtio::Net::new(watcher)))?);
        }
        transports.push(devices.add(|watcher| virtio::Vsock::new(self.vsock, watcher))?);
        transports.push(devices.add(|_| Ok(virtio::Rng))?);
        transports.push(devices.add(|_| Ok(virtio::Balloon))?);

        if let Some(share) = self.share {
            let spawner = Spawner::new(Kind::Files, ending)?;
            let mut files = new_worker()?;
            transports.push(files.add(|watcher| {
                let fs = virtio::Fs::new(share, &self.memory, &watcher)?;
                for helper in fs.helpers() {
                    spawner.spawn("files-sync", helper)?;
                }
                Ok(fs)
            })?);
            spawner.spawn("files", move || files.run())?;
        }
        wire(&self.vm, &transports).during("wire the devices")?;
        let completion = ending.clone();
        Spawner::new(Kind::Devices, ending)?.spawn("devices", move || {
            devices.run();
            completion.complete();
        })?;

        let bus = Arc::new(Bus {
            memory: self.memory,
            console: Mutex::new(self.console),
            virtio: transports,
        });
        // KVM drops its irqfds when the VM's descriptor closes, so each vCPU holds it.
        let vm = Arc::new(self.vm);
        let spawner = Spawner::new(Kind::Vcpu, ending)?;
        for (id, vcpu) in self.vcpus.into_iter().enumerate() {
            let (vm, bus, ending, gate) = (vm.clone(), bus.clone(), ending.clone(), gate.clone());
            spawner.spawn(&format!("vcpu{id}"), move || {
                gate.wait();
                vcpu.run(&bus, &ending);
                drop(vm);
            })?;
        }
        Ok(Vm::new(bus, ending.clone()))
    }
}

fn validate(config: &Config) -> Result<(), Error> {
    if !(1..=MAX_VCPUS).contains(&config.vcpus) {
        return Err(Error::Config(format!(
            "a VM has 1 to {MAX_VCPUS} vCPUs, not {}",
            config.vcpus
        )));
    }
    if config.memory < MIN_MEMORY {
        return Err(Error::Config(format!(
            "a VM needs at least {} MiB of memory, not {} bytes",
            MIN_MEMORY >> 20,
            config.memory
        )));
    }
    Ok(())
}

/// Lets KVM pass kicks and interrupts without leaving the kernel, and swallow
/// the acknowledgements, which mean nothing on an edge-triggered line.
fn wire(vm: &VmFd, transports: &[Arc<Transport>]) -> std::io::Result<()> {
    let unheard = event()?;
    for (index, transport) in transports.iter().enumerate() {
        let register = |offset| IoEventAddress::Mmio(layout::virtio_address(index) + offset);
        vm.register_ioevent(
            transport.kick_event(),
            &register(virtio::QUEUE_NOTIFY),
            NoDatamatch,
        )?;
        vm.register_ioevent(&unheard, &register(virtio::INTERRUPT_ACK), NoDatamatch)?;
        vm.register_irqfd(transport.interrupt_event(), layout::virtio_irq(index))?;
    }
    Ok(())
}
