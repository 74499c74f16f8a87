//! Safe bindings to core/abom.h, which documents them.

use std::ffi::{c_int, c_uint};

pub const SYSCALL_LEN: usize = 2;
pub const JUMP_LEN: usize = 5;
pub const STUB_LEN: usize = 64;
pub const STUB_RETURN: usize = 20;
const WINDOW_LEN: usize = 19;
const MAX_MOVED: usize = 3;

/// Why the core leaves a site or an instruction alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NotSyscall,
    CrossesPage,
    Truncated,
    UnknownInstruction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plain,
    Branch,
    Jump,
    Leave,
}

/// An instruction that can run at another address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Instruction {
    pub len: u8,
    kind: u8,
    pub rel_at: u8,
    pub rel_len: u8,
}

/// A site that can be patched.
#[derive(Clone, Debug, Default)]
#[repr(C)]
pub struct Site {
    address: u64,
    stub: u64,
    code: [u8; WINDOW_LEN],
    moved: u8,
    instructions: [Instruction; MAX_MOVED],
    in_site: [u8; MAX_MOVED + 1],
    in_stub: [u8; MAX_MOVED + 1],
}

/// A site with a stub.
#[derive(Clone, Debug)]
pub struct Patch {
    site: Site,
    pub stub: [u8; STUB_LEN],
    pub jump: [u8; JUMP_LEN],
}

unsafe extern "C" {
    fn abom_decode(code: *const u8, len: usize, instruction: &mut Instruction) -> c_uint;
    fn abom_plan(site: &mut Site, address: u64, code: *const u8, len: usize) -> c_uint;
    // These are safe because only `abom_plan` makes a `Site` with anything in it.
    safe fn abom_suggest(site: &Site, n: c_uint) -> u64;
    safe fn abom_place(site: &mut Site, stub: u64, entry: u64, out: &mut [u8; STUB_LEN]) -> c_int;
    safe fn abom_jump(site: &Site, out: &mut [u8; JUMP_LEN]);
    safe fn abom_to_program(site: &Site, ip: u64) -> u64;
    safe fn abom_to_stub(site: &Site, ip: u64) -> u64;
}

fn check(verdict: c_uint) -> Result<(), Refusal> {
    match verdict {
        0 => Ok(()),
        1 => Err(Refusal::NotSyscall),
        2 => Err(Refusal::CrossesPage),
        3 => Err(Refusal::Truncated),
        _ => Err(Refusal::UnknownInstruction),
    }
}

impl Instruction {
    pub fn decode(code: &[u8]) -> Result<Self, Refusal> {
        let mut instruction = Self::default();
        // SAFETY: the core reads at most `len` bytes.
        check(unsafe { abom_decode(code.as_ptr(), code.len(), &mut instruction) })?;
        Ok(instruction)
    }

    pub fn kind(&self) -> Kind {
        [Kind::Plain, Kind::Branch, Kind::Jump, Kind::Leave][usize::from(self.kind)]
    }
}

impl Site {
    /// Examines `code`, which starts with a SYSCALL at `address`.
    pub fn plan(address: u64, code: &[u8]) -> Result<Self, Refusal> {
        let mut site = Self::default();
        // SAFETY: the core reads at most `len` bytes, and `Site` is laid out as `abom_site`.
        check(unsafe { abom_plan(&mut site, address, code.as_ptr(), code.len()) })?;
        Ok(site)
    }

    /// Addresses for the stub, best first.
    pub fn suggestions(&self) -> impl Iterator<Item = u64> {
        (0..)
            .map(|n| abom_suggest(self, n))
            .take_while(|&address| address != 0)
    }

    /// The patch whose stub lies at `stub` and jumps to `entry`, if that address will do.
    pub fn place(&self, stub: u64, entry: u64) -> Option<Patch> {
        let mut patch = Patch {
            site: self.clone(),
            stub: [0; STUB_LEN],
            jump: [0; JUMP_LEN],
        };
        if self.moved == 0 || abom_place(&mut patch.site, stub, entry, &mut patch.stub) == 0 {
            return None;
        }
        abom_jump(&patch.site, &mut patch.jump);
        Some(patch)
    }
}

impl Patch {
    pub fn stub_address(&self) -> u64 {
        self.site.stub
    }

    /// Where the program would be, if a thread is at `ip` in the stub.
    pub fn to_program(&self, ip: u64) -> u64 {
        abom_to_program(&self.site, ip)
    }

    /// The stub's copy of the instruction at `ip`.
    pub fn to_stub(&self, ip: u64) -> Option<u64> {
        Some(abom_to_stub(&self.site, ip)).filter(|&address| address != 0)
    }
}
