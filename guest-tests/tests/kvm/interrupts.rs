// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMI arrives as the local APIC's entry says.

use vm_pmu::Counters;

use crate::guest::NMI;
use crate::machine::{AS_NMI, CYCLES, Cpu, INTERRUPT, Machine, config, spin};

const VECTOR: u8 = 0x40;
const MASKED: u32 = 1 << 16;
const X2APIC_LVTPC: u32 = 0x834;
const GLOBAL_STATUS: u32 = 0x38e;

/// Overflows a counter once. Returns the NMIs and the fixed interrupts taken so far.
fn overflow(cpu: &mut Cpu) -> [u64; 2] {
    let before = cpu.pmu.stats().samples;
    cpu.overflow_after(CYCLES | INTERRUPT, 100_000);
    cpu.spin_until(|cpu| cpu.pmu.stats().samples > before);
    cpu.call(3, spin(), 1000, 0);
    assert_eq!(cpu.rdmsr(GLOBAL_STATUS), 1);
    [NMI, VECTOR].map(|vector| cpu.taken(vector))
}

fn follows_the_entry(x2apic: bool) -> Cpu {
    let machine = Machine::new(&config(Counters::Clock));
    let mut cpu = machine.cpu(0);
    if x2apic {
        cpu.wrmsr(0x1b, 0xfee0_0d00);
    }
    for (entry, taken) in [
        (AS_NMI | MASKED, [0, 0]),
        (u32::from(VECTOR) | MASKED, [0, 0]),
        (VECTOR.into(), [0, 1]),
        (AS_NMI, [1, 1]),
    ] {
        cpu.route_pmi(entry);
        assert_eq!(overflow(&mut cpu), taken, "{entry:#x}");
    }
    assert_eq!(cpu.pmu.stats().pmis, 2);
    cpu
}

kvm_tests!(
    fn an_xapic_entry_is_followed_and_stays_open() {
        assert_eq!(overflow(&mut follows_the_entry(false)), [2, 1]);
    }

    fn an_x2apic_entry_is_followed_and_masked_by_delivery() {
        let mut cpu = follows_the_entry(true);
        assert_eq!(cpu.rdmsr(X2APIC_LVTPC), u64::from(AS_NMI | MASKED));
        assert_eq!(overflow(&mut cpu), [1, 1]);
    }

    fn a_fixed_vector_reaches_only_its_own_vcpu() {
        let machine = Machine::new(&config(Counters::Clock));
        let mut first = machine.cpu(0);
        first.route_pmi(VECTOR.into());
        let mut second = machine.cpu(1);
        second.route_pmi(VECTOR.into());
        second.overflow_after(CYCLES | INTERRUPT, 100_000);
        while second.pmu.stats().samples == 0 {
            second.call(0, spin(), 100_000, 0);
        }
        first.pmu.bind_thread().unwrap();
        first.call(0, spin(), 1000, 0);
        assert_eq!([first.taken(VECTOR), second.taken(VECTOR)], [0, 1]);
    }
);
