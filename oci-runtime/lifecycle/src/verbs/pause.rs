use runxc_protocol::Request;

use crate::error::{Error, Result};
use crate::monitor::TIME_LIMIT;
use crate::store::Lock;
use crate::{Container, Status};

impl Container {
    /// Freezes the container in the guest. If it is alone in its VM, the host freezes that too, so
    /// that the pause holds whatever the guest does.
    pub fn pause(&mut self) -> Result<()> {
        let lock = self.lock_for("pause", &[Status::Running])?;
        self.ask(
            &Request::Pause {
                id: self.guest_name(),
            },
            TIME_LIMIT,
        )?;
        self.set_status(Status::Paused, &lock)?;
        self.freeze_host()
    }

    pub fn resume(&mut self) -> Result<()> {
        let lock = self.lock_for("resume", &[Status::Paused])?;
        if self.record.is_handed_over {
            return self.take_back(&lock);
        }
        self.thaw_host()?;
        self.ask(
            &Request::Resume {
                id: self.guest_name(),
            },
            TIME_LIMIT,
        )?;
        self.set_status(Status::Running, &lock)
    }

    /// A VM that was handed over answers nothing.
    pub(super) fn require_settled(&self) -> Result<()> {
        if self.record.is_handed_over {
            let (id, cause) = (self.record.id.clone(), "a migration was cut short".into());
            return Err(Error::Unsettled { id, cause });
        }
        Ok(())
    }

    fn freeze_host(&self) -> Result<()> {
        match self.neighbours()?.is_empty() {
            true => self.record.cgroup.set_frozen(true),
            false => Ok(()),
        }
    }

    pub(super) fn thaw_host(&self) -> Result<()> {
        if self.record.status != Status::Paused {
            return Ok(());
        }
        match self.record.cgroup.set_frozen(false) {
            // The cgroup has been removed already.
            Err(error) if error.os_code() == Some(libc::ENOENT) => Ok(()),
            thawed => thawed,
        }
    }

    /// Lets the VM of a paused container run for a request. The guest keeps the container frozen.
    pub(super) fn while_thawed<T>(&self, request: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.folder.load()?.status != Status::Paused {
            return request();
        }
        self.while_thawed_under(&self.folder.lock()?, request)
    }

    pub(super) fn while_thawed_under<T>(
        &self,
        _: &Lock,
        request: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let current = self.runtime.open(&self.record.id)?;
        current.require_settled()?;
        current.thaw_host()?;
        let result = request();
        if current.status() == Status::Paused {
            current.freeze_host()?;
        }
        result
    }
}
