use std::fs::File;
use std::os::fd::AsFd;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::kill::end;
use crate::error::{Context, Error, Result};
use crate::hooks::{self, Stage};
use crate::launch::other_user_namespace;
use crate::monitor::jail;
use crate::report::complain;
use crate::store::{FileId, Folder, Lock, Vm};
use crate::sys::{fork, privileges};
use crate::{Container, Runtime, State, Status, network};

impl Runtime {
    /// Removes a container that is not running. With `force`, kills it first, and succeeds if it
    /// does not exist. The guest can delay that only briefly.
    pub fn delete(&self, id: &str, force: bool) -> Result<()> {
        let folder = Folder::new(&self.root, id)?;
        // A command that holds the lock may be waiting for the guest.
        if let Some(container) = self.open(id).ok().filter(|_| force) {
            container.stop()?;
        }
        let lock = match folder.lock() {
            Err(Error::NotFound(_)) if force => return Ok(()),
            lock => lock?,
        };
        match self.open(id) {
            Ok(container) => {
                if !force {
                    container.require("delete", &[Status::Created, Status::Stopped])?;
                }
                container.destroy(&lock)
            }
            // `create` was killed before it had made anything else.
            Err(Error::NotFound(_)) => folder.remove(&lock),
            Err(error) => Err(error),
        }
    }
}

impl Container {
    /// Kills and removes this container, but not a later one that has taken its ID.
    pub fn delete(self) -> Result<()> {
        let current = self
            .folder
            .lock()
            .and_then(|lock| Ok((self.runtime.open(&self.record.id)?, lock)));
        match current {
            Ok((current, lock)) if current.created() == self.created() => current.destroy(&lock),
            Ok(_) | Err(Error::NotFound(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// The record goes last, so that this can be repeated if it fails or is killed.
    pub(crate) fn destroy(&self, lock: &Lock) -> Result<()> {
        self.stop()?;
        if let Some(vm) = &self.record.vm {
            self.leave(vm)?;
        }
        // A stand-in that was its victim could not say so.
        if self.record.cgroup.has_met_oom_killer() {
            let id = &self.record.id;
            complain(format_args!(
                "a helper of container {id} was killed by the host's OOM killer"
            ));
        }
        self.record.cgroup.remove()?;
        let hooks = self.folder.config().ok().and_then(|spec| spec.hooks);
        self.folder.remove(lock)?;
        if let Some(hooks) = hooks.filter(|_| self.record.stand_in.is_some()) {
            let state = State {
                status: Status::Stopped,
                pid: 0,
                ..self.state()
            };
            hooks::run_and_warn(Stage::Poststop, &hooks, &state);
        }
        Ok(())
    }

    /// Ends the VM, or hands it over to the containers that still use it.
    fn leave(&self, vm: &Vm) -> Result<()> {
        while vm.monitor.is_alive()
            && let Some(heir) = self.neighbours()?.first()
        {
            let handed_over = self.hand_over(vm, heir);
            if vm.monitor.is_alive() && heir.status() != Status::Stopped {
                return handed_over;
            }
        }
        end(vm.monitor)?;
        // A path such as /proc/PID/ns/net may name another namespace by now.
        if let Some(path) = &vm.network
            && File::open(path)
                .and_then(|file| FileId::of(&file))
                .is_ok_and(|id| id == vm.network_id)
            && let Err(error) = network::clean_up(path, &self.record.departing)
        {
            log::warn!("{}", Error::flatten(error));
        }
        Ok(())
    }

    fn hand_over(&self, vm: &Vm, heir: &Self) -> Result<()> {
        if self.record.cgroup.members().contains(&vm.monitor.pid) {
            heir.record.cgroup.add(vm.monitor.pid)?;
        }
        let what = "cannot take the container's files out of the VM";
        let user = other_user_namespace(vm.monitor.namespace("user").context(what)?)?;
        let mounts = vm.monitor.namespace("mnt").context(what)?;
        let detach = || {
            if let Some(user) = user {
                move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))?;
                privileges::become_root()?;
            }
            jail::detach(mounts, &self.record.guest_name)
        };
        let errno = |error: std::io::Error| error.raw_os_error().unwrap_or(libc::EIO) as u8;
        let child = fork::fork(|| detach().map_or_else(errno, |()| 0));
        match child.and_then(fork::wait).context(what)? {
            0 => Ok(()),
            errno => Err(std::io::Error::from_raw_os_error(errno.into())).context(what),
        }
    }
}
