// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The ways between a copy and the kernel. The expected values are those of Intel's manual.

use super::*;
use crate::guest::Cpu;
use crate::spec::x86::{
    CR4_CET, MSR_S_CET, MSR_U_CET, R11, RCX, RFLAGS_CF, RFLAGS_DF, RFLAGS_IF, RFLAGS_RF, RSP,
};
use crate::testing::machine::{
    KERNEL_CODE, KERNEL_DATA, KERNEL_STACK, PAGE_FAULT_HANDLER, machine,
};
use crate::translate::layout::{BASE, PAGE_FAULT_FRAME};
use crate::translate::{Ending, Left};

const FLAGS: u64 = RFLAGS_IF | RFLAGS_DF | RFLAGS_CF | 2;

#[test]
fn a_system_call_ends_at_the_kernels_entry_point() {
    let mut rig = rig(Origin::File);
    rig.vcpu.poke(START + 5, &[0x0f, 0x05]);
    rig.vcpu.cpu.registers.rflags = FLAGS;
    let detour = detour(&mut rig);
    let Left {
        context, ending, ..
    } = rig.stay(detour, 8, |_| ());
    assert!(
        matches!(ending, Ending::SystemCall(step) if (step.pc, step.next) == (START + 5, KERNEL_CODE))
    );
    let general = context.registers.general;
    assert_eq!(
        (context.rip, context.selectors),
        (KERNEL_CODE, [0x10, 0x18])
    );
    assert_eq!(
        [general[RAX], general[RCX], general[R11]],
        [1, START + 7, FLAGS]
    );
    assert_eq!(
        (context.registers.rflags, rig.counts[0]),
        (RFLAGS_CF | 2, 1)
    );
}

/// Runs a store to `address`, which faults, as the second instruction.
fn fault_at(address: u64, prepare: fn(&Rig)) -> (Rig, Left) {
    let mut rig = rig(Origin::File);
    // mov [address], eax
    (rig.vcpu).poke(START + 5, &[&[0xa3][..], &address.to_le_bytes()].concat());
    rig.vcpu.cpu.registers.rflags = FLAGS;
    prepare(&rig);
    let (own, detour) = (rig.vcpu.cpu, detour(&mut rig));
    rig.enter(detour);
    assert!(rig.run(8));
    rig.raise(detour, PAGE_FAULT_FRAME, 6);
    rig.vcpu.cpu.cr2 = address;
    assert_eq!(rig.translator.go_on(&rig.vcpu), None);
    let left = rig.leave(own);
    (rig, left)
}

#[test]
fn a_page_fault_ends_at_its_handler_with_the_programs_frame() {
    let user_stack = rig(Origin::File).vcpu.cpu.registers.general[RSP];
    let (
        rig,
        Left {
            context, ending, ..
        },
    ) = fault_at(0x1234, |_| ());
    assert_eq!(
        (ending, context.rip, context.cr2),
        (Ending::Kernel, PAGE_FAULT_HANDLER, 0x1234)
    );
    assert_eq!(context.registers.rflags, FLAGS & !RFLAGS_IF);
    assert_eq!(
        (context.registers.general[RSP], rig.counts[0]),
        (KERNEL_STACK - 48, 1)
    );
    let frame = [6, START + 5, 0x33, FLAGS | RFLAGS_RF, user_stack, 0x2b];
    assert_eq!(rig.vcpu.linear().read_words(KERNEL_STACK - 48), Ok(frame));
}

#[test]
fn a_fault_that_may_go_otherwise_is_repeated_natively() {
    let cases = [
        (BASE, (|_| ()) as fn(&Rig)),
        // The gate names a stack, or the TSS's is not mapped.
        (0x1234, |rig| rig.vcpu.poke(KERNEL_DATA + 14 * 16 + 4, &[1])),
        (0x1234, |rig| rig.vcpu.poke(rig.vcpu.cpu.tss + 4, &[0; 8])),
    ];
    for (address, prepare) in cases {
        let (mut rig, left) = fault_at(address, prepare);
        assert_eq!(
            (left.ending, left.context.rip),
            (Ending::Program, START + 5)
        );
        assert!(matches!(rig.start(), Start::AfterOneStep));
    }
}

#[test]
fn the_kernels_return_leads_straight_into_the_copy_or_is_left_undone() {
    for begins in [false, true] {
        let mut rig = rig(Origin::File);
        let (program, needs) = (rig.vcpu.cpu, rig.needs());
        let kernel = Cpu {
            paging: program.paging,
            ..machine().cpu
        };
        rig.vcpu.cpu = kernel;
        let Start::Copy(detour) = rig.translator.start(&rig.vcpu, &program, &needs) else {
            panic!("no copy");
        };
        rig.enter(detour);
        if begins {
            rig.run_iret().unwrap();
            assert_eq!(rig.vcpu.cpu.ring, Ring::User);
            assert_eq!(rig.vcpu.cpu.registers.rflags & RFLAGS_IF, 0);
            rig.run(1);
        }
        let context = rig.leave(kernel).context;
        let (expected, len) = if begins { (program, 5) } else { (kernel, 0) };
        assert_eq!(
            (context.rip, context.selectors),
            (expected.rip + len, expected.selectors)
        );
        assert_eq!(
            context.registers.general[RSP],
            expected.registers.general[RSP]
        );
        assert_eq!(context.registers.rflags, expected.registers.rflags);
    }
}

#[test]
fn a_program_with_a_shadow_stack_has_no_copy() {
    for user_features in [0, 1] {
        let mut rig = rig(Origin::File);
        rig.vcpu.cpu.paging.cr4 |= CR4_CET;
        // The kernel checks its own indirect branches.
        (rig.vcpu.msrs).extend([(MSR_S_CET, 4), (MSR_U_CET, user_features)]);
        assert_eq!(matches!(rig.start(), Start::Never), user_features != 0);
    }
}

#[test]
fn a_stray_entry_to_ring_0_shows_the_program_no_address_of_the_kernels() {
    const ENTRY: u64 = 0xffff_ffff_8120_0000;
    let mut rig = rig(Origin::File);
    let (own, detour) = (rig.vcpu.cpu, detour(&mut rig));
    rig.enter(detour);
    let cpu = &mut rig.vcpu.cpu;
    (cpu.ring, cpu.rip, cpu.registers.general[RSP]) = (Ring::Kernel, ENTRY, ENTRY);
    let Left {
        context, ending, ..
    } = rig.leave(own);
    assert!(ending == Ending::Strayed && context.rip != ENTRY);
    assert_eq!(
        (context.registers, context.selectors),
        (own.registers, own.selectors)
    );
}
