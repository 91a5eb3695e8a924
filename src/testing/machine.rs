// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The smallest guest that has a kernel and a program, and ways to damage it.

use super::input::Input;
use super::vcpu::FakeVcpu;
use crate::guest::{Table, Vcpu};
use crate::spec::x86::{
    EFER_SCE, MSR_CSTAR, MSR_FMASK, MSR_LSTAR, MSR_STAR, PAGE_SIZE, PTE_ACCESSED, PTE_DIRTY,
    PTE_USER, PTE_WRITABLE, RFLAGS_DF, RFLAGS_IF, RSP,
};

pub(crate) const USER_CODE: u64 = 0x40_0000;
pub(crate) const USER_DATA: u64 = 0x7fff_f000;
pub(crate) const KERNEL_CODE: u64 = 0xffff_ffff_8000_0000;
/// The IDT, the GDT at 0x800, and a stack.
pub(crate) const KERNEL_DATA: u64 = KERNEL_CODE + PAGE_SIZE;
const PAGES: [u64; 4] = [USER_CODE, USER_DATA, KERNEL_CODE, KERNEL_DATA];

/// Linux's code selectors: the kernel's, and those for 64-bit and 32-bit programs.
pub(crate) const SELECTORS: [u64; 3] = [0x10, 0x33, 0x23];
/// CS and SS of a 64-bit program.
pub(crate) const USER_SELECTORS: [u16; 2] = [0x33, 0x2b];
pub(crate) const PAGE_FAULT_HANDLER: u64 = KERNEL_CODE + 14 * 16;
/// Where ring 0's stack starts.
pub(crate) const KERNEL_STACK: u64 = KERNEL_DATA + 0xf00;

/// A vCPU in the smallest kernel that has system calls and exception handlers.
pub(crate) fn machine() -> FakeVcpu {
    let mut vcpu = FakeVcpu::new();
    for (page, flags) in PAGES.into_iter().zip([PTE_USER, PTE_USER, 0, 0]) {
        vcpu.map(page, flags | PTE_WRITABLE | PTE_ACCESSED | PTE_DIRTY);
    }
    let table = |base| Table { base, limit: 0x1ff };
    (vcpu.cpu.idt, vcpu.cpu.gdt) = (table(KERNEL_DATA), table(KERNEL_DATA + 0x800));
    for (selector, upper) in SELECTORS.into_iter().zip([0xaf_9b, 0xaf_fb, 0xcf_fb]) {
        let descriptor: u64 = upper << 40 | 0xffff;
        vcpu.poke(
            vcpu.cpu.gdt.base + (selector & !7),
            &descriptor.to_le_bytes(),
        );
    }
    for vector in [3, 6, 13, 14] {
        let offset = u64::from(vector as u8) * 16;
        let gate = 0xffff_ffff_8000_8e00_0010_0000 | u128::from(offset);
        vcpu.poke(KERNEL_DATA + offset, &gate.to_le_bytes());
        // add rsp, 8; iretq
        vcpu.poke(KERNEL_CODE + offset, &[0x48, 0x83, 0xc4, 8, 0x48, 0xcf]);
    }
    // sysretq, then sysretl
    vcpu.poke(KERNEL_CODE, &[0x48, 0x0f, 0x07, 0x0f, 0x07]);
    vcpu.msrs
        .extend([(MSR_LSTAR, KERNEL_CODE), (MSR_CSTAR, KERNEL_CODE + 3)]);
    (vcpu.msrs).extend([
        (MSR_STAR, 0x23_0010 << 32),
        (MSR_FMASK, RFLAGS_IF | RFLAGS_DF),
    ]);
    (vcpu.cpu.rip, vcpu.cpu.selectors) = (KERNEL_CODE, [0x10, 0x18]);
    vcpu.cpu.paging.efer |= EFER_SCE;
    (vcpu.cpu.tss, vcpu.cpu.registers.general[RSP]) = (KERNEL_DATA + 0x700, KERNEL_STACK);
    vcpu.poke(vcpu.cpu.tss + 4, &KERNEL_STACK.to_le_bytes());
    vcpu
}

/// Any number, but most likely an address near the start or the end of a page of [`machine`].
pub(crate) fn pointer(input: &mut Input) -> u64 {
    match input.below(4) {
        0 | 1 => input.choose(&PAGES) + input.below(256),
        2 => input.choose(&PAGES) + PAGE_SIZE - input.below(256),
        _ => input.number(),
    }
}

/// Changes a register, a descriptor table, a page table or any other memory of a [`machine`].
pub(crate) fn disturb(vcpu: &mut FakeVcpu, input: &mut Input) {
    let (value, cpu) = (pointer(input), &mut vcpu.cpu);
    match input.below(12) {
        0..=3 => cpu.registers.general[input.below(16) as usize] = value,
        4 => cpu.registers.rflags = input.word(),
        5 => match input.below(8) {
            0 => cpu.fs_base = value,
            1 => cpu.gs_base = value,
            2 => (cpu.cs_base, cpu.bitness) = (value, input.choose(&[64, 32, 16])),
            3 => cpu.idt.base = value,
            4 => cpu.gdt.base = value,
            5 => (cpu.ldt.base, cpu.ldt.limit) = (value, input.number() as u32),
            6 => cpu.paging.cr4 = value,
            _ => {
                _ = vcpu
                    .msrs
                    .insert(input.choose(&[MSR_LSTAR, MSR_CSTAR]), value)
            }
        },
        6 => {
            let slot = PAGE_SIZE * input.below(16) + input.choose(&[0, 1, 2, 510, 511]) * 8;
            let entry = (input.below(16) << 12 | 7) ^ input.number();
            vcpu.physical().write(slot, &entry.to_le_bytes()).unwrap();
        }
        // These may fault.
        7 | 8 => _ = vcpu.linear().write(pointer(input), &value.to_le_bytes()),
        _ => {
            let len = input.below(32) as usize;
            _ = vcpu.linear().write(value, input.take(len));
        }
    }
}
