use std::fs::File;
use std::io;
use std::path::Path;

use runxc_netlink::{Socket, link};
use rustix::io::Errno;

use crate::local6::LOOPBACK_INDEX;
use crate::{Doing, Error, identity, inside, tap, tc};

/// Removes the filters that a VM left in a namespace, unless a VM is using that now. Call it once
/// the monitor has gone, which takes its taps along. The namespace also loses `departing`.
pub fn clean_up(namespace: &Path, departing: &identity::Addresses) -> Result<(), Error> {
    let file = match File::open(namespace) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        result => result.doing("open the network namespace")?,
    };
    let clean = || {
        let mut socket = Socket::open()?;
        let links = link::list(&mut socket)?;
        if !links.iter().any(tap::is_tap) {
            identity::withdraw(&mut socket, &links, departing)?;
            for link in links
                .iter()
                .filter(|link| link.mac.is_some() || link.index == LOOPBACK_INDEX)
            {
                tc::remove_all(&mut socket, link.index)?;
            }
        }
        Ok::<_, io::Error>(())
    };
    match inside(&file, clean) {
        // The engine has unmounted the namespace, and left the file.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(()),
        result => result.doing("clean up the network namespace"),
    }
}
