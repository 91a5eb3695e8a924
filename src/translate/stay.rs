// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads the program's state out of a vCPU that has stopped in a copy.
//!
//! The program may have written to its saved registers, or jumped anywhere. Whatever comes of that is
//! a state that it could have reached in its own code too.

use super::layout::{BASE, ENTER, FRAME, HANDLER, PAGE_FAULT_FRAME, RESUME, SAVED, linear};
use super::marks::Mark;
use super::memory::Part;
use super::space::Space;
use super::tally::Allowance;
use crate::guest::{Cpu, PageFault, SystemCalls};
use crate::sample::{Registers, Ring};
use crate::spec::x86::{RAX, RFLAGS_DF, RFLAGS_RF, RFLAGS_STATUS, RSP};

/// An address at which any program faults.
const NOWHERE: u64 = u64::MAX;
/// The bytes of the code at [`ENTER`] and at [`RESUME`].
const STUB_LEN: u64 = 6;

/// A stay in the copy.
#[derive(Clone, Copy)]
pub(super) struct Stay {
    pub(super) cr3: u64,
    /// The vCPU before it, and the program's state at its start. They differ after the kernel has run.
    pub(super) origin: Cpu,
    pub(super) program: Cpu,
    pub(super) system_calls: SystemCalls,
    pub(super) allowance: Allowance,
}

/// Where ring 3 was when the vCPU stopped.
pub(super) struct Stop {
    /// `None` if it has strayed from the copy's code.
    pub(super) mark: Option<Mark>,
    /// The program's next instruction.
    pub(super) pc: u64,
    /// As they are in the copy.
    pub(super) registers: Registers,
    /// An exception has stopped it, and no kick.
    pub(super) by_itself: bool,
    pub(super) page_fault: Option<PageFault>,
}

impl Stay {
    fn is_in_stub(cpu: &Cpu, stub: u32) -> bool {
        cpu.ring == Ring::Kernel && cpu.rip.wrapping_sub(linear(stub)) < STUB_LEN
    }

    /// Whether `cpu` has stopped before the IRET that stands in for the kernel's return.
    pub(super) fn has_not_begun(cpu: &Cpu) -> bool {
        Self::is_in_stub(cpu, ENTER)
    }

    pub(super) fn stop(&self, cpu: &Cpu, space: &Space, part: Part) -> Stop {
        let (mut rip, mut registers, mut ring) = (cpu.rip, cpu.registers, cpu.ring);
        let by_itself = ring == Ring::Kernel && rip == linear(HANDLER);
        let mut page_fault = None;
        if by_itself || Self::is_in_stub(cpu, RESUME) {
            let is_page_fault = registers.general[RSP] == linear(PAGE_FAULT_FRAME - 8);
            let frame = if is_page_fault {
                PAGE_FAULT_FRAME
            } else {
                FRAME
            };
            let (code, selector);
            [
                code,
                rip,
                selector,
                registers.rflags,
                registers.general[RSP],
            ] = part.read(frame - 8);
            ring = Ring::of_selector(selector as u16);
            // Only the lower half is mapped as the program has it.
            page_fault = (is_page_fault && cpu.cr2 >> 63 == 0).then_some(PageFault {
                address: cpu.cr2,
                code,
            });
        }
        let own = self.program.registers;
        if ring == Ring::Kernel {
            // A stray SYSENTER has loaded addresses of the kernel's, which the program must not learn.
            (rip, registers.general[RSP]) = (NOWHERE, own.general[RSP]);
        }
        let own_flags = RFLAGS_STATUS | RFLAGS_DF;
        registers.rflags = registers.rflags & own_flags | own.rflags & !(own_flags | RFLAGS_RF);

        let mark = space.out.code.mark(rip.wrapping_sub(BASE));
        let pc = match mark {
            Some(mark) if mark.in_rax => registers.general[RAX],
            Some(mark) => mark.pc,
            None => rip,
        };
        Stop {
            mark,
            // A processor refuses to enter a guest at an address that is not canonical.
            pc: if cpu.paging.is_canonical(pc) {
                pc
            } else {
                NOWHERE
            },
            registers,
            by_itself,
            page_fault,
        }
    }

    /// The program's own state at `stop`.
    pub(super) fn program_at(&self, stop: &Stop, part: Part) -> Cpu {
        let mut cpu = self.program;
        (cpu.rip, cpu.registers) = (stop.pc, stop.registers);
        let (saved, borrowed): ([u64; 8], _) =
            (part.read(SAVED), stop.mark.map_or(0, |mark| mark.borrowed));
        for number in (0..8).filter(|number| borrowed >> number & 1 != 0) {
            cpu.registers.general[number] = saved[number];
        }
        cpu
    }
}
