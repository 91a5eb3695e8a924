// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! ACPI tables for a hardware-reduced PC: its CPUs, I/O APIC, serial port, file systems and power
//! switch.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use super::layout;

const OEM: [u8; 6] = *b"VM-PMU";
const TABLE: [u8; 8] = *b"VM-PMU  ";
const REVISION: u32 = 1;
/// The hardware ID by which Linux knows virtio's MMIO transport.
const VIRTIO_MMIO: &str = "LNRO0005";

const BOOT_ARCH_NO_VGA: u16 = 1 << 2;
const BOOT_ARCH_NO_CMOS_RTC: u16 = 1 << 5;

/// The bytes that belong at [`layout::ACPI`].
pub fn tables(cpus: u8, shares: bool) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(shares));
    let mut xsdt = XSDT::new(OEM, TABLE, REVISION);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&madt(cpus)));
    let mut rsdp = Vec::new();
    Rsdp::new(OEM, append(&xsdt)).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

fn dsdt(shares: bool) -> impl Aml {
    let ports = layout::SERIAL_PORTS;
    let mut body = Vec::new();
    aml::Device::new(
        "_SB_.COM1".into(),
        vec![
            &aml::Name::new("_HID".into(), &aml::EISAName::new("PNP0501")),
            &aml::Name::new(
                "_CRS".into(),
                &aml::ResourceTemplate::new(vec![
                    &aml::Interrupt::new(true, true, false, false, layout::SERIAL_IRQ),
                    &aml::IO::new(ports.start, ports.start, 1, ports.len() as u8),
                ]),
            ),
        ],
    )
    .to_aml_bytes(&mut body);
    for (index, (base, irq)) in (0u8..).zip(layout::FILE_DEVICES).filter(|_| shares) {
        aml::Device::new(
            format!("_SB_.VFS{index}").as_str().into(),
            vec![
                &aml::Name::new("_HID".into(), &VIRTIO_MMIO),
                &aml::Name::new("_UID".into(), &index),
                &aml::Name::new(
                    "_CRS".into(),
                    &aml::ResourceTemplate::new(vec![
                        &aml::Memory32Fixed::new(true, base, layout::FILE_DEVICE_SIZE),
                        &aml::Interrupt::new(true, true, false, false, irq),
                    ]),
                ),
            ],
        )
        .to_aml_bytes(&mut body);
    }
    let off = aml::Package::new(vec![&layout::SLEEP_TYPE_OFF]);
    aml::Name::new("_S5_".into(), &off).to_aml_bytes(&mut body);

    let mut table = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, REVISION);
    table.append_slice(&body);
    table
}

fn fadt(dsdt: u64) -> impl Aml {
    let port = layout::SLEEP_PORT.into();
    let sleep = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port);
    let mut table = FADTBuilder::new(OEM, TABLE, REVISION)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi);
    table.iapc_boot_arch = (BOOT_ARCH_NO_VGA | BOOT_ARCH_NO_CMOS_RTC).into();
    table.sleep_control_reg = sleep;
    table.sleep_status_reg = sleep;
    table.finalize()
}

fn madt(cpus: u8) -> impl Aml {
    let local_apic = LocalInterruptController::Address(layout::LOCAL_APIC);
    let mut table = MADT::new(OEM, TABLE, REVISION, local_apic);
    for id in 0..cpus {
        table.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    table.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(bytes: &[u8]) -> u8 {
        bytes.iter().fold(0, |sum, &byte| sum.wrapping_add(byte))
    }

    #[test]
    fn the_rsdp_leads_to_every_table() {
        let bytes = tables(64, true);
        assert!(layout::ACPI + (bytes.len() as u64) < layout::LEGACY_HOLE.end);
        assert_eq!((&bytes[..8], sum(&bytes[..36])), (&b"RSD PTR "[..], 0));
        let follow = |pointer: &[u8], signature: &[u8]| {
            let address = u64::from_le_bytes(*pointer.first_chunk().unwrap());
            let table = &bytes[(address - layout::ACPI) as usize..];
            let table = &table[..u32::from_le_bytes(*table[4..].first_chunk().unwrap()) as usize];
            assert_eq!((&table[..4], sum(table)), (signature, 0));
            table
        };
        let xsdt = follow(&bytes[24..], b"XSDT");
        let fadt = follow(&xsdt[36..], b"FACP");
        follow(&fadt[140..], b"DSDT");
        let madt = follow(&xsdt[44..], b"APIC");
        assert_eq!(madt.len(), 44 + 64 * 8 + 12);
    }
}
