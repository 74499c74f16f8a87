//! A vCPU and the loop that runs it.

mod cpuid;
mod dax_faults;
pub mod features;
pub mod policy;
pub mod registers;
mod retries;
mod saved;
mod statistics;

use std::time::Instant;
use std::{io, thread};

use kvm_bindings::{CpuId, KVM_INTERNAL_ERROR_EMULATION, kvm_cpuid_entry2, kvm_pre_fault_memory};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_ref};

use self::dax_faults::DaxFaults;
use self::retries::Retries;
#[cfg(test)]
pub use self::saved::{Identity, VcpuState};
use self::statistics::Statistics;
use crate::bus::{Bus, DAX_STALL};
use crate::error::{During, Error, os_result};
use crate::exit::ExitReason;
use crate::pause_gate::kick_signal;

const KVM_SET_SIGNAL_MASK: libc::Ioctl = 0x4004_ae8b;
const KVM_PRE_FAULT_MEMORY: libc::Ioctl = 0xc040_aed5;
const HALT_PORT: u16 = 0x5e0;
const NO_COUNT: u32 = u32::MAX;
const USER_END: u64 = 1 << 47;
const INVALID_OPCODE: u8 = 6;

pub struct Vcpu {
    id: u8,
    fd: VcpuFd,
    cpuid: Vec<kvm_cpuid_entry2>,
    tsc_khz: u32,
    scales_tsc: bool,
    statistics: Option<Statistics>,
    /// Those before it was restored, which the guest has counted too.
    earlier_halts: u32,
    retries: Retries,
    dax_faults: DaxFaults,
}

impl Vcpu {
    /// It has yet to be booted or restored.
    pub fn new(vm: &VmFd, id: u8) -> Result<Self, Error> {
        let fd = vm.create_vcpu(id.into()).during("create a vCPU")?;
        accept_kicks(&fd).during("set a vCPU's signal mask")?;
        Ok(Self {
            id,
            cpuid: Vec::new(),
            // KVM gives none where the counter is unsteady.
            tsc_khz: fd.get_tsc_khz().unwrap_or(0),
            scales_tsc: vm.check_extension(kvm_ioctls::Cap::TscControl),
            statistics: Statistics::open(&fd),
            earlier_halts: 0,
            retries: Retries::default(),
            dax_faults: DaxFaults::default(),
            fd,
        })
    }

    /// vCPU 0 starts at `entry`. The others wait for it to wake them.
    pub fn boot(&mut self, model: &[kvm_cpuid_entry2], count: u8, entry: u64) -> Result<(), Error> {
        self.set_cpuid(cpuid::for_vcpu(model, self.id, count))?;
        registers::set_msrs(&self.fd)?;
        if self.id == 0 {
            registers::enter_protected_mode(&self.fd, entry, 0)?;
        }
        Ok(())
    }

    fn set_cpuid(&mut self, entries: Vec<kvm_cpuid_entry2>) -> Result<(), Error> {
        let cpuid = CpuId::from_entries(&entries)
            .map_err(io::Error::other)
            .during("list CPUID leaves")?;
        self.cpuid = entries;
        self.fd.set_cpuid2(&cpuid).during("set a vCPU's CPUID")
    }

    /// Maps memory as the guest's faults would. It needs Linux 6.11.
    pub fn map(&self, gpa: u64, size: u64) -> io::Result<()> {
        let mut range = kvm_pre_fault_memory {
            gpa,
            size,
            ..Default::default()
        };
        // SAFETY: the request reads and writes that structure.
        os_result(unsafe { ioctl_with_mut_ref(&self.fd, KVM_PRE_FAULT_MEMORY, &mut range) })?;
        Ok(())
    }

    fn halts(&self) -> Option<u32> {
        let since = self.statistics.as_ref()?.halts()?;
        Some(self.earlier_halts.wrapping_add(since))
    }

    /// Runs the guest until a kick. KVM has then completed the last access to a device, so the
    /// vCPU's state is whole.
    pub fn run(&mut self, bus: &Bus) -> Result<(), ExitReason> {
        while self.step(bus)? {}
        Ok(())
    }

    fn step(&mut self, bus: &Bus) -> Result<bool, ExitReason> {
        let id = self.id;
        let failed = |what: String| Err(ExitReason::Failed(format!("vCPU {id}: {what}")));
        match self.fd.run() {
            Ok(VcpuExit::IoIn(HALT_PORT, data)) if data.len() == 4 => {
                let count = self.statistics.as_ref().and_then(Statistics::halts);
                let count = count.map(|since| self.earlier_halts.wrapping_add(since));
                data.copy_from_slice(&count.unwrap_or(NO_COUNT).to_le_bytes());
            }
            Ok(VcpuExit::IoIn(DAX_STALL, data)) if data.len() == 4 => {
                let count = (self.statistics.as_ref()).and_then(Statistics::unfixed_faults);
                data.copy_from_slice(&count.unwrap_or(NO_COUNT).to_le_bytes());
            }
            Ok(VcpuExit::IoIn(port, data)) => bus.port_in(port, data)?,
            Ok(VcpuExit::IoOut(port, data)) => bus.port_out(port, data)?,
            Ok(VcpuExit::MmioRead(address, data)) => bus.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write(address, data)?,
            Ok(VcpuExit::Shutdown) => return Err(ExitReason::TripleFault),
            Ok(VcpuExit::InternalError) => self.internal_error()?,
            Ok(VcpuExit::FailEntry(reason, _)) => {
                return failed(format!(
                    "the processor refused the guest's state ({reason:#x})"
                ));
            }
            Ok(VcpuExit::MemoryFault { .. }) => self.memory_fault(bus)?,
            Err(error) if error.errno() == libc::EFAULT => self.memory_fault(bus)?,
            Ok(exit) => return failed(format!("unexpected exit from KVM: {exit:?}")),
            Err(error) if error.errno() == libc::EINTR => return Ok(false),
            Err(error) if error.errno() == libc::EAGAIN => {
                let Some(delay) = self.retries.next_delay(Instant::now()) else {
                    let cause = "the host may have reached a limit on processes, such as pids.max";
                    return failed(format!("KVM cannot run it: {error}; {cause}"));
                };
                thread::park_timeout(delay);
                return Ok(false);
            }
            Err(error) => return failed(format!("KVM cannot run it: {error}")),
        }
        Ok(true)
    }

    fn memory_fault(&mut self, bus: &Bus) -> Result<(), ExitReason> {
        match &bus.dax {
            Some(window) if self.dax_faults.pass_on(&self.fd, window) => Ok(()),
            _ => Err(ExitReason::Failed(format!(
                "vCPU {}: KVM cannot run it: the host cannot supply a page of its memory",
                self.id
            ))),
        }
    }

    fn internal_error(&mut self) -> Result<(), ExitReason> {
        // SAFETY: KVM fills this member of the union for this exit reason.
        let kind = unsafe { self.fd.get_kvm_run().__bindgen_anon_1.internal.suberror };
        let address = self.fd.get_regs().map_or(u64::MAX, |regs| regs.rip);
        let place = format!("vCPU {} at {address:#x}", self.id);
        match kind {
            // KVM raises #UD for what it cannot emulate, but in ring 0 it first asks
            // us. An application must get its SIGILL there too.
            KVM_INTERNAL_ERROR_EMULATION if address < USER_END && self.raises_invalid_opcode() => {
                Ok(())
            }
            KVM_INTERNAL_ERROR_EMULATION => Err(ExitReason::EmulationFailure(place)),
            _ => Err(ExitReason::Failed(format!(
                "KVM's internal error {kind}, {place}"
            ))),
        }
    }

    fn raises_invalid_opcode(&self) -> bool {
        self.fd.get_vcpu_events().is_ok_and(|events| {
            let exception = events.exception;
            exception.injected | exception.pending != 0 && exception.nr == INVALID_OPCODE
        })
    }
}

/// The thread blocks the kick except while it is in the guest. So a kick is
/// never delivered and never lost: it stays pending, and ends KVM_RUN.
fn accept_kicks(vcpu: &VcpuFd) -> io::Result<()> {
    let blocked: u64 = !(1 << (kick_signal() - 1));
    let mask = [8, blocked as u32, (blocked >> 32) as u32];
    // SAFETY: `mask` is a kvm_signal_mask: a length, and that many bytes.
    os_result(unsafe { ioctl_with_ref(vcpu, KVM_SET_SIGNAL_MASK, &mask) })?;
    Ok(())
}
