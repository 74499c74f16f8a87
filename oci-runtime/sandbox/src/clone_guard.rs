//! Ends a template's VMs, once they have written their files back.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::thread;

use runxc_error::{Error, Result};
use runxc_monitor::{self as monitor, Client, Patience, clock, loss_warning};
use runxc_protocol::{Request, Task};
use runxc_sys::lock;
use runxc_sys::report::complain;

use crate::helper::CLONE_NAME;
use crate::launcher::Launcher;

/// All VMs of one template.
pub struct Family {
    pub launcher: Launcher,
    /// By serial number, those whose guests run.
    pub running: Mutex<BTreeMap<u64, Arc<Client>>>,
    /// Whether what a VM writes can outlive it.
    pub has_writable_volume: bool,
}

impl Family {
    pub fn new(launcher: Launcher, has_writable_volume: bool) -> Result<Arc<Self>> {
        /// One thread keeps the clocks of them all, from the first on.
        static ALL: Mutex<Vec<Weak<Family>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        if all.is_empty() {
            clock::follow(|| {
                let families = Vec::from_iter(lock(&ALL).iter().filter_map(Weak::upgrade));
                let vms = |it: &Arc<Self>| Vec::from_iter(lock(&it.running).values().cloned());
                families.iter().flat_map(vms).collect()
            })?;
        }
        let family = Arc::new(Self {
            launcher,
            running: Mutex::default(),
            has_writable_volume,
        });
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&family));
        Ok(family)
    }
}

/// Kills its VM when dropped.
pub struct CloneGuard {
    pub family: Arc<Family>,
    pub serial: u64,
}

impl Drop for CloneGuard {
    fn drop(&mut self) {
        let (family, serial) = (self.family.clone(), self.serial);
        let running = lock(&family.running).remove(&serial);
        let written_back = running.filter(|_| family.has_writable_volume).map(|vm| {
            thread::Builder::new().spawn(move || {
                write_back(&vm);
                family.launcher.kill(serial);
            })
        });
        // A monitor that the guest has taken over would not end by itself.
        if !matches!(written_back, Some(Ok(_))) {
            self.family.launcher.kill(serial);
        }
    }
}

/// Freezes a clone that is to be killed, and gets what it has stored to the host.
pub fn write_back(vm: &Client) {
    let written = vm.guest(Patience::BRIEF.idle).and_then(|mut connection| {
        match monitor::call(
            &mut connection,
            &Request::Pause {
                id: CLONE_NAME.into(),
            },
        ) {
            // Its command has ended, which wrote everything back.
            Err(Error::Failed(reason)) if reason.starts_with("container not running") => Ok(true),
            paused => paused.and_then(|_| vm.perform(&Task::WriteBack {}, Patience::BRIEF)),
        }
    });
    if let Err(error) = written
        && vm.exit().is_none()
    {
        complain(loss_warning(CLONE_NAME, &error));
    }
}
