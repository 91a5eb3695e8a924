// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Takes a program into its kernel as a processor would: by SYSCALL, or with a page fault (Intel SDM,
//! volume 3A, sections 6.8.8 and 7.14).

use zerocopy::IntoBytes;

use super::cpu::{Cpu, Vcpu};
use super::paging::{Linear, Physical};
use crate::sample::{Registers, Ring};
use crate::spec::x86::{
    CR4_CET, CR4_FRED, EFER_SCE, MSR_FMASK, MSR_LSTAR, MSR_S_CET, MSR_STAR, MSR_U_CET, R11, RCX,
    RFLAGS_IF, RFLAGS_NT, RFLAGS_RF, RFLAGS_TF, RSP, VECTOR_PF,
};

const SHADOW_STACK: u64 = 1;
/// The offset of ring 0's stack pointer in the TSS.
const TSS_RSP0: u64 = 4;

/// The registers that a vCPU is to get. Its segments are flat, and for 64 bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub(crate) rip: u64,
    pub(crate) registers: Registers,
    /// CS and SS.
    pub(crate) selectors: [u16; 2],
    pub(crate) cr2: u64,
}

impl Context {
    pub(crate) fn of(cpu: &Cpu) -> Self {
        Self {
            rip: cpu.rip,
            registers: cpu.registers,
            selectors: cpu.selectors,
            cr2: cpu.cr2,
        }
    }
}

/// CS and SS after a SYSCALL into ring 0, or a SYSRET to 64-bit code, with this IA32_STAR.
pub(crate) fn selectors(star: u64, ring: Ring) -> [u16; 2] {
    let (kernel, user) = ((star >> 32) as u16 & !3, (star >> 48) as u16 | 3);
    match ring {
        Ring::Kernel => [kernel, kernel.wrapping_add(8)],
        Ring::User => [user.wrapping_add(16), user.wrapping_add(8)],
    }
}

/// How the kernel has set SYSCALL up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SystemCalls {
    star: u64,
    entry_point: u64,
    cleared_flags: u64,
}

impl SystemCalls {
    /// The length of the instruction.
    pub(crate) const LEN: u8 = 2;

    /// `None` if it is off, or if entries and calls do more than is modelled here.
    pub(crate) fn of(vcpu: &dyn Vcpu) -> Option<Self> {
        let paging = vcpu.cpu().paging;
        let has_cet = paging.cr4 & CR4_CET != 0
            && (vcpu.msr(MSR_U_CET)? != 0 || vcpu.msr(MSR_S_CET)? & SHADOW_STACK != 0);
        (paging.efer & EFER_SCE != 0 && paging.cr4 & CR4_FRED == 0 && !has_cet).then_some(())?;
        Some(Self {
            star: vcpu.msr(MSR_STAR)?,
            entry_point: vcpu
                .msr(MSR_LSTAR)
                .filter(|address| paging.is_canonical(*address))?,
            cleared_flags: vcpu.msr(MSR_FMASK)? & 0xffff_ffff,
        })
    }

    pub(crate) fn selectors(&self, ring: Ring) -> [u16; 2] {
        selectors(self.star, ring)
    }

    /// The state after `program`, which is at a SYSCALL, has run that.
    pub(crate) fn enter(&self, program: &Cpu) -> Context {
        let mut registers = program.registers;
        registers.general[RCX] = program.rip.wrapping_add(Self::LEN.into());
        registers.general[R11] = registers.rflags;
        registers.rflags = registers.rflags & !self.cleared_flags | 2;
        Context {
            rip: self.entry_point,
            registers,
            selectors: self.selectors(Ring::Kernel),
            cr2: program.cr2,
        }
    }
}

/// A page fault of ring 3.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PageFault {
    pub(crate) address: u64,
    pub(crate) code: u64,
}

impl PageFault {
    /// Pushes the frame for `program`, and returns the state at the handler. `None` unless that has a
    /// plain interrupt gate, and shares its code segment with `system_calls`.
    pub(crate) fn deliver(
        self,
        program: &Cpu,
        guest: &dyn Physical,
        system_calls: &SystemCalls,
    ) -> Option<Context> {
        let (memory, selectors) = (
            Linear::new(guest, program.paging),
            system_calls.selectors(Ring::Kernel),
        );
        let rip = program.plain_handler(&memory, VECTOR_PF, selectors[0])?;
        let [top] = memory.read_words(program.tss.wrapping_add(TSS_RSP0)).ok()?;
        let (mut registers, [cs, ss]) = (program.registers, program.selectors.map(u64::from));
        let frame = [
            self.code,
            program.rip,
            cs,
            registers.rflags | RFLAGS_RF,
            registers.general[RSP],
            ss,
        ];
        registers.general[RSP] = (top & !15).wrapping_sub(size_of_val(&frame) as u64);
        registers.rflags &= !(RFLAGS_IF | RFLAGS_TF | RFLAGS_NT);
        memory
            .write(registers.general[RSP], frame.as_bytes())
            .ok()?;
        Some(Context {
            rip,
            registers,
            selectors,
            cr2: self.address,
        })
    }
}
