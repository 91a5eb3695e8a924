// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Who gets which debug register, and who hears of a hit.

use super::*;

/// Eight-byte write watchpoints at 0x1000, 0x2000 and so on.
fn watchpoints(count: usize) -> kvm_debugregs {
    let mut registers = kvm_debugregs::default();
    for number in 0..count {
        registers.db[number] = 0x1000 * (number as u64 + 1);
        registers.dr7 |= 2 << (2 * number) | 0b1001 << (16 + 4 * number);
    }
    registers
}

fn owners(debug: &Debug) -> Vec<Owner> {
    debug.hits(DR6_HITS).collect()
}

#[test]
fn the_guest_gets_the_registers_that_are_not_needed() {
    let mut debug = Debug::default();
    assert_eq!(debug.take_in(&watchpoints(3)), 0);
    debug.watch.wanted = [Some(0x30), None];
    assert!(!debug.assign(Some(0x10)));
    let guest = Owner::Guest;
    assert_eq!(owners(&debug), [Owner::Pmu, guest(0), guest(1), guest(2)]);
    debug.watch.needed = [Some(0x20), Some(0x10), None];
    assert!(debug.assign(Some(0x10)));
    assert_eq!(owners(&debug), [Owner::Pmu, Owner::Pmu, guest(0), guest(1)]);
}

#[test]
fn a_switched_out_watchpoint_is_late_only_once() {
    let mut debug = Debug::default();
    debug.assign(Some(0x10));
    assert_eq!(debug.take_in(&watchpoints(1)), 1);
    debug.take_in(&kvm_debugregs {
        dr7: 0,
        ..watchpoints(1)
    });
    debug.assign(Some(0x10));
    assert_eq!(owners(&debug), [Owner::Pmu, Owner::Guest(0)]);
    assert_eq!(debug.take_in(&watchpoints(1)), 0);
}

#[test]
fn a_watchpoint_that_came_and_went_between_looks_is_late() {
    let mut debug = Debug::default();
    debug.assign(Some(0x10));
    let gone = kvm_debugregs {
        dr7: 0,
        ..watchpoints(2)
    };
    assert_eq!(debug.take_in(&gone), 2);
    assert_eq!(debug.take_in(&gone), 0);
}

/// Linux takes a debug exception without any cause for INT1, and sends SIGTRAP.
#[test]
fn a_bus_lock_reaches_the_guest_as_one() {
    const IDLE: u64 = 0xffff_0ff0;
    let mut debug = Debug::default();
    debug.assign(Some(0x10));
    assert_eq!(debug.share_of(IDLE | 1), None);
    assert_eq!(debug.share_of(IDLE), Some(0));
    for cause in [1 << 11, 1 << 16] {
        // Alone, and together with our own breakpoint.
        for ours in [0, 1] {
            let share = debug.share_of(IDLE & !cause | ours).unwrap();
            assert_eq!(with_share(IDLE, share), IDLE & !cause);
        }
    }
}

#[test]
fn a_debugger_keeps_its_register_numbers_but_not_all_four() {
    let mut setup = kvm_guest_debug {
        control: KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP,
        ..kvm_guest_debug::default()
    };
    let mut debug = Debug::default();
    setup.arch.debugreg[7] = 0xaa;
    assert!(matches!(
        debug.set_debugger(&setup),
        Err(Error::DebugConflict(_))
    ));
    setup.arch.debugreg[7] = 0x02;
    debug.set_debugger(&setup).unwrap();
    debug.assign(Some(0x10));
    let exit = |dr6| kvm_debug_exit_arch {
        exception: VECTOR_DB.into(),
        dr6,
        ..kvm_debug_exit_arch::default()
    };
    assert!(debug.is_embedders(&exit(1)));
    assert!(!debug.is_embedders(&exit(2)));
}
