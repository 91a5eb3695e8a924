// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds the instructions by which the guest's kernel returns to ring 3.
//!
//! A kernel's entry stubs end in the instructions that leave it, so following the jumps from each
//! entry point finds them without running the kernel a step at a time.

use iced_x86::{Code, FlowControl};

use super::predict::decode;
use crate::guest::{Cpu, Frame, Vcpu, selectors};
use crate::sample::Ring;
use crate::spec::x86::{MSR_CSTAR, MSR_LSTAR, MSR_STAR, R11, RCX, RFLAGS_RF, RSP, VECTOR_PF};

/// The most instructions that one search decodes.
const SEARCH_LIMIT: usize = 1024;

/// The kernel's ways out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Returns {
    /// The page-fault handler of the kernel that was searched.
    pub(super) page_fault: Option<u64>,
    pub(super) iret: Option<u64>,
    pub(super) sysret: Option<u64>,
    /// The SYSRET to 32-bit code.
    pub(super) compat_sysret: Option<u64>,
    /// IA32_STAR, from which SYSRET takes its selectors.
    star: u64,
}

impl Returns {
    /// Searches again if the guest runs another kernel than at the last call.
    pub(super) fn refresh(&mut self, vcpu: &dyn Vcpu) {
        let page_fault = vcpu.cpu().handler(&vcpu.linear(), VECTOR_PF);
        if page_fault != self.page_fault {
            let (entry, compat_entry) = (vcpu.msr(MSR_LSTAR), vcpu.msr(MSR_CSTAR));
            *self = Self {
                page_fault,
                iret: search(vcpu, entry, Code::Iretq)
                    .or_else(|| search(vcpu, page_fault, Code::Iretq)),
                sysret: search(vcpu, entry, Code::Sysretq),
                compat_sysret: search(vcpu, compat_entry, Code::Sysretd),
                star: vcpu.msr(MSR_STAR).unwrap_or(0),
            };
        }
    }

    /// The state in which ring 3 resumes, if the vCPU's next instruction returns there.
    pub(super) fn user_state(&self, vcpu: &dyn Vcpu) -> Option<Cpu> {
        let (cpu, memory) = (vcpu.cpu(), vcpu.linear());
        let (pc, general) = (Some(cpu.pc()), &cpu.registers.general);
        if pc == self.iret {
            let frame = Frame::at(&memory, general[RSP])?;
            let resumed = cpu.after_return(&memory, &frame)?;
            return (resumed.ring == Ring::User).then_some(resumed);
        }
        let (rip, bitness) = match pc {
            _ if pc == self.sysret => (general[RCX], 64),
            _ if pc == self.compat_sysret => (general[RCX] & 0xffff_ffff, 32),
            _ => return None,
        };
        let mut resumed = Cpu {
            rip,
            bitness,
            ring: Ring::User,
            selectors: selectors(self.star, Ring::User),
            ..*cpu
        };
        resumed.registers.rflags = general[R11] & !RFLAGS_RF;
        Some(resumed)
    }
}

/// The first `wanted` instruction that jumps and returning calls lead to from `entry`.
fn search(vcpu: &dyn Vcpu, entry: Option<u64>, wanted: Code) -> Option<u64> {
    let mut cpu = Cpu {
        ring: Ring::Kernel,
        bitness: 64,
        cs_base: 0,
        ..*vcpu.cpu()
    };
    let mut seen = std::collections::HashSet::new();
    let mut pending = vec![entry?];
    while let Some(rip) = pending.pop().filter(|_| seen.len() < SEARCH_LIMIT) {
        cpu.rip = rip;
        let Some(Ok(instruction)) = seen.insert(rip).then(|| decode(&vcpu.linear(), &cpu)) else {
            continue;
        };
        if instruction.code() == wanted {
            return Some(rip);
        }
        let (target, next) = (instruction.near_branch_target(), instruction.next_ip());
        match instruction.flow_control() {
            FlowControl::Next | FlowControl::Call | FlowControl::IndirectCall => pending.push(next),
            FlowControl::ConditionalBranch => pending.extend([target, next]),
            FlowControl::UnconditionalBranch => pending.push(target),
            _ => {}
        }
    }
    None
}
