// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Delivers a performance-monitoring interrupt as the guest's local APIC says.

use std::io;
use std::os::fd::OwnedFd;

use kvm_bindings::{KVMIO, kvm_msi};
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

use super::msr;
use crate::device::Pmi;

ioctl_iow_nr!(KVM_SIGNAL_MSI, KVMIO, 0xa5, kvm_msi);

const APIC_ID: u32 = 0x20;
const APIC_LVTPC: u32 = 0x340;
const X2APIC_MSRS: u32 = 0x800;
const APIC_BASE_X2APIC: u64 = 1 << 10;
const LVT_MASKED: u32 = 1 << 16;
const LVT_MODE_FIXED: u32 = 0;
const LVT_MODE_NMI: u32 = 4;
const MSI_ADDRESS: u32 = 0xfee0_0000;

struct Apic<'a> {
    vcpu: &'a VcpuFd,
    x2apic: bool,
}

impl Apic<'_> {
    fn read(&self, offset: u32) -> io::Result<u32> {
        if self.x2apic {
            let value = msr::read(self.vcpu, X2APIC_MSRS + offset / 16)?;
            return Ok(value.ok_or(io::ErrorKind::Unsupported)? as u32);
        }
        let registers = self.vcpu.get_lapic()?.regs;
        let bytes = std::array::from_fn(|byte| registers[offset as usize + byte].cast_unsigned());
        Ok(u32::from_le_bytes(bytes))
    }
}

/// Returns whether the interrupt was delivered: a masked one is not.
pub(super) fn deliver(pmi: Pmi, vcpu: &mut VcpuFd, vm: &OwnedFd) -> io::Result<bool> {
    let x2apic = vcpu.sync_regs_mut().sregs.apic_base & APIC_BASE_X2APIC != 0;
    let apic = Apic { vcpu, x2apic };
    let (entry, mask) = match pmi {
        Pmi::Lvtpc { mask } => (apic.read(APIC_LVTPC)?, mask),
        Pmi::Entry(entry) => (entry, false),
    };
    if entry & LVT_MASKED != 0 {
        return Ok(false);
    }
    // An xAPIC can only be written whole, which would lose interrupts, so it stays unmasked.
    if mask && x2apic {
        msr::write(
            vcpu,
            X2APIC_MSRS + APIC_LVTPC / 16,
            (entry | LVT_MASKED).into(),
        )?;
    }
    match entry >> 8 & 7 {
        LVT_MODE_NMI => vcpu.nmi().map(|()| true).map_err(io::Error::from),
        LVT_MODE_FIXED => {
            let id = apic.read(APIC_ID)? >> if x2apic { 0 } else { 24 };
            let message = kvm_msi {
                address_lo: MSI_ADDRESS | (id & 0xff) << 12,
                address_hi: id & !0xff,
                data: entry & 0xff,
                ..kvm_msi::default()
            };
            // SAFETY: the request reads one `kvm_msi`. It fails only if no APIC takes the message.
            Ok(unsafe { ioctl_with_ref(vm, KVM_SIGNAL_MSI(), &message) } > 0)
        }
        _ => Ok(false),
    }
}
