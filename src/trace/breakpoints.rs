// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Foresees which of the guest's own breakpoints and watchpoints fires first.
//!
//! A trace leaves the guest one of its four debug registers. That is enough for all of them, if each
//! forecast ends at the first instruction that may fire one, and that one gets the register.

use super::step::{Step, Touch};
use crate::guest::{Breakpoint, Breakpoints, Cpu};
use crate::spec::x86::RFLAGS_RF;

/// The most bytes that an instruction in the middle of a forecast touches, which a repeated one does.
const LONGEST_ACCESS: u64 = 1024;

/// How far above the start of `step`'s access each watchpoint lies, with its number.
fn distances(breakpoints: &Breakpoints, step: &Step) -> impl Iterator<Item = (u64, usize)> {
    let accesses = [(step.store, true), (step.load, false)];
    (breakpoints.iter().enumerate()).flat_map(move |(number, breakpoint)| {
        accesses.into_iter().filter_map(move |(touch, store)| {
            let (Touch::At(start), bytes) = (touch, (*breakpoint)?.watched(store)?) else {
                return None;
            };
            (start < bytes.end).then_some((bytes.start.saturating_sub(start), number))
        })
    })
}

fn on_instruction(breakpoints: &Breakpoints, pc: u64) -> Option<usize> {
    (breakpoints.iter()).position(|breakpoint| *breakpoint == Some(Breakpoint::code(pc)))
}

/// Whether a forecast has to end with `step`. A lone breakpoint always has the register.
pub(super) fn may_fire_after(breakpoints: &Breakpoints, step: &Step) -> bool {
    breakpoints.iter().flatten().count() > 1
        && (on_instruction(breakpoints, step.next).is_some()
            || distances(breakpoints, step).any(|(distance, _)| distance < LONGEST_ACCESS))
}

/// The register that fires before `cpu` runs its next instruction.
pub(super) fn due(breakpoints: &Breakpoints, cpu: &Cpu) -> Option<usize> {
    on_instruction(breakpoints, cpu.pc()).filter(|_| cpu.registers.rflags & RFLAGS_RF == 0)
}

/// The watchpoint that `step` is likeliest to fire.
pub(super) fn nearest(breakpoints: &Breakpoints, step: &Step) -> Option<usize> {
    Some(distances(breakpoints, step).min()?.1)
}
