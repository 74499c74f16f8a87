use std::io::{self, Cursor, Write};
use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc;

use oci_spec::runtime::Hook;
use runxc_error::{Context, Error, Result, Status, printable};
use runxc_monitor::{self as monitor, TIME_LIMIT};
use runxc_protocol::{Bytes, Descriptor, Request, Session};
use runxc_sandbox::{hooks, sync_network};
use runxc_spec::hooks::Stage;
use runxc_spec::items;
use runxc_sys::trace;

use crate::container::Container;

impl Container {
    /// Lets the command of a created container run.
    pub fn start(&mut self) -> Result<()> {
        trace::begin("start", &self.record.id);
        let lock = self.lock_for("start", &[Status::Created])?;
        if self.record.is_arriving {
            return self.set_status(Status::Running, &lock);
        }
        let hooks = self.dir.hooks()?;
        // Some engines set the network up only after `create`.
        sync_network(&self.dir.network_socket(), false)?;
        trace::step("network copied");
        let in_guest = |hook: &Hook| self.run_hook(hook).map_err(|error| error.to_string());
        if let Err(error) = hooks::run_with(Stage::StartContainer, &hooks, in_guest) {
            self.stop()?;
            return Err(error);
        }
        let mut state = self.state();
        let mut connection = self.connect(TIME_LIMIT)?;
        // Recorded first, so that whoever sees the command's output finds it running.
        self.set_status(Status::Running, &lock)?;
        match monitor::call(
            &mut connection,
            &Request::Start {
                id: self.guest_name(),
            },
        ) {
            // A short command can end, and its VM with it, before the answer is out.
            Ok(_) | Err(Error::NotRunning) => drop(lock),
            Err(error) => return self.stop().and(Err(error)),
        }
        trace::step("command started");
        state.status = Status::Running;
        hooks::run_and_warn(Stage::Poststart, &hooks, &state);
        Ok(())
    }

    /// Runs a hook in the container, as the container's user.
    fn run_hook(&self, hook: &Hook) -> Result<()> {
        let mut process = Box::new(self.process()?.for_guest()?);
        let bytes = |text: &String| Bytes::from(text.as_bytes());
        process.args = vec![Bytes::from(hook.path().as_os_str().as_bytes())];
        process
            .args
            .extend(items(hook.args()).iter().skip(1).map(bytes));
        if let Some(env) = hook.env() {
            process.env = env.iter().map(bytes).collect();
        }
        process.stdio.descriptors =
            vec![Descriptor::Input, Descriptor::Output, Descriptor::SameAs(1)];
        let mut connection = self.connect(TIME_LIMIT)?;
        monitor::call(
            &mut connection,
            &Request::Exec {
                id: self.guest_name(),
                process,
            },
        )?;

        let (output, excerpt) = mpsc::sync_channel(4);
        let (_running, finished) = mpsc::channel::<()>();
        let attach = || {
            if let Some(limit) = hooks::time_limit(hook) {
                let connection = connection.try_clone()?;
                std::thread::spawn(move || {
                    // The hook's end and the time limit are alike.
                    let _ = finished.recv_timeout(limit);
                    connection.shutdown(Shutdown::Both)
                });
            }
            let mut session = Session::new(connection)?;
            session.input(0, Cursor::new(serde_json::to_vec(&self.state())?))?;
            session.output(1, Excerpt(output))?;
            io::Result::Ok(session)
        };
        match attach()
            .context("cannot connect it")?
            .wait(|| {})
            .map(|exit| exit.status())
        {
            Ok(0) => Ok(()),
            Ok(status) => {
                let text: Vec<u8> = excerpt.try_iter().flatten().collect();
                let text = printable(String::from_utf8_lossy(&text).trim());
                Err(Error::Failed(format!(
                    "exit status: {status}, output: {text}"
                )))
            }
            Err(_) => Err(Error::Failed(
                "it ran past its timeout, or the VM ended".into(),
            )),
        }
    }
}

/// Keeps the first few writes, and discards the rest.
struct Excerpt(mpsc::SyncSender<Vec<u8>>);

impl Write for Excerpt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.0.try_send(bytes.to_vec());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
