//! The runtimes that are compared.

use std::fs;
use std::sync::LazyLock;

use runxc_tests::{Container, Mode, Podman, Run, Runtime, Value};

#[derive(Clone, Copy, PartialEq)]
pub enum Contender {
    Ring0,
    NoAbom,
    Ring3,
    Runc,
    Crun,
    Runsc,
}
use Contender::*;

/// The seccomp profile that podman gives every container.
static PROFILE: LazyLock<Value> = LazyLock::new(|| {
    let container = Podman(Runtime::Runc).reserve();
    let mut create = container.command(&["create", "--network=none", "--name"]);
    create.arg("busybox").run().ok();
    container.command(&["init"]).run().ok();
    let config = fs::read_to_string(container.inspect("{{.OCIConfigPath}}")).unwrap();
    config.parse::<Value>().unwrap()["linux"]["seccomp"].take()
});

/// Turns [`Runsc`] to gVisor's own network stack. Debian 12's runsc takes any namespace that has
/// /proc/sys/net/core for the host's, as on Linux 6.12 all do, so it is shown no /proc/sys/net.
pub fn with_netstack(container: Container) -> Container {
    let hide = r#"(
        cd /proc/sys && mount -t tmpfs none /proc/sys && for kept in fs kernel vm; do
            mkdir /proc/sys/$kept && mount --no-canonicalize --bind $kept /proc/sys/$kept
        done
    ) && exec runsc --platform=ptrace "$@""#;
    container.other_runtime(&["unshare", "--mount", "sh", "-c", hide, "runsc"])
}

impl Contender {
    pub const ALL: [Self; 6] = [Ring0, NoAbom, Ring3, Runc, Crun, Runsc];

    pub fn name(self) -> &'static str {
        match self {
            Ring0 => "ring0",
            NoAbom => "no-abom",
            Ring3 => "ring3",
            Runc => "runc",
            Crun => "crun",
            Runsc => "runsc",
        }
    }

    /// The name by which engines know it.
    pub fn program(self) -> &'static str {
        if self.is_runxc() {
            "runxc"
        } else {
            self.name()
        }
    }

    pub fn is_runxc(self) -> bool {
        matches!(self, Ring0 | NoAbom | Ring3)
    }

    /// Sets `container` up as podman would for this runtime.
    pub fn runs(self, container: Container) -> Container {
        let profiled = |container: Container| container.set("/linux/seccomp", PROFILE.clone());
        match self {
            Ring0 => profiled(container),
            NoAbom => profiled(container).mode(Mode::NoAbom),
            // The control differs from ring 0 in its ring alone, so it filters no calls either.
            Ring3 => container.mode(Mode::Ring3),
            Runc => profiled(container).runtime(Runtime::Runc),
            Crun => profiled(container).other_runtime(&["crun"]),
            Runsc => {
                profiled(container).other_runtime(&["runsc", "--platform=ptrace", "--network=host"])
            }
        }
    }
}
