//! What a host's kernel lacks, beside KVM. None of it stops every container.

use std::fs;
use std::path::Path;

const OLDEST_LINUX: (u32, u32) = (5, 14);

/// Each with what needs it.
const MODULES: [(&str, &str); 7] = [
    ("tun", "a network"),
    ("sch_ingress", "a network"),
    ("cls_u32", "a network"),
    ("act_mirred", "a network"),
    ("act_gact", "a network"),
    ("act_nat", "a rootless engine's network"),
    ("act_pedit", "a rootless engine's port on ::1"),
];

/// Reads the files of the host whose root this is.
pub struct Host<'a>(pub &'a Path);

impl Host<'_> {
    /// Empty if there is no such file.
    pub fn read(&self, path: &str) -> String {
        let text = fs::read_to_string(self.0.join(path)).unwrap_or_default();
        text.trim().to_owned()
    }

    pub fn release(&self) -> String {
        self.read("proc/sys/kernel/osrelease")
    }

    pub fn warnings(&self) -> Vec<String> {
        let (release, mut all) = (self.release(), Vec::new());
        let mut numbers = release
            .split(['.', '-'])
            .map(|part| part.parse().unwrap_or(0));
        if numbers.next().zip(numbers.next()) < Some(OLDEST_LINUX) {
            let (major, minor) = OLDEST_LINUX;
            all.push(format!(
                "Linux {release} is older than {major}.{minor}, which runxc needs"
            ));
        }
        let list = |name| self.read(&format!("lib/modules/{release}/modules.{name}"));
        let known = list("builtin") + &list("dep");
        // In a container, or with a kernel that was only booted, there are no lists to go by.
        for (module, user) in MODULES.iter().filter(|_| !known.is_empty()) {
            if !known.contains(&format!("/{module}.ko")) {
                all.push(format!(
                    "this kernel lacks the module {module}, which {user} needs"
                ));
            }
        }
        if self.read("sys/devices/system/cpu/smt/active") == "1" {
            all.push(
                "SMT is on, so VMs on one core can leak to each other; see docs/security.md".into(),
            );
        }
        if self.read("proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1"
            && !self.0.join("etc/apparmor.d/runxc").exists()
        {
            all.push(
                "AppArmor denies rootless use without runxc's profile; see docs/install.md".into(),
            );
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warnings(files: &[(&str, &str)]) -> Vec<String> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Host(root.path()).warnings()
    }

    #[test]
    fn each_lack_is_named_once() {
        let rhel = ("proc/sys/kernel/osrelease", "5.14.0-el9\n");
        assert_eq!(warnings(&[rhel]), [""; 0]);
        let modules =
            "a/sch_ingress.ko.xz:\na/cls_u32.ko.xz:\na/act_mirred.ko.xz:\na/act_gact.ko.xz:";
        let cases: [(&[_], _); 4] = [
            (&[("proc/sys/kernel/osrelease", "5.4.0")], "5.4.0 is older"),
            (
                &[
                    ("lib/modules/5.14.0-el9/modules.dep", modules),
                    (
                        "lib/modules/5.14.0-el9/modules.builtin",
                        "a/tun.ko\na/act_pedit.ko",
                    ),
                ],
                "act_nat",
            ),
            (&[("sys/devices/system/cpu/smt/active", "1\n")], "SMT"),
            (
                &[("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1")],
                "AppArmor",
            ),
        ];
        for (files, cause) in cases {
            let found = warnings(&[&[rhel], files].concat());
            assert!(found.len() == 1 && found[0].contains(cause), "{found:?}");
        }
    }
}
