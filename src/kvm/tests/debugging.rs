// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest's debugger and the embedder's, beside the PMU.

use kvm_bindings::*;

use super::*;
use crate::kvm::debug::DR6_BS;
use crate::kvm::fake::DR6_IDLE;
use crate::kvm::{Claim, Error};
use crate::spec::x86::RFLAGS_TF;
use crate::testing::machine::USER_DATA;

fn debugger(control: u32) -> kvm_guest_debug {
    let mut setup = kvm_guest_debug {
        control: control | KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_USE_HW_BP,
        ..kvm_guest_debug::default()
    };
    (setup.arch.debugreg[0], setup.arch.debugreg[7]) = (KERNEL_CODE, 2);
    setup
}

fn attach(vmm: &mut Vmm, setup: &kvm_guest_debug) -> Result<(), Error> {
    (vmm.pmu).set_guest_debug(&mut vmm.port, &vmm.guest.memory, setup)
}

#[test]
fn the_guest_hears_of_its_watchpoint_under_its_own_number() {
    let mut vmm = Vmm::new(&config(Counters::Clock));
    let registers = &mut vmm.port.debug_registers;
    (registers.db[3], registers.dr7, registers.dr6) = (USER_DATA, 2 << 6 | 1 << 28, DR6_IDLE);
    vmm.msr(COUNTER, None).unwrap();
    assert_eq!(vmm.port.slot_of(USER_DATA), Some(1));
    assert_eq!(vmm.debug_exit(1 << 1), Claim::Mine);
    assert_eq!(vmm.port.debug_registers.dr6, DR6_IDLE | 1 << 3);
    assert_eq!(vmm.port.real.events.exception.pending, 1);
}

#[test]
fn a_single_step_is_the_guests_unless_kvm_made_it_for_an_nmi() {
    for (rflags, nmi, traps) in [(RFLAGS_TF, 1, 1), (0, 0, 1), (0, 1, 0)] {
        let mut vmm = profiling();
        (
            vmm.guest.cpu.registers.rflags,
            vmm.port.real.events.nmi.pending,
        ) = (rflags, nmi);
        assert_eq!(vmm.debug_exit(DR6_BS), Claim::Mine);
        assert_eq!(vmm.port.real.events.exception.pending, traps);
    }
}

#[test]
fn int1_traps_after_itself() {
    let mut vmm = profiling();
    vmm.guest.poke(KERNEL_CODE, &[0xf1]);
    assert_eq!(vmm.debug_exit(0), Claim::Mine);
    assert_eq!(vmm.port.real.regs.rip, KERNEL_CODE + 1);
    assert_eq!(vmm.port.real.events.exception.pending, 1);
}

#[test]
fn an_embedders_debugger_keeps_its_register_and_its_exits() {
    let mut vmm = profiling();
    attach(&mut vmm, &debugger(KVM_GUESTDBG_SINGLESTEP)).unwrap();
    assert_eq!(
        [KERNEL_CODE, TRAP].map(|at| vmm.port.slot_of(at)),
        [Some(0), Some(1)]
    );
    for causes in [1, DR6_BS] {
        assert_eq!(vmm.debug_exit(causes), Claim::NotMine);
    }
    attach(&mut vmm, &debugger(KVM_GUESTDBG_INJECT_BP)).unwrap();
    assert_eq!(vmm.port.real.events.exception.pending, 1);

    attach(&mut vmm, &kvm_guest_debug::default()).unwrap();
    assert_eq!(
        [KERNEL_CODE, TRAP].map(|at| vmm.port.slot_of(at)),
        [None, Some(0)]
    );
}

#[test]
fn the_exact_source_refuses_a_debugger() {
    let result = attach(&mut Vmm::new(&config(Counters::Exact)), &debugger(0));
    assert!(matches!(result, Err(Error::DebugConflict(_))));
}

#[test]
fn a_refused_setup_keeps_its_cause() {
    let mut vmm = profiling();
    vmm.port.debug_errno = Some(libc::EINVAL);
    let Err(Error::Host { source, .. }) = attach(&mut vmm, &debugger(0)) else {
        panic!("the error has lost its cause");
    };
    assert_eq!(source.raw_os_error(), Some(libc::EINVAL));
}
