//! Reads a stopped vCPU's state, and puts it into a new one.

use std::io;

use kvm_bindings::{
    Msrs, kvm_cpuid_entry2, kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs,
    kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use serde::{Deserialize, Serialize};

use super::{Vcpu, cpuid, features};
use crate::error::{During, Error};
use crate::state::{State, StateError};

const TSC: u32 = 0x10;

/// Those that a guest can change, in the order in which to restore them. A host may lack some.
const MSRS: [u32; 30] = [
    // SYSENTER and SYSCALL
    0x174,
    0x175,
    0x176,
    0xc000_0081,
    0xc000_0082,
    0xc000_0083,
    0xc000_0084,
    0xc000_0102,
    // The TSC, its adjustment and its companion; then the deadline, which counts from it
    TSC,
    0x3b,
    0xc000_0103,
    0x6e0,
    // Memory types
    0x277,
    0x2ff,
    // Speculation
    0x48,
    0x122,
    0xc001_011f,
    // Extended state
    0xda0,
    0x1c4,
    0x1c5,
    // UMWAIT, CPUID faulting, and each vendor's odds and ends
    0xe1,
    0x140,
    0x1a0,
    0xc001_0015,
    // KVM's clock, asynchronous faults (the vector first), stolen time, EOI and polling
    0x4b56_4d01,
    0x4b56_4d06,
    0x4b56_4d02,
    0x4b56_4d03,
    0x4b56_4d04,
    0x4b56_4d05,
];

/// What a vCPU has told the guest of itself. It never changes.
#[derive(Serialize, Deserialize)]
pub struct Identity {
    cpuid: Vec<kvm_cpuid_entry2>,
    tsc_khz: u32,
}

impl State for Identity {
    const KIND: &str = "cpu-identity";
    const VERSION: u16 = 1;
}

/// The structures are KVM's, byte for byte.
#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    mp_state: kvm_mp_state,
    events: kvm_vcpu_events,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: Option<kvm_xcrs>,
    debug: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    halts: u32,
}

impl State for VcpuState {
    const KIND: &str = "vcpu";
    const VERSION: u16 = 1;
}

impl Vcpu {
    pub fn identity(&self) -> Identity {
        Identity {
            cpuid: self.cpuid.clone(),
            tsc_khz: self.tsc_khz,
        }
    }

    /// Makes a vCPU that has never run look like another host's, if this host can.
    pub fn assume(
        &mut self,
        identity: Identity,
        supported: &[kvm_cpuid_entry2],
        count: u8,
    ) -> Result<(), Error> {
        let unfit = |reason| Err(StateError::Unfit(reason).into());
        let own = cpuid::for_vcpu(supported, self.id, count);
        if let Some(reason) = features::shortfall(&identity.cpuid, &own) {
            return unfit(reason);
        }
        if identity.tsc_khz != self.tsc_khz {
            let is_exact = can_run_tsc_at(identity.tsc_khz, self.tsc_khz, self.scales_tsc);
            if is_exact && self.fd.set_tsc_khz(identity.tsc_khz).is_ok() {
                self.tsc_khz = identity.tsc_khz;
            } else if features::has_invariant_tsc(&identity.cpuid) {
                return unfit(format!(
                    "this host cannot run its time stamp counter at {} kHz",
                    identity.tsc_khz
                ));
            }
        }
        self.set_cpuid(identity.cpuid)
    }

    pub fn save(&self) -> Result<VcpuState, Error> {
        const ACTION: &str = "read a vCPU's state";
        let fd = &self.fd;
        // Reading the first two can change registers.
        Ok(VcpuState {
            mp_state: fd.get_mp_state().during(ACTION)?,
            events: fd.get_vcpu_events().during(ACTION)?,
            regs: fd.get_regs().during(ACTION)?,
            sregs: fd.get_sregs().during(ACTION)?,
            xsave: fd.get_xsave().during(ACTION)?,
            xcrs: fd.get_xcrs().ok().filter(|xcrs| xcrs.nr_xcrs > 0),
            debug: fd.get_debug_regs().during(ACTION)?,
            lapic: fd.get_lapic().during(ACTION)?,
            msrs: MSRS
                .into_iter()
                .filter_map(|index| Some((index, self.msr(index)?)))
                .collect(),
            halts: self.halts().unwrap_or(0),
        })
    }

    pub fn restore(&mut self, state: &VcpuState) -> Result<(), Error> {
        const ACTION: &str = "restore a vCPU's state";
        let fd = &self.fd;
        fd.set_regs(&state.regs).during(ACTION)?;
        fd.set_sregs(&as_loaded(state.sregs)).during(ACTION)?;
        // SAFETY: the area outgrows the structure only for a process that has asked for AMX.
        unsafe { fd.set_xsave(&state.xsave) }.during(ACTION)?;
        // Without XSAVE, the register has its initial value.
        if let Some(xcrs) = state.xcrs.as_ref().filter(|xcrs| xcrs.xcrs[0].value != 1) {
            fd.set_xcrs(xcrs).during(ACTION)?;
        }
        fd.set_debug_regs(&state.debug).during(ACTION)?;
        fd.set_lapic(&state.lapic).during(ACTION)?;
        for &(index, data) in &state.msrs {
            if !MSRS.contains(&index) {
                return Err(StateError::Damaged(VcpuState::KIND).into());
            }
            // Before Linux 6.7, a value within a second of the last one written only asks KVM to
            // match that. The other vCPUs should match the first, but the first must not match 0.
            if index == TSC && self.id == 0 {
                let distant = one_msr(TSC, data.wrapping_add(1 << 48)).during(ACTION)?;
                fd.set_msrs(&distant).during(ACTION)?;
            }
            let set = fd.set_msrs(&one_msr(index, data).during(ACTION)?);
            // One that this host lacks does no harm if the guest never used it.
            if set.during(ACTION)? == 0 && data != 0 {
                let reason = format!("this host's KVM cannot set MSR {index:#x} to {data:#x}");
                return Err(StateError::Unfit(reason).into());
            }
        }
        fd.set_vcpu_events(&state.events).during(ACTION)?;
        fd.set_mp_state(state.mp_state).during(ACTION)?;
        self.earlier_halts = state.halts;
        Ok(())
    }

    fn msr(&self, index: u32) -> Option<u64> {
        let mut msrs = one_msr(index, 0).ok()?;
        (self.fd.get_msrs(&mut msrs).ok()? == 1).then(|| msrs.as_slice()[0].data)
    }
}

/// AMD's CPUs keep the task register without its busy flag, which KVM adds when it reads it. Given
/// back, the flag makes QEMU's emulated CPU ignore the I/O bitmap. Intel's CPUs require it.
fn as_loaded(mut sregs: kvm_sregs) -> kvm_sregs {
    const SVM: u32 = 1 << 2;
    const BUSY: u8 = 1 << 1;
    if std::arch::x86_64::__cpuid(0x8000_0001).ecx & SVM != 0 {
        sregs.tr.type_ &= !BUSY;
    }
    sregs
}

pub(super) fn one_msr(index: u32, data: u64) -> io::Result<Msrs> {
    let entry = kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Msrs::from_entries(&[entry]).map_err(io::Error::other)
}

/// Without scaling KVM also accepts any faster rate, and fakes it by jumps at each VM exit.
fn can_run_tsc_at(wanted_khz: u32, own_khz: u32, scales: bool) -> bool {
    /// KVM leaves so small a difference to the guest's NTP.
    const TOLERANCE_PPM: u64 = 250;
    scales
        || u64::from(wanted_khz.abs_diff(own_khz)) * 1_000_000 <= u64::from(own_khz) * TOLERANCE_PPM
}

#[test]
fn without_scaling_a_faster_rate_is_refused_like_a_slower_one() {
    let rates = [1_900_000, 1_999_600, 2_000_500, 2_000_501, 3_000_000];
    let fits = |scales| rates.map(|wanted| can_run_tsc_at(wanted, 2_000_000, scales));
    assert_eq!(fits(false), [false, true, true, false, false]);
    assert_eq!(fits(true), [true; 5]);
}
