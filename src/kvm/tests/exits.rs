// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Whose exit it is, and what the guest finds after it.

use std::thread::sleep;
use std::time::Duration;

use kvm_bindings::KVM_RUN_X86_GUEST_MODE;
use kvm_ioctls::VcpuExit;

use super::*;
use crate::kvm::port::{Port, REGS};
use crate::kvm::{Claim, Error, VcpuPmu};
use crate::spec::x86::{CR4_PCE, RCX, RFLAGS_IF, RFLAGS_RF, RFLAGS_TF, RSP};
use crate::testing::machine::{KERNEL_DATA, USER_CODE, USER_DATA};

#[test]
fn only_the_pmus_registers_are_served() {
    let mut vmm = profiling();
    assert_eq!(vmm.msr(COUNTER, None), Some(42));
    // A reserved bit.
    assert_eq!(vmm.msr(GLOBAL, Some(1 << 63)), None);
    assert_eq!(vmm.stop_at_msr(0x10, None), Claim::NotMine);
    assert_eq!(vmm.exit(Ok(VcpuExit::Hlt)), Claim::NotMine);
    assert_eq!(vmm.exit(Err(libc::EFAULT)), Claim::NotMine);
    assert_eq!(vmm.pmu.core.stats().exits.msr, 3);
}

#[test]
fn an_idle_pmu_costs_nothing_and_a_used_one_is_released() {
    let mut vmm = Vmm::new(&config(Counters::Clock));
    // The VMM wants the general registers for itself.
    vmm.port.run().kvm_valid_regs = REGS;
    let is_idle =
        |vmm: &mut Vmm| vmm.port.guest_debug.control == 0 && vmm.port.run().kvm_valid_regs == REGS;
    assert!(is_idle(&mut vmm));
    vmm.msr(COUNTER, None).unwrap();
    assert_eq!(vmm.port.slot_of(TRAP), Some(0));
    vmm.guest.cpu.registers.rflags = RFLAGS_IF;
    vmm.kick();
    assert!(!is_idle(&mut vmm));
    sleep(Duration::from_millis(10));
    vmm.kick();
    assert!(is_idle(&mut vmm));
}

/// Puts the guest at its #GP handler, after an RDPMC of `counter` in ring 3.
fn reach_trap(vmm: &mut Vmm, counter: u64, rflags: u64) {
    let (frame, top) = (
        [0, USER_CODE, 0x33, rflags, USER_DATA, 0],
        KERNEL_DATA + 0xf00,
    );
    vmm.guest.poke(USER_CODE, &[0x0f, 0x33]);
    vmm.guest
        .poke(top, frame.map(u64::to_le_bytes).as_flattened());
    let cpu = &mut vmm.guest.cpu;
    (
        cpu.rip,
        cpu.registers.general[RSP],
        cpu.registers.general[RCX],
    ) = (TRAP, top, counter);
}

fn fault_at_rdpmc(vmm: &mut Vmm, counter: u64, rflags: u64) {
    reach_trap(vmm, counter, rflags);
    assert_eq!(vmm.debug_exit(1), Claim::Mine);
}

#[test]
fn a_kick_that_finds_the_guest_at_the_trap_counts_as_its_rdpmc() {
    let mut vmm = profiling();
    vmm.guest.cpu.paging.cr4 = CR4_PCE;
    reach_trap(&mut vmm, 0, 0x202);
    vmm.kick();
    let exits = vmm.pmu.core.stats().exits;
    assert_eq!(
        (vmm.port.real.regs.rax, exits.rdpmc, exits.kick),
        (42, 1, 0)
    );
}

#[test]
fn rdpmc_returns_to_ring_3_with_the_count() {
    let mut vmm = profiling();
    vmm.guest.cpu.paging.cr4 = CR4_PCE;
    for (flags, traps) in [(0x202, 0), (0x202 | RFLAGS_TF, 1)] {
        fault_at_rdpmc(&mut vmm, 0, flags | RFLAGS_RF);
        let (r, cs) = (vmm.port.real.regs, vmm.port.real.sregs.cs);
        assert_eq!((r.rax, r.rdx, r.rip), (42, 0, USER_CODE + 2));
        assert_eq!(
            (r.rsp, r.rflags, cs.selector, cs.dpl),
            (USER_DATA, flags, 0x33, 3)
        );
        // A program that steps itself gets its trap after the instruction.
        assert_eq!(vmm.port.real.events.exception.pending, traps);
    }
    assert_eq!(vmm.pmu.core.stats().exits.rdpmc, 2);
}

#[test]
fn any_other_fault_goes_on_into_the_handler() {
    // Without the right, with no such counter, and in a guest of the guest's.
    for (cr4, counter, flags) in [
        (0, 0, 0),
        (CR4_PCE, 99, 0),
        (CR4_PCE, 0, KVM_RUN_X86_GUEST_MODE),
    ] {
        let mut vmm = profiling();
        (vmm.guest.cpu.paging.cr4, vmm.port.run().flags) = (cr4, flags as u16);
        fault_at_rdpmc(&mut vmm, counter, 0x202);
        let regs = vmm.port.real.regs;
        assert_eq!((regs.rip, regs.rflags & RFLAGS_RF), (TRAP, RFLAGS_RF));
    }
}

#[test]
fn saving_completes_an_access_that_is_half_done() {
    let mut vmm = profiling();
    assert_eq!(vmm.stop_at_msr(COUNTER, Some(7)), Claim::Mine);
    let state = vmm.pmu.save(&mut vmm.port, &vmm.guest.memory).unwrap();
    assert_eq!(
        (vmm.port.completions, vmm.port.run().kvm_valid_regs),
        (1, 0)
    );

    let mut other = Vmm::new(&config(Counters::Clock));
    other.pmu.restore(&state).unwrap();
    other.resume();
    _ = other.interrupted();
    // The guest may execute RDPMC before it touches an MSR.
    assert!(other.port.slot_of(TRAP).is_some());
    assert_eq!(other.msr(COUNTER, None), Some(7));

    other.pmu.reset().unwrap();
    assert_eq!(other.msr(COUNTER, None), Some(0));
}

#[test]
fn a_pmu_runs_only_on_the_thread_that_it_is_bound_to() {
    let mut vmm = profiling();
    let (pmu, memory) = (&mut vmm.pmu, &vmm.guest.memory);
    let run = || pmu.before_run(&mut crate::kvm::fake::FakePort::default(), || memory);
    let result = std::thread::scope(|scope| scope.spawn(run).join().unwrap());
    assert!(matches!(result, Err(Error::NotBound)));
}

#[test]
fn another_thread_reads_the_totals_during_and_after_a_run() {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<VcpuPmu<&vm_memory::GuestMemoryMmap>>();

    let mut vmm = profiling();
    let handle = vmm.pmu.core.published.clone();
    let read = || std::thread::scope(|s| s.spawn(|| handle.read().exits.msr).join().unwrap());
    vmm.kick();
    assert_eq!(read(), 1);
    vmm.msr(COUNTER, None).unwrap();
    drop(vmm);
    assert_eq!(read(), 2);
}
