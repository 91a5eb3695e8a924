// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Switches APICv off once for a VM that is traced, where KVM would switch it for every trace.
//!
//! APICv lets the processor deliver interrupts without an exit, so KVM inhibits it for the whole VM
//! while any vCPU has `KVM_GUESTDBG_BLOCKIRQ`. Each change stops every vCPU, and can hang a host that
//! lacks Linux's commit b2849bec936b. KVM changes nothing while another reason to inhibit it holds,
//! and one never ends: that an APIC has left its default address, however briefly.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use super::port::{Change, Port};

const IA32_APIC_BASE: u32 = 0x1b;
const APIC_BASE_ENABLE: u64 = 1 << 11;
/// The lowest bit of the address.
const NEXT_PAGE: u64 = 1 << 12;

/// Whether a VM's APICv is off for good.
#[derive(Debug, Default)]
pub(super) struct Apicv(AtomicBool);

impl Apicv {
    /// Moves the vCPU's APIC and puts it back, the first time. The guest cannot tell.
    pub(super) fn inhibit(&self, port: &mut dyn Port) -> io::Result<()> {
        if self.0.load(Ordering::Relaxed) {
            return Ok(());
        }
        // KVM ignores the address of a disabled APIC, so that leaves it to a later trace.
        let base = port.msr(IA32_APIC_BASE)?;
        if let Some(base) = base.filter(|base| base & APIC_BASE_ENABLE != 0) {
            port.apply(Change::Msr(IA32_APIC_BASE, base ^ NEXT_PAGE))?;
            port.apply(Change::Msr(IA32_APIC_BASE, base))?;
            self.0.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}
