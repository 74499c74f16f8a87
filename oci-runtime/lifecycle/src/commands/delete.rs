use runxc_error::{Error, Result, Status};
use runxc_sandbox::hooks;
use runxc_spec::State;
use runxc_spec::hooks::Stage;

use crate::container::{Container, Runtime};
use crate::store::{Lock, StateDir};

impl Runtime {
    /// Removes a container that is not running. With `force`, kills it first, and succeeds if it
    /// does not exist. The guest can delay that only briefly.
    pub fn delete(&self, id: &str, force: bool) -> Result<()> {
        let dir = StateDir::new(&self.root, id)?;
        // A command that holds the lock may be waiting for the guest.
        if let Some(container) = self.open(id).ok().filter(|_| force) {
            container.stop()?;
        }
        let lock = match dir.lock() {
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
            Err(Error::NotFound(_)) => dir.remove(&lock),
            Err(error) => Err(error),
        }
    }
}

impl Container {
    /// Kills and removes this container, but not a later one that has taken its ID.
    pub fn delete(self) -> Result<()> {
        let current = self
            .dir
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
        if self.record.sandbox.is_some() {
            self.leave_sandbox()?;
        }
        // A proxy that was its victim could not say so.
        if self.record.cgroup.has_met_oom_killer() {
            let id = &self.record.id;
            log::error!("a helper of container {id} was killed by the host's OOM killer");
        }
        self.record.cgroup.remove()?;
        let hooks = self.dir.hooks().ok();
        self.dir.remove(lock)?;
        if let Some(hooks) = hooks.filter(|_| self.record.proxy.is_some()) {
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
    fn leave_sandbox(&self) -> Result<()> {
        let monitor = self.sandbox_record()?.monitor;
        while !monitor.has_begun_to_end()
            && let neighbours = self.neighbours()?
            && let Some(heir) = neighbours.first()
        {
            let removed = self.sandbox_with(&neighbours)?.remove_container();
            if !monitor.has_begun_to_end() && heir.status() != Status::Stopped {
                // The kubelet may give its CPUs to another pod.
                if crate::kubernetes::is_workload(&self.record.annotations)
                    && let Err(error) = heir.sandbox().and_then(|vm| vm.follow_cpu_sets(None))
                {
                    log::warn!("cannot move the pod's VM off the container's CPUs: {error}");
                }
                return removed;
            }
        }
        self.sandbox_with(&[])?.end(&self.record.departing)
    }
}
