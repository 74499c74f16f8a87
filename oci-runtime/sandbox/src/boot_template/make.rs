//! Boots the VM that becomes a template.
//!
//! Every later container trusts what this VM leaves. So it has none of the user, namespaces or
//! files of the container that happens to need it, and it is dead before the file gets a name.

use std::fs::File;
use std::time::{Duration, Instant, SystemTime};

use oci_spec::runtime::LinuxIdMappingBuilder;
use runxc_error::{Context, Error, Result};
use runxc_monitor::{Source, TIME_LIMIT, VmSpec};
use runxc_spec::{Rights, Settings, UserNamespace, VmResources};
use rustix::process::{getegid, geteuid};

use crate::helper::Placement;
use crate::launcher::Launcher;
use crate::namespaces::Joined;
use crate::sandbox::{Sandbox, kill_and_wait};

const CLOCK_TOLERANCE: Duration = Duration::from_millis(5);

/// The file must be empty.
pub fn boot_into(file: &File, label: Vec<u8>, vm: &VmResources, settings: &Settings) -> Result<()> {
    let copy = || file.try_clone().context("cannot copy a descriptor");
    let resources = VmResources {
        rights: Rights::of_any_user(),
        mergeable: false,
        ..vm.clone()
    };
    let source = Source::boot_in(Some(copy()?), &resources, settings)?;
    let user = user_namespace();
    let placement = Placement::Container {
        joined: Joined::default(),
        new_user_namespace: matches!(user, UserNamespace::New { .. }),
        oom_score_adj: None,
    };
    let (start, time_of_day) = (Instant::now(), SystemTime::now());
    let spec = VmSpec::new(resources.clone(), source)?;
    let launcher = Launcher::spawn("template", Some(spec), placement)?;
    launcher.enter_namespaces(&user)?;
    let sandbox = Sandbox::start(&launcher, resources)?;
    let monitor = sandbox.connect(TIME_LIMIT)?;
    // This waits for the boot, and shows that clones of the guest can be renewed.
    let saved = monitor
        .renew()
        .and_then(|()| monitor.save(file, vm.ram, label));
    kill_and_wait(sandbox.monitor())?;
    saved?;
    let passed = time_of_day.elapsed().unwrap_or_default();
    if passed.abs_diff(start.elapsed()) > CLOCK_TOLERANCE {
        // Every clone would have the wrong time.
        return Err(Error::Failed("the host's clock was set meanwhile".into()));
    }
    Ok(())
}

/// Anyone but root needs one, to make the monitor's jail.
fn user_namespace() -> UserNamespace {
    let as_root = |id: u32| {
        let mapping = LinuxIdMappingBuilder::default().host_id(id).size(1u32);
        mapping.build().into_iter().collect()
    };
    match geteuid().is_root() {
        true => UserNamespace::Inherited,
        false => UserNamespace::New {
            uids: as_root(geteuid().as_raw()),
            gids: as_root(getegid().as_raw()),
        },
    }
}
