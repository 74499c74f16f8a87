//! Where a kernel will lie in the guest's memory, before it is loaded.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use vm_memory::ByteValued;

/// The physical addresses that the file fills. Together they are no longer than the file.
pub fn segments(kernel: &File) -> io::Result<Vec<Range<u64>>> {
    let mut header = Elf64_Ehdr::default();
    kernel.read_exact_at(header.as_mut_slice(), 0)?;
    let (mut segments, mut left) = (Vec::new(), kernel.metadata()?.len());
    for index in 0..u64::from(header.e_phnum) {
        let mut segment = Elf64_Phdr::default();
        let offset = index * size_of::<Elf64_Phdr>() as u64;
        kernel.read_exact_at(
            segment.as_mut_slice(),
            header.e_phoff.saturating_add(offset),
        )?;
        if segment.p_type == PT_LOAD {
            let len = segment.p_filesz.min(left);
            left -= len;
            segments.push(segment.p_paddr..segment.p_paddr.saturating_add(len));
        }
    }
    Ok(segments)
}

#[test]
fn a_kernel_cannot_claim_more_than_its_file_holds() {
    let header = Elf64_Ehdr {
        e_phoff: 64,
        e_phnum: 3,
        ..Default::default()
    };
    let kernel = tempfile::tempfile().unwrap();
    kernel.set_len(5000).unwrap();
    kernel.write_all_at(header.as_slice(), 0).unwrap();
    let listed = [(PT_LOAD, 100, 1000), (0, 7, 7), (PT_LOAD, 8000, u64::MAX)];
    for (index, (p_type, p_paddr, p_filesz)) in (0..).zip(listed) {
        let segment = Elf64_Phdr {
            p_type,
            p_paddr,
            p_filesz,
            ..Default::default()
        };
        kernel
            .write_all_at(segment.as_slice(), 64 + 56 * index)
            .unwrap();
    }
    assert_eq!(segments(&kernel).unwrap(), [100..1100, 8000..12000]);
}
