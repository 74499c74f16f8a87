//! Making a VM, and setting it going.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use kvm_bindings::kvm_cpuid_entry2;
use kvm_ioctls::VmFd;

use crate::bus::Bus;
use crate::config::{
    Config, DISK_SLOTS, MAX_QUEUE_PAIRS, MAX_VCPUS, MIN_MEMORY, NIC_SLOTS, Share, Vsock,
};
use crate::console::Console;
use crate::cpu::{Vcpu, features, policy};
use crate::cpu_model::CpuGeneration;
use crate::dax::{Dax, DaxWindow};
use crate::error::{During, Error};
use crate::exit::{Ending, ExitReason};
use crate::memory::{self, Memory, Paging};
use crate::queue_pairs::QueuePair;
use crate::seccomp::Kind;
use crate::snapshot::image;
use crate::state::Saved;
use crate::sync::{event, lock};
use crate::thread::spawn;
use crate::virtio::{self, Interrupt, Worker};
use crate::vm::{Parts, Vm};
use crate::{boot, doorbells, host, layout};

/// The network slots, vsock, rng and balloon. The share comes after them, and then the disk slots.
const FIXED_DEVICES: usize = NIC_SLOTS as usize + 3;

/// A VM that has not run yet. KVM ties it to this process: do not fork.
pub struct Machine {
    vm: Arc<VmFd>,
    memory: Memory,
    dax: Option<Arc<DaxWindow>>,
    paging: Paging,
    page_map: Option<File>,
    is_in_image: bool,
    supported: Vec<kvm_cpuid_entry2>,
    vcpus: Vec<Vcpu>,
    console: Console,
    share: Option<Share>,
    mountinfo: Option<File>,
    inotify: Option<OwnedFd>,
    vsock: Vsock,
    takes_disks: bool,
    file_threads: usize,
    has_request_port: bool,
    queue_pairs: u8,
}

impl Machine {
    /// Creates the VM, and loads its kernel if it has one. Starts no thread.
    pub fn new(config: Config) -> Result<Self, Error> {
        Self::create(config, None, None, Dax::Off)
    }

    /// The same, with an empty file for its memory. A [`SnapshotWriter`](crate::SnapshotWriter) on
    /// that file then adds only the state, which makes it an [image](crate::Snapshot::open_image).
    /// The guest must end before it runs again.
    pub fn in_image(config: Config, file: &File) -> Result<Self, Error> {
        Self::create(config, Some(file), None, Dax::Off)
    }

    /// Either of those. A generation takes the place of the boot's CPU model.
    pub fn create(
        config: Config,
        image: Option<&File>,
        generation: Option<CpuGeneration>,
        dax: Dax,
    ) -> Result<Self, Error> {
        validate(&config)?;
        let memory = memory::allocate(config.memory)?;
        if let Some(file) = image {
            // Loading names the fault of a kernel that cannot be read.
            let boot = config.boot.as_ref();
            let kernel = boot.and_then(|boot| boot::segments(&boot.kernel).ok());
            image::share(&memory, file, &kernel.unwrap_or_default()).during("map the image")?;
        }
        config.paging.apply(&memory)?;
        let kvm = host::adopt(config.kvm);
        let vm = Arc::new(host::create_vm(&kvm)?);
        policy::apply(&vm)?;
        // SAFETY: a vCPU runs only with a `Bus`, which holds the memory.
        unsafe { memory::register(&memory, &vm, false) }?;
        let supported = host::supported_cpuid(&kvm)?.to_vec();
        let dax = DaxWindow::new(dax, config.memory, features::address_bits(&supported))?;
        if let Some(window) = &dax {
            // SAFETY: the `Bus` holds this too.
            unsafe { window.register(vm.clone()) }?;
        }
        // No PIT: the guest has kvm-clock and the TSC deadline timer.
        vm.create_irq_chip()
            .during("create the interrupt controllers")?;
        let vcpus = (0..config.vcpus).map(|id| Vcpu::new(&vm, id));
        let mut vcpus = vcpus.collect::<Result<Vec<_>, _>>()?;

        if let Some(mut boot) = config.boot {
            let level = generation.map_or(boot.cpu, CpuGeneration::level);
            let model = features::restrict(&supported, level, generation).map_err(|absent| {
                let name = generation.map_or(level.to_string(), |it| it.name().into());
                Error::Config(format!("this host's CPU is not {name}: it lacks {absent}"))
            })?;
            let devices = FIXED_DEVICES
                + config
                    .share
                    .as_ref()
                    .map_or(0, |_| 1 + usize::from(DISK_SLOTS));
            let verbose = config.debug_log.is_some();
            let line = boot::command_line(config.memory, devices, verbose, &boot.command_line)?;
            let entry = boot::load(
                &memory,
                &mut boot.kernel,
                &boot.initramfs,
                &line,
                config.vcpus,
            )?;
            for vcpu in &mut vcpus {
                vcpu.boot(&model, config.vcpus, entry)?;
            }
        }
        let interrupt = event().during("create the serial port")?;
        vm.register_irqfd(&interrupt, layout::SERIAL_IRQ)
            .during("wire the serial port")?;
        Ok(Self {
            vm,
            memory,
            dax,
            paging: config.paging,
            page_map: config.page_map,
            is_in_image: image.is_some(),
            supported,
            vcpus,
            console: Console::new(interrupt, config.debug_log),
            share: config.share,
            mountinfo: None,
            inotify: None,
            vsock: config.vsock,
            takes_disks: false,
            file_threads: virtio::FILE_THREADS,
            has_request_port: false,
            queue_pairs: 1,
        })
    }

    /// Takes /proc/self/mountinfo, opened inside any jail. Without it, a file system of the share
    /// that stops answering holds up the others.
    pub fn with_mountinfo(self, mountinfo: File) -> Self {
        let mountinfo = Some(mountinfo);
        Self { mountinfo, ..self }
    }

    /// Takes a new inotify instance that does not block. Without one, the guest trusts what it knows
    /// of a file for a second, and waits for each write.
    pub fn with_inotify(self, inotify: OwnedFd) -> Self {
        let inotify = Some(inotify);
        Self { inotify, ..self }
    }

    /// Gives it the thread that [`Vm::attach_disk`] needs.
    pub fn with_disks(self, takes_disks: bool) -> Self {
        Self {
            takes_disks,
            ..self
        }
    }

    /// From one to the usual six. Each file system that stalls, and each sync, holds one.
    pub fn with_file_threads(self, count: usize) -> Self {
        Self {
            file_threads: count.clamp(1, virtio::FILE_THREADS),
            ..self
        }
    }

    /// Lets a vCPU's thread answer short requests for local files, and so gives it most of the file
    /// threads' system calls. It needs [`with_mountinfo`](Self::with_mountinfo).
    pub fn with_request_port(self, has_request_port: bool) -> Self {
        Self {
            has_request_port,
            ..self
        }
    }

    /// Lets each network interface have this many, up to [`MAX_QUEUE_PAIRS`]. Each after the first
    /// takes a thread. A saved guest needs as many as it has used.
    pub fn with_queue_pairs(self, count: u8) -> Self {
        Self {
            queue_pairs: count.clamp(1, MAX_QUEUE_PAIRS),
            ..self
        }
    }

    /// Boots the guest.
    pub fn start(self) -> Result<Vm, Error> {
        self.start_paused().inspect(Vm::resume)
    }

    /// Starts the VM's threads, each under its seccomp filter, but not the guest. The caller can
    /// then fill a blank VM and [confine](crate::seccomp::confine) itself, before
    /// [`Vm::resume`].
    pub fn start_paused(self) -> Result<Vm, Error> {
        let ending = Arc::new(Ending::new().during("create the VM's events")?);
        self.spawn_threads(&ending)
            .inspect_err(|_| ending.begin(ExitReason::Stopped))
    }

    fn spawn_threads(self, ending: &Arc<Ending>) -> Result<Vm, Error> {
        let new_worker = || Worker::new(&self.memory, ending).during("create a device thread");
        let mut devices = new_worker()?.moderated();
        let mut transports = Vec::new();
        let line = |earlier: &[_]| interrupt(&self.vm, layout::virtio_irq(earlier.len()));
        for _ in 0..NIC_SLOTS {
            transports
                .push(devices.add(line(&transports), |watcher| Ok(virtio::Net::new(watcher)))?);
        }
        transports.push(devices.add(line(&transports), |watcher| {
            virtio::Vsock::new(self.vsock, watcher)
        })?);
        transports.push(devices.add(line(&transports), |_| Ok(virtio::Rng))?);
        transports.push(devices.add(line(&transports), |_| Ok(virtio::Balloon))?);
        let (mut queue_pairs, mut pair_workers) = (Vec::new(), Vec::new());
        for number in 1..self.queue_pairs {
            let mut worker = new_worker()?.moderated();
            let line = |irq| interrupt(&self.vm, irq);
            queue_pairs.extend(QueuePair::for_each_slot(number, &mut worker, line)?);
            pair_workers.push((format!("net-queue{number}"), worker));
        }
        let pairs = Vec::from_iter(queue_pairs.iter().map(|pair| pair.transport.clone()));

        let takes_disks = self.takes_disks && self.share.is_some();
        let has_request_port = self.has_request_port && self.mountinfo.is_some();
        let (mut locks, mut file_requests) = (None, None);
        if let Some(share) = self.share {
            let mut files = new_worker()?;
            let transport = files.add(line(&transports), |watcher| {
                let (mountinfo, dax) = (self.mountinfo, self.dax.clone());
                virtio::Fs::new(share, mountinfo, self.inotify, &self.memory, dax, &watcher)
            })?;
            let (jobs, coherence) =
                transport.with(|fs: &mut virtio::Fs| (fs.jobs.clone(), fs.coherence.clone()));
            locks = Some(transport.with(|fs: &mut virtio::Fs| fs.lock_port()));
            let request_port = || transport.with(|fs: &mut virtio::Fs| fs.request_port());
            file_requests = has_request_port.then(request_port);
            transports.push(transport);
            (transports.iter().chain(&pairs)).for_each(|device| device.follow(&coherence));
            let thread = |_| {
                let (jobs, mut worker) = (jobs.clone(), files.spare());
                ("files".into(), move || {
                    while jobs.wait_to_lead() {
                        worker.run(|| ());
                    }
                })
            };
            spawn(Kind::Files, ending, (0..self.file_threads).map(thread))?;
        }
        // A network slot waits for its tap, and rng and balloon are kicked too seldom to gain.
        for index in [NIC_SLOTS.into(), FIXED_DEVICES] {
            if let Some(transport) = transports.get(index) {
                doorbells::wire(&self.vm, layout::virtio_address(index), transport)?;
            }
        }
        if takes_disks {
            let mut disks = new_worker()?;
            for _ in 0..DISK_SLOTS {
                transports.push(disks.add(line(&transports), |_| Ok(virtio::Block::default()))?);
            }
            spawn(
                Kind::Disks,
                ending,
                [("disks".into(), move || disks.run(|| ()))],
            )?;
        }
        // The file threads apply the queued writes as they end, and the last output follows.
        let serve = |mut worker: Worker| {
            let first = transports[0].clone();
            move || worker.run(|| _ = first.flush_writes())
        };
        let (completion, mut serve_devices) = (ending.clone(), serve(devices));
        let serve_and_complete = move || {
            serve_devices();
            // Their own threads may not have run since.
            pairs.iter().for_each(|pair| _ = pair.process());
            completion.complete();
        };
        let mut threads: Vec<(_, Box<dyn FnOnce() + Send>)> = Vec::new();
        for (name, worker) in pair_workers {
            threads.push((name, Box::new(serve(worker))));
        }
        threads.push(("devices".into(), Box::new(serve_and_complete)));
        spawn(Kind::Devices, ending, threads)?;

        let vcpu_kind = match file_requests {
            Some(_) => Kind::VcpuWithFiles,
            None => Kind::Vcpu,
        };
        let identities = self.vcpus.iter().map(|vcpu| Saved::of(&vcpu.identity()));
        let vm = Vm::new(Parts {
            identities: Mutex::new(identities.collect::<Result<_, _>>()?),
            bus: Bus {
                memory: self.memory,
                dax: self.dax,
                console: Mutex::new(self.console),
                locks,
                file_requests,
                virtio: transports,
                queue_pairs,
            },
            ending: ending.clone(),
            kvm: self.vm,
            vcpus: self.vcpus.into_iter().map(Mutex::new).collect(),
            supported: self.supported,
            paging: self.paging,
            page_map: self.page_map,
            is_in_image: self.is_in_image,
            mapped: Mutex::default(),
            layers: Mutex::default(),
            clock_lag_us: Mutex::default(),
        });
        vm.pause()?;
        let thread = |id: usize| {
            // KVM drops the console's irqfd when the VM's descriptor closes, so each vCPU holds it.
            let vm = vm.0.clone();
            (format!("vcpu{id}"), move || {
                let run = || {
                    let outcome = lock(&vm.vcpus[id]).run(&vm.bus);
                    outcome.unwrap_or_else(|reason| vm.ending.begin(reason));
                };
                while vm.ending.pause_gate.turn(run) {}
            })
        };
        spawn(vcpu_kind, ending, (0..vm.0.vcpus.len()).map(thread))?;
        Ok(vm)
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

/// Pulses a pin of the I/O APIC. An irqfd would leave that to a worker thread of the host's kernel.
fn interrupt(vm: &Arc<VmFd>, irq: u32) -> Interrupt {
    let vm = vm.clone();
    Box::new(move || {
        for level in [true, false] {
            // It fails only for a VM that has no interrupt controller.
            let _ = vm.set_irq_line(irq, level);
        }
    })
}
