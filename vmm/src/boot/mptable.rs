//! The MultiProcessor Specification's tables, which list CPUs and interrupt
//! wiring at far less cost to the guest than ACPI.

use crate::layout::{IO_APIC, IO_APIC_PINS, LOCAL_APIC, MP_TABLE};

const REVISION: u8 = 4;
const HEADER_LEN: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1;
const BOOTSTRAP: u8 = 2;
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const EXTERNAL: u8 = 3;
const ALL_CPUS: u8 = 0xff;

pub fn pointer() -> Vec<u8> {
    let address = (MP_TABLE as u32).to_le_bytes();
    let mut pointer = [b"_MP_", &address[..], &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    pointer
}

pub fn table(vcpus: u8) -> Vec<u8> {
    let io_apic_id = vcpus;
    let mut entries: Vec<Vec<u8>> = (0..vcpus)
        .map(|id| {
            let flags = if id == 0 {
                ENABLED | BOOTSTRAP
            } else {
                ENABLED
            };
            [&[PROCESSOR, id, 0x14, flags][..], &[0; 16]].concat()
        })
        .collect();
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    entries.push(
        [
            [IO_APIC_ENTRY, io_apic_id, 0x11, ENABLED],
            IO_APIC.to_le_bytes(),
        ]
        .concat(),
    );
    for pin in 0..IO_APIC_PINS {
        entries.push(vec![IO_INTERRUPT, VECTORED, 0, 0, 0, pin, io_apic_id, pin]);
    }
    entries.push(vec![LOCAL_INTERRUPT, EXTERNAL, 0, 0, 0, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, 0, 0, ALL_CPUS, 1]);

    let body = entries.concat();
    let mut table = [
        b"PCMP",
        &((HEADER_LEN + body.len()) as u16).to_le_bytes()[..],
        &[REVISION, 0],
        b"RUNXC   MICROVM     ",
        &[0; 6],
        &(entries.len() as u16).to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ]
    .concat();
    table[7] = checksum(&table);
    table
}

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_sub(*byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tables_sum_to_zero_and_state_their_length() {
        let sum = |bytes: &[u8]| bytes.iter().map(|&byte| u32::from(byte)).sum::<u32>() % 256;
        assert_eq!((pointer().len(), sum(&pointer())), (16, 0));
        for vcpus in [1, 2, crate::MAX_VCPUS] {
            let table = table(vcpus);
            assert_eq!(sum(&table), 0);
            assert_eq!(
                usize::from(u16::from_le_bytes([table[4], table[5]])),
                table.len()
            );
            assert_eq!(table.len(), 44 + 20 * usize::from(vcpus) + 8 * 28);
        }
    }
}
