//! Finds the system call sites of an ELF file, and asks the core about each.

use iced_x86::{Code, Decoder, DecoderOptions, FastFormatter, Instruction, OpKind, Register};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use serde::Serialize;

use crate::patcher::{self, JUMP_LEN, Refusal, SYSCALL_LEN, Site};

/// rt_sigreturn, exit and exit_group.
const NEVER_RETURN: [u64; 3] = [15, 60, 231];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("not an ELF file")]
    NotElf,
    #[error("not an x86-64 program or library, so ABOM never patches it")]
    OtherKind,
    #[error("the file is cut short or damaged: cannot read {0}")]
    Damaged(&'static str),
}

/// Why the LibOS would leave a site alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    CrossesPage,
    EndOfCode,
    UnmovableInstruction,
    NeverReturns,
    WritableCode,
}

#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// The virtual address that the file gives the SYSCALL.
    pub address: u64,
    /// The call's number, if the instruction before sets it.
    pub number: Option<u64>,
    pub patchable: bool,
    pub reason: Option<Reason>,
    /// The instruction in the way, for [`Reason::UnmovableInstruction`].
    pub instruction: Option<String>,
}

/// A stretch of instructions, and the rest of the segment that holds it.
pub struct Text<'file> {
    pub address: u64,
    pub len: usize,
    pub to_segment_end: &'file [u8],
    writable: bool,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::CrossesPage => "the jump would cross a page boundary",
            Self::EndOfCode => "the code ends within the jump's reach",
            Self::UnmovableInstruction => "an instruction under the jump cannot be moved",
            Self::NeverReturns => "the call never returns",
            Self::WritableCode => "the segment is writable",
        })
    }
}

/// The sites of a file, by a linear sweep of its code.
pub fn scan(file: &[u8]) -> Result<Vec<Finding>, Error> {
    Ok(texts(file)?.iter().flat_map(findings).collect())
}

/// The executable sections, or whole executable segments if the file names no sections.
pub fn texts(file: &[u8]) -> Result<Vec<Text<'_>>, Error> {
    let header = header(file)?;
    let segments = header.program_headers(LE, file);
    let segments = segments.map_err(|_| Error::Damaged("its program headers"))?;
    let sections = header.section_headers(LE, file);
    let sections = sections.map_err(|_| Error::Damaged("its section headers"))?;

    let mut texts = Vec::new();
    for segment in segments.iter().filter(|s| s.p_type(LE) == elf::PT_LOAD) {
        let bytes = segment.data(LE, file);
        let bytes = bytes.map_err(|()| Error::Damaged("one of its segments"))?;
        if segment.p_flags(LE) & elf::PF_X == 0 {
            continue;
        }
        let text = |address: u64, len: u64| {
            let offset = address.checked_sub(segment.p_vaddr(LE))?;
            let to_segment_end = bytes.get(usize::try_from(offset).ok()?..)?;
            Some(Text {
                address,
                len: to_segment_end.len().min(usize::try_from(len).ok()?),
                to_segment_end,
                writable: segment.p_flags(LE) & elf::PF_W != 0,
            })
        };
        if sections.is_empty() {
            texts.extend(text(segment.p_vaddr(LE), segment.p_filesz(LE)));
        }
        let code = sections.iter();
        let code = code.filter(|s| s.sh_flags(LE) & u64::from(elf::SHF_EXECINSTR) != 0);
        texts.extend(code.filter_map(|s| text(s.sh_addr(LE), s.sh_size(LE))));
    }
    Ok(texts)
}

fn header(file: &[u8]) -> Result<&FileHeader64<LE>, Error> {
    let identity = file.strip_prefix(&elf::ELFMAG).ok_or(Error::NotElf)?;
    if identity.len() >= 2 && identity[..2] != [elf::ELFCLASS64, elf::ELFDATA2LSB] {
        return Err(Error::OtherKind);
    }
    let header = FileHeader64::<LE>::parse(file).map_err(|_| Error::Damaged("its header"))?;
    let loadable = matches!(header.e_type(LE), elf::ET_EXEC | elf::ET_DYN);
    if !loadable || header.e_machine(LE) != elf::EM_X86_64 {
        return Err(Error::OtherKind);
    }
    Ok(header)
}

fn findings(text: &Text<'_>) -> Vec<Finding> {
    let code = &text.to_segment_end[..text.len];
    let mut decoder = Decoder::with_ip(64, code, text.address, DecoderOptions::NONE);
    let (mut found, mut previous) = (Vec::new(), Instruction::default());
    while decoder.can_decode() {
        let instruction = decoder.decode();
        if instruction.code() == Code::Syscall {
            let offset = decoder.position() - SYSCALL_LEN;
            found.push(judge(text, offset, number_set_by(&previous)));
        }
        previous = instruction;
    }
    found
}

fn number_set_by(instruction: &Instruction) -> Option<u64> {
    if !matches!(instruction.op0_register(), Register::EAX | Register::RAX) {
        return None;
    }
    match instruction.code() {
        Code::Mov_r32_imm32 | Code::Mov_r64_imm64 | Code::Mov_rm64_imm32 => {
            Some(instruction.immediate(1))
        }
        Code::Xor_rm32_r32 | Code::Xor_r32_rm32
            if instruction.op1_kind() == OpKind::Register
                && instruction.op1_register() == Register::EAX =>
        {
            Some(0)
        }
        _ => None,
    }
}

fn judge(text: &Text<'_>, offset: usize, number: Option<u64>) -> Finding {
    let address = text.address.wrapping_add(offset as u64);
    let code = &text.to_segment_end[offset..];
    let reason = match Site::plan(address, code) {
        _ if text.writable => Some(Reason::WritableCode),
        _ if number.is_some_and(|n| NEVER_RETURN.contains(&n)) => Some(Reason::NeverReturns),
        Ok(_) => None,
        Err(Refusal::CrossesPage) => Some(Reason::CrossesPage),
        Err(Refusal::Truncated) => Some(Reason::EndOfCode),
        Err(Refusal::UnknownInstruction | Refusal::NotSyscall) => {
            Some(Reason::UnmovableInstruction)
        }
    };
    let is_blocked = reason == Some(Reason::UnmovableInstruction);
    Finding {
        address,
        number,
        patchable: reason.is_none(),
        reason,
        instruction: is_blocked.then(|| first_unmovable(address, code)),
    }
}

fn first_unmovable(address: u64, code: &[u8]) -> String {
    let mut at = SYSCALL_LEN;
    while let (..JUMP_LEN, Ok(movable)) = (at, patcher::Instruction::decode(&code[at..])) {
        at += usize::from(movable.len);
    }
    let ip = address.wrapping_add(at as u64);
    let instruction = Decoder::with_ip(64, &code[at..], ip, DecoderOptions::NONE).decode();
    let mut text = String::new();
    FastFormatter::new().format(&instruction, &mut text);
    text
}
