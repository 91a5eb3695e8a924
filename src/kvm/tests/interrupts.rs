// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! From an overflow to the guest's local APIC.

use super::*;
use crate::kvm::fake::{APIC_BASE, LVTPC};
use crate::sample::Ring;
use crate::testing::machine::USER_CODE;

const MASKED: u64 = 1 << 16;

/// Counts ring 3's instructions exactly, and runs the one that overflows the counter.
fn overflow(vmm: &mut Vmm) {
    vmm.guest.poke(USER_CODE, &[0x90; 8]);
    (vmm.guest.cpu.rip, vmm.guest.cpu.ring) = (KERNEL_CODE, Ring::Kernel);
    for (index, value) in [(COUNTER, (1 << 48) - 1), (SELECT, 0x51_00c0), (GLOBAL, 1)] {
        vmm.msr(index, Some(value)).unwrap();
    }
    for rip in [USER_CODE, USER_CODE + 1] {
        (vmm.guest.cpu.rip, vmm.guest.cpu.ring) = (rip, Ring::User);
        let slot = vmm.port.slot_of(rip).unwrap_or(1);
        _ = vmm.debug_exit(1 << slot);
    }
}

#[test]
fn an_nmi_masks_the_entry_until_the_guest_unmasks_it() {
    let mut vmm = Vmm::new(&config(Counters::Exact));
    overflow(&mut vmm);
    assert_eq!((vmm.port.nmis, vmm.port.msrs[&LVTPC]), (1, MASKED | 0x400));
    overflow(&mut vmm);
    let stats = vmm.pmu.core.stats();
    assert_eq!((stats.samples, stats.pmis, vmm.port.nmis), (2, 1, 1));
}

#[test]
fn a_fixed_vector_goes_to_the_vcpus_own_apic() {
    let mut vmm = Vmm::new(&config(Counters::Exact));
    vmm.port.msrs.extend([(0x802, 0x123), (LVTPC, 0xee)]);
    overflow(&mut vmm);

    // An xAPIC with ID 5.
    vmm.port.real.sregs.apic_base = 0xfee0_0800;
    (vmm.port.xapic.regs[0x23], vmm.port.xapic.regs[0x340]) = (5, 0x33);
    overflow(&mut vmm);
    let messages = vmm.port.messages.iter();
    assert_eq!(
        Vec::from_iter(messages.map(|m| (m.address_hi, m.address_lo, m.data))),
        [(0x100, 0xfee2_3000, 0xee), (0, 0xfee0_5000, 0x33)]
    );
}

#[test]
fn apicv_is_inhibited_once_and_the_apic_stays_where_it_was() {
    let mut vmm = Vmm::new(&config(Counters::Exact));
    let moves = |vmm: &Vmm| {
        let writes = vmm.port.msr_writes.iter();
        Vec::from_iter(
            writes
                .filter(|write| write.0 == APIC_BASE)
                .map(|write| write.1),
        )
    };
    assert_eq!(moves(&vmm), [0; 0]);
    overflow(&mut vmm);
    overflow(&mut vmm);
    assert_eq!(moves(&vmm), [0xfee0_1c00, 0xfee0_0c00]);
}
