//! The monitor's rights over its containers' files.
//!
//! In ring 0 the guest's own checks bind nobody, so the host's must. The monitor therefore has no
//! right that the container's process could not get under runc.

use runxc_protocol::Process;
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

/// What a file server needs to act for any user. Podman and Docker grant all of these by default.
const FOR_ANY_USER: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rights {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    capabilities: u64,
}

impl Rights {
    pub fn of(process: &Process) -> Self {
        let sets = process.capabilities;
        // A set-user-ID program would give it the whole bounding set.
        let gainable = if process.no_new_privileges {
            0
        } else {
            sets.bounding
        };
        let reachable = CapabilitySet::from_bits_retain(sets.permitted | gainable);
        let capabilities = reachable & (FOR_ANY_USER | CapabilitySet::SETFCAP);
        if reachable.contains(CapabilitySet::SETUID) {
            // It can become the owner of any file.
            let capabilities = (capabilities | FOR_ANY_USER).bits();
            return Self {
                uid: 0,
                gid: 0,
                groups: Vec::new(),
                capabilities,
            };
        }
        Self {
            uid: process.uid,
            gid: process.gid,
            groups: process.additional_gids.clone(),
            capabilities: capabilities.bits(),
        }
    }

    pub fn of_any_user() -> Self {
        Self {
            uid: 0,
            gid: 0,
            groups: Vec::new(),
            capabilities: (FOR_ANY_USER | CapabilitySet::SETFCAP).bits(),
        }
    }

    pub fn capabilities(&self) -> CapabilitySet {
        CapabilitySet::from_bits_retain(self.capabilities)
    }

    /// Whether a monitor with these rights can act for a process that has `other`.
    pub fn serve(&self, other: &Self) -> bool {
        let in_group = |gid: &u32| *gid == self.gid || self.groups.contains(gid);
        self.capabilities().contains(FOR_ANY_USER)
            || ((self.uid, self.gid) == (other.uid, other.gid)
                && other.groups.iter().all(in_group)
                && self.capabilities().contains(other.capabilities()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rights(uid: u32, bounding: CapabilitySet, no_new_privileges: bool) -> Rights {
        let mut process = Process {
            uid,
            no_new_privileges,
            ..Process::default()
        };
        process.capabilities.bounding = bounding.bits();
        Rights::of(&process)
    }

    #[test]
    fn only_a_process_that_can_change_its_user_gets_a_root_monitor() {
        let all = rights(7, CapabilitySet::SETUID | CapabilitySet::SYS_ADMIN, false);
        assert_eq!((all.uid, all.capabilities()), (0, FOR_ANY_USER));
        let fixed = rights(7, CapabilitySet::SETUID, true);
        assert_eq!((fixed.uid, fixed.capabilities), (7, 0));
        let owner = rights(7, CapabilitySet::CHOWN | CapabilitySet::KILL, false);
        assert_eq!((owner.uid, owner.capabilities()), (7, CapabilitySet::CHOWN));

        assert!(all.serve(&fixed) && owner.serve(&fixed));
        assert!(!fixed.serve(&all) && !fixed.serve(&owner));
        let groups = vec![9];
        assert!(!fixed.serve(&Rights {
            groups,
            ..fixed.clone()
        }));
        assert!(!fixed.serve(&rights(8, CapabilitySet::empty(), true)));
    }
}
