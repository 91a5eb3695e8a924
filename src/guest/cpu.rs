// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A stopped vCPU.

use super::breakpoint::Breakpoints;
use super::paging::{Linear, Paging, Physical};
use crate::sample::{Registers, Ring};

/// A descriptor table, in linear memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Table {
    pub(crate) base: u64,
    pub(crate) limit: u32,
}

/// The registers that decide what the next instruction does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cpu {
    pub(crate) registers: Registers,
    pub(crate) rip: u64,
    pub(crate) ring: Ring,
    /// 16, 32 or 64.
    pub(crate) bitness: u32,
    /// CS and SS.
    pub(crate) selectors: [u16; 2],
    pub(crate) cs_base: u64,
    pub(crate) fs_base: u64,
    pub(crate) gs_base: u64,
    pub(crate) paging: Paging,
    pub(crate) idt: Table,
    pub(crate) gdt: Table,
    pub(crate) ldt: Table,
    /// The address of the task-state segment.
    pub(crate) tss: u64,
    /// The address of the last page fault.
    pub(crate) cr2: u64,
}

impl Cpu {
    /// The linear address of the next instruction.
    pub(crate) fn pc(&self) -> u64 {
        self.cs_base.wrapping_add(self.rip)
    }
}

/// Other code for a vCPU to run, and the tables on which it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Detour {
    pub(crate) rip: u64,
    pub(crate) rsp: u64,
    pub(crate) cr3: u64,
    pub(crate) idt: Table,
    pub(crate) gdt: Table,
    pub(crate) tss: Table,
    /// Where every exception leads.
    pub(crate) handler: u64,
}

/// A stopped vCPU. Only `cpu` and `physical` are free of system calls.
pub(crate) trait Vcpu {
    fn cpu(&self) -> &Cpu;

    fn physical(&self) -> &dyn Physical;

    /// An MSR that the hypervisor keeps.
    fn msr(&self, index: u32) -> Option<u64>;

    fn xmm(&self) -> Option<[u128; 16]>;

    /// The guest's time-stamp counter.
    fn tsc(&self) -> Option<u64>;

    /// Whether the next instruction is what runs next. It is not if the vCPU is halted, or if an
    /// interrupt or exception is already on its way in.
    fn is_traceable(&self) -> bool;

    /// The guest's own breakpoints, as they were last seen. It needs no system call either.
    fn breakpoints(&self) -> Breakpoints {
        Breakpoints::default()
    }

    /// Memory through the current page tables.
    fn linear(&self) -> Linear<'_> {
        Linear::new(self.physical(), self.cpu().paging)
    }
}
