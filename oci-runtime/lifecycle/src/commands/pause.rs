use runxc_error::{Error, Result, Status};
use runxc_monitor::TIME_LIMIT;
use runxc_protocol::Request;

use crate::container::Container;
use crate::store::Lock;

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
        self.sandbox()?.freeze()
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

    pub(super) fn thaw_host(&self) -> Result<()> {
        match self.record.status {
            Status::Paused => self.sandbox_with(&[])?.thaw(),
            _ => Ok(()),
        }
    }

    /// Lets the VM of a paused container run for a request. The guest keeps the container frozen.
    pub(super) fn while_thawed<T>(&self, request: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.dir.load()?.status != Status::Paused {
            return request();
        }
        self.while_thawed_under(&self.dir.lock()?, request)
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
            current.sandbox()?.freeze()?;
        }
        result
    }
}
