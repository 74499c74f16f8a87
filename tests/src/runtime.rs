//! What runs a container.

/// An OCI runtime on the PATH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Runxc,
    Runc,
}

impl Runtime {
    pub fn name(self) -> &'static str {
        match self {
            Self::Runxc => "runxc",
            Self::Runc => "runc",
        }
    }
}

/// How X-LibOS runs a container's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The default: ring 0, with hot system calls patched.
    Ring0,
    /// Ring 0, with system calls patched at first use.
    Eager,
    /// Ring 0, with nothing patched.
    NoAbom,
    Ring3,
}

impl Mode {
    pub const ALL: [Self; 4] = [Self::Ring0, Self::Eager, Self::NoAbom, Self::Ring3];

    /// The annotation that selects this mode.
    pub fn annotation(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::Ring0 => None,
            Self::Eager => Some(("io.runxc.abom", "eager")),
            Self::NoAbom => Some(("io.runxc.abom", "off")),
            Self::Ring3 => Some(("io.runxc.mode", "ring3")),
        }
    }
}
