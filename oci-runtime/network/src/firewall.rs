//! The VM's packets pass by the netfilter hooks of its namespace. A service mesh that relies on
//! rules there would lose its encryption and its policy without a sign.

use std::fs::{self, File};
use std::io;

use runxc_netlink::{Attributes, Request, Socket};

use crate::{Doing, Error, inside};

const GET_TABLES: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETTABLE) as u16;
/// A `struct nfgenmsg` for any family.
const ANY_FAMILY: [u8; 4] = [0; 4];
const TABLE_NAME: u16 = 1;

/// Fails if a pod's network plugin has put a table of rules in its namespace.
pub fn refuse_firewall(namespace: &File) -> Result<(), Error> {
    let table = inside(namespace, || Ok(legacy_table().or(nftables_table()?)));
    let table = table.doing("look for firewall rules in the pod's network namespace")?;
    table.map_or(Ok(()), |name| Err(Error::Firewall(name)))
}

/// The files are missing on a host without these modules.
fn legacy_table() -> Option<String> {
    ["ip", "ip6"].into_iter().find_map(|family| {
        let names = fs::read_to_string(format!("/proc/thread-self/net/{family}_tables_names"));
        names.ok()?.lines().next().map(str::to_owned)
    })
}

fn nftables_table() -> io::Result<Option<String>> {
    let request = Request::new(GET_TABLES, 0, &ANY_FAMILY);
    let name = |body: &Vec<u8>| Attributes(body.get(ANY_FAMILY.len()..)?).text(TABLE_NAME);
    match Socket::open_netfilter().and_then(|mut socket| socket.dump(request)) {
        // The host has no nftables.
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::EPROTONOSUPPORT | libc::EINVAL)
            ) =>
        {
            Ok(None)
        }
        tables => Ok(tables?.iter().find_map(name)),
    }
}
