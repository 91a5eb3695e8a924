// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the tracer believes when another CPU writes to memory during a forecast.

use super::{Plan, Tracer};
use crate::sample::Ring;
use crate::spec::x86::{PTE_USER, PTE_WRITABLE, RSI};
use crate::testing::vcpu::FakeVcpu;

const CODE: u64 = 0x1000;
const FLAG: u64 = 0x2000;

/// Both ways through it leave the same registers.
const PROGRAM: &[u8] = &[
    0x80, 0x3e, 0x00, // cmpb $0, (%rsi)
    0x74, 0x01, // je 1f
    0x90, // nop
    0xfe, 0x46, 0x01, // 1: incb 1(%rsi)
    0x39, 0xc0, // cmp %eax, %eax
    0x0f, 0x05, // syscall
];
const ZF_AND_PF: u64 = 0x44;

/// The steps that the tracer believes, if the vCPU arrives with `memory` at [`FLAG`].
fn believed(memory: [u8; 3]) -> Option<usize> {
    let mut vcpu = FakeVcpu::new();
    vcpu.map(CODE, PTE_USER);
    vcpu.map(FLAG, PTE_USER | PTE_WRITABLE);
    vcpu.poke(CODE, PROGRAM);
    (vcpu.cpu.ring, vcpu.cpu.rip) = (Ring::User, CODE);
    vcpu.cpu.registers.general[RSI] = FLAG;

    let mut tracer = Tracer::new(true);
    let plan = Plan {
        kernel: false,
        interruptible: false,
        is_last: &mut |_| false,
    };
    tracer.proceed(&vcpu, plan).unwrap();
    vcpu.cpu.rip = tracer.take_watch().unwrap().needed[0].unwrap();
    vcpu.cpu.registers.rflags = ZF_AND_PF;
    vcpu.poke(FLAG, &memory);

    let sighting = tracer.observe(&vcpu, false).unwrap();
    let steps = (!sighting.lost).then_some(sighting.steps.len());
    let stats = tracer.take_stats();
    assert_eq!(stats.forecasts_rejected, u64::from(steps.is_none()));
    steps
}

#[test]
fn its_own_stores_and_unread_neighbours_spoil_nothing() {
    assert_eq!(believed([0, 1, 0]), Some(4));
    assert_eq!(believed([0, 1, 7]), Some(4));
}

#[test]
fn a_changed_byte_spoils_a_forecast_although_the_registers_agree() {
    assert_eq!(believed([1, 1, 0]), None);
    assert_eq!(believed([0, 2, 0]), None);
}
