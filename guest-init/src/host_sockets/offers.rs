//! The guest can open no connection, so the host keeps one ready for each container.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use runxc_protocol::{SocketAnswer, SocketCall, receive, send};
use rustix::io::Errno;

use crate::sys;

/// A function's clone has no proxy, and so never gets another.
const PATIENCE: Duration = Duration::from_secs(30);

/// `None` while the next is on its way.
static OFFERS: Mutex<BTreeMap<String, Option<File>>> = Mutex::new(BTreeMap::new());
static OFFERED: Condvar = Condvar::new();

pub fn keep(id: String, connection: File) {
    sys::lock(&OFFERS).insert(id, Some(connection));
    OFFERED.notify_all();
}

pub fn forget(id: &str) {
    sys::lock(&OFFERS).remove(id);
    OFFERED.notify_all();
}

fn take(id: &str) -> Option<File> {
    let is_due = |offers: &mut BTreeMap<_, _>| matches!(offers.get(id), Some(None));
    let waited = OFFERED.wait_timeout_while(sys::lock(&OFFERS), PATIENCE, is_due);
    let (mut offers, _) = waited.unwrap_or_else(PoisonError::into_inner);
    let offer = offers.get_mut(id)?.take();
    if offer.is_none() {
        offers.remove(id);
    }
    offer
}

/// Returns a connection that leads to the host's socket.
pub fn connect(id: &str, call: &SocketCall) -> Result<File, Errno> {
    match ask(id, call)? {
        (host, 0) => Ok(host),
        (_, errno) => Err(Errno::from_raw_os_error(errno)),
    }
}

/// Returns the connection, and the host's answer.
pub fn ask(id: &str, call: &SocketCall) -> Result<(File, i32), Errno> {
    loop {
        let mut host = take(id).ok_or(Errno::CONNREFUSED)?;
        // An offer from before a restore is dead, and the new proxy makes another.
        if send(&mut host, call).is_ok() {
            return match receive(&mut host) {
                Ok(SocketAnswer { errno }) => Ok((host, errno)),
                Err(_) => Err(Errno::CONNREFUSED),
            };
        }
    }
}
