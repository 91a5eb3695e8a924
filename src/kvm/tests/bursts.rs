// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which of the guest's accesses are served in the exit of an earlier one.

mod timing;

use kvm_bindings::{KVM_GUESTDBG_ENABLE, kvm_guest_debug};

use super::*;
use crate::kvm::fake::LVTPC;
use crate::spec::x86::{RFLAGS_IF, RSP};
use crate::testing::machine::KERNEL_DATA;

const START: u64 = KERNEL_CODE + 0x100;
const PERIOD_START: u64 = 0xffff_0000_0000;
/// What Linux does at a timer tick, after it has stopped all counters.
const TICK: [(u32, u64); 4] = [
    (SELECT, 0x3c),
    (COUNTER, PERIOD_START),
    (SELECT, 0x53_003c),
    (GLOBAL, 1),
];

const WRITE_LEN: u64 = 17;

/// The code that makes one write.
fn write(&(index, value): &(u32, u64)) -> Vec<u8> {
    let operands = [
        (0xb9, index),
        (0xb8, value as u32),
        (0xba, (value >> 32) as u32),
    ];
    let moves = operands.map(|(opcode, operand)| [&[opcode][..], &operand.to_le_bytes()].concat());
    [moves.concat(), vec![0x0f, 0x30]].concat()
}

/// Puts the guest where it makes these writes, and then halts.
fn program(vmm: &mut Vmm, writes: &[(u32, u64)]) {
    let code = Vec::from_iter(writes.iter().flat_map(write).chain([0xf4]));
    vmm.guest.poke(START, &code);
    vmm.guest.cpu.rip = START;
}

fn vmm(bursts: bool) -> Vmm {
    Vmm::new(&Config {
        bursts,
        ..config(Counters::Clock)
    })
}

/// Stops the counters just before the program. Returns the writes that the guest has then passed.
fn served(vmm: &mut Vmm) -> u64 {
    assert_eq!(vmm.msr(GLOBAL, Some(0)), Some(0));
    (vmm.port.real.regs.rip - START) / WRITE_LEN
}

#[test]
fn a_tick_takes_one_exit_and_ends_where_a_counter_starts() {
    let mut vmm = vmm(true);
    program(&mut vmm, &[TICK, TICK].concat());
    assert_eq!(served(&mut vmm), 4);
    assert_eq!(
        (vmm.port.real.regs.rcx, vmm.port.completions),
        (GLOBAL.into(), 1)
    );
    let stats = vmm.pmu.core.stats();
    assert_eq!((stats.exits.msr, stats.traps_in_bursts), (1, 4));
    assert_eq!(vmm.msr(SELECT, None), Some(0x53_003c));
    assert!((PERIOD_START..1 << 48).contains(&vmm.msr(COUNTER, None).unwrap()));
    assert_eq!(vmm.pmu.core.stats().traps_in_bursts, 4);
}

#[test]
fn the_vcpu_itself_makes_an_access_that_faults_or_concerns_kvm() {
    // A reserved bit, an MSR of KVM's, and single-stepping on branches.
    for write in [(GLOBAL, 1 << 20), (0x10, 0), (0x1d9, 2)] {
        let mut vmm = vmm(true);
        program(&mut vmm, &[TICK[0], write, TICK[1]]);
        assert_eq!(served(&mut vmm), 1);
        assert_eq!(vmm.port.real.regs.rip, START + 2 * WRITE_LEN - 2);
    }
}

#[test]
fn none_starts_where_the_guest_could_tell() {
    let changes: [fn(&mut Vmm); 4] = [
        |vmm| *vmm = self::vmm(false),
        |vmm| vmm.guest.cpu.registers.rflags |= RFLAGS_IF,
        |vmm| vmm.port.debug_registers.dr7 = 2,
        |vmm| {
            let setup = kvm_guest_debug {
                control: KVM_GUESTDBG_ENABLE,
                ..kvm_guest_debug::default()
            };
            (vmm.pmu
                .set_guest_debug(&mut vmm.port, &vmm.guest.memory, &setup))
            .unwrap();
            vmm.resume();
            _ = vmm.interrupted();
        },
    ];
    for change in changes {
        let mut vmm = vmm(true);
        change(&mut vmm);
        program(&mut vmm, &TICK);
        assert_eq!((served(&mut vmm), vmm.port.completions), (0, 0));
    }
}

#[test]
fn a_lone_trap_is_seldom_followed_until_that_pays_again() {
    let mut vmm = vmm(true);
    program(&mut vmm, &[]);
    assert!((0..1000).all(|_| served(&mut vmm) == 0));
    assert!(vmm.port.completions < 16, "{}", vmm.port.completions);
    program(&mut vmm, &[TICK[0], TICK[1]]);
    assert!((0..1024).any(|_| served(&mut vmm) == 2));
    assert_eq!(served(&mut vmm), 2);
}

/// Puts the guest at a WRMSR that a loop makes for each of `writes`, as a kernel's one function does.
fn share_wrmsr(vmm: &mut Vmm, writes: &[(u32, u64)]) {
    // 1: wrmsr; pop rcx; pop rax; pop rdx; jmp 1b
    vmm.guest
        .poke(START, &[0x0f, 0x30, 0x59, 0x58, 0x5a, 0xeb, 0xf9]);
    let operands =
        |(index, value): &(u32, u64)| [u64::from(*index), value & 0xffff_ffff, value >> 32];
    let stack = Vec::from_iter(writes.iter().flat_map(operands).flat_map(u64::to_le_bytes));
    vmm.guest.poke(KERNEL_DATA + 0x100, &stack);
    (vmm.guest.cpu.rip, vmm.guest.cpu.registers.general[RSP]) = (START, KERNEL_DATA + 0x100);
}

#[test]
fn one_that_ends_after_its_first_wrmsr_leaves_that_for_kvm_to_retire() {
    let mut vmm = vmm(true);
    share_wrmsr(&mut vmm, &TICK);
    vmm.msr(GLOBAL, Some(0)).unwrap();
    let regs = vmm.port.real.regs;
    assert_eq!((regs.rip, regs.rcx), (START, GLOBAL.into()));
    assert_eq!(
        (vmm.port.completions, vmm.pmu.core.stats().traps_in_bursts),
        (0, 4)
    );

    // This one ends before the WRMSR, which is for an MSR of KVM's.
    share_wrmsr(&mut vmm, &[TICK[0], (0x10, 0)]);
    vmm.msr(GLOBAL, Some(0)).unwrap();
    let regs = vmm.port.real.regs;
    assert_eq!((regs.rip, regs.rcx, vmm.port.completions), (START, 0x10, 1));
}

#[test]
fn only_a_valid_write_to_the_pmis_entry_in_an_x2apic_is_passed_on() {
    for (apic_base, entry, passed) in [(0xc00, 0x404, 3), (0x800, 0x404, 1), (0xc00, 1 << 32, 1)] {
        let mut vmm = vmm(true);
        vmm.port.real.sregs.apic_base = apic_base;
        program(&mut vmm, &[TICK[0], (LVTPC, entry), TICK[1]]);
        assert_eq!(served(&mut vmm), passed);
        assert_eq!(vmm.port.msrs[&LVTPC] == entry, passed == 3);
    }
}
