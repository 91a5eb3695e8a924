// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Delivers a performance-monitoring interrupt as the guest's local APIC says.

use std::io;

use kvm_bindings::kvm_msi;

use super::port::{Change, Port};
use crate::device::Pmi;

const APIC_ID: u32 = 0x20;
const APIC_LVTPC: u32 = 0x340;
const X2APIC_MSRS: u32 = 0x800;
pub(super) const X2APIC_LVTPC: u32 = X2APIC_MSRS + APIC_LVTPC / 16;
const APIC_BASE_X2APIC: u64 = 1 << 10;
const LVT_MASKED: u32 = 1 << 16;
const LVT_MODE_FIXED: u32 = 0;
const LVT_MODE_NMI: u32 = 4;
const MSI_ADDRESS: u32 = 0xfee0_0000;

pub(super) fn has_x2apic(port: &mut dyn Port) -> bool {
    port.registers().sregs.apic_base & APIC_BASE_X2APIC != 0
}

fn read_apic(port: &mut dyn Port, offset: u32) -> io::Result<u32> {
    if has_x2apic(port) {
        let value = port.msr(X2APIC_MSRS + offset / 16)?;
        return Ok(value.ok_or(io::ErrorKind::Unsupported)? as u32);
    }
    let registers = port.xapic()?.regs;
    let bytes = std::array::from_fn(|byte| registers[offset as usize + byte].cast_unsigned());
    Ok(u32::from_le_bytes(bytes))
}

/// Returns whether the interrupt was delivered: a masked one is not.
pub(super) fn deliver(pmi: Pmi, port: &mut dyn Port) -> io::Result<bool> {
    let x2apic = has_x2apic(port);
    let (entry, mask) = match pmi {
        Pmi::Lvtpc { mask } => (read_apic(port, APIC_LVTPC)?, mask),
        Pmi::Entry(entry) => (entry, false),
    };
    if entry & LVT_MASKED != 0 {
        return Ok(false);
    }
    // An xAPIC can only be written whole, which would lose interrupts, so it stays unmasked.
    if mask && x2apic {
        let masked = (entry | LVT_MASKED).into();
        port.apply(Change::Msr(X2APIC_LVTPC, masked))?;
    }
    match entry >> 8 & 7 {
        LVT_MODE_NMI => port.apply(Change::Nmi),
        LVT_MODE_FIXED => {
            let id = read_apic(port, APIC_ID)? >> if x2apic { 0 } else { 24 };
            port.apply(Change::Msi(&kvm_msi {
                address_lo: MSI_ADDRESS | (id & 0xff) << 12,
                address_hi: id & !0xff,
                data: entry & 0xff,
                ..kvm_msi::default()
            }))
        }
        _ => Ok(false),
    }
}
