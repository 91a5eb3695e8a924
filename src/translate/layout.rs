// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Where a copy's parts lie, and the system tables on which the vCPU runs it.
//!
//! The vCPU sees the program's own lower half of the address space, and in the upper half only this.
//! Every exception leads to one address, on which there is a breakpoint. An IRET leads back.

use zerocopy::IntoBytes;

use super::memory::{Part, SPACE_SIZE};
use crate::guest::{Cpu, Descriptor, Detour, Physical, Table};
use crate::sample::{Registers, Ring};
use crate::spec::x86::{
    CR4_LA57, LARGE_PAGE, PAGE_SIZE, PTE_ACCESSED, PTE_ADDRESS, PTE_DIRTY, PTE_LARGE, PTE_PRESENT,
    PTE_USER, PTE_WRITABLE, RFLAGS_IF, RFLAGS_RF, RSP, VECTOR_PF,
};

/// The linear address of offset 0. Any instruction reaches the top 2 GiB without a register.
pub(super) const BASE: u64 = 0xffff_ffff_c000_0000;

const PAGE: u32 = PAGE_SIZE as u32;

// The page tables, which are not mapped themselves.
const ROOT: u32 = 0;
const FOURTH_LEVEL: u32 = PAGE;
const THIRD_LEVEL: u32 = 2 * PAGE;
const SECOND_LEVEL: u32 = 3 * PAGE;
const FIRST_LEVEL: u32 = 4 * PAGE;

// Ring 0's pages.
const IDT: u32 = 5 * PAGE;
const GDT: u32 = IDT + 0x400;
const TSS: u32 = IDT + 0x800;
pub(super) const HANDLER: u32 = 6 * PAGE;
/// The IRET to [`FRAME`] in place of the kernel's own return, and the one after an exception.
pub(super) const ENTER: u32 = HANDLER + 16;
pub(super) const RESUME: u32 = HANDLER + 32;
const STACK: u32 = 7 * PAGE;
/// What an exception pushes, without its error code.
pub(super) const FRAME: u32 = STACK + PAGE - FRAME_SIZE;
/// The same for a page fault, which has its own stack so that it can be told from the others.
pub(super) const PAGE_FAULT_FRAME: u32 = FRAME - PAGE / 2;

// Ring 3's pages. It can write only to the first.
/// A quadword for each of the first eight general registers, while the copy borrows that.
pub(super) const SAVED: u32 = 8 * PAGE;
/// A quadword for each kind of event.
pub(super) const BUDGETS: u32 = SAVED + 8 * 8;
/// The parts of the log of branches.
pub(super) const LOG_HEAD: u32 = SAVED + 248;
pub(super) const LOG: u32 = SAVED + 256;
pub(super) const LOG_TARGETS: u32 = SAVED + 512;
/// For the low 16 bits of an indirect branch's target, a doubleword: an offset from [`CODE`].
pub(super) const TARGETS: u32 = 64 * PAGE;
pub(super) const CODE: u32 = LARGE_PAGE as u32;

const EXCEPTIONS: usize = 32;
const FRAME_SIZE: u32 = 40;
const KERNEL_CODE_SELECTOR: u64 = 8;
const USER_SELECTORS: [u64; 2] = [16 | 3, 24 | 3];
const TSS_LIMIT: u32 = 103;
const TSS_FIRST_STACK: u32 = 36;
const TSS_PORT_MAP: u32 = 102;

const MAPPED: u64 = PTE_PRESENT | PTE_ACCESSED;
const LINK: u64 = MAPPED | PTE_WRITABLE | PTE_USER;

pub(super) const fn linear(offset: u32) -> u64 {
    BASE + offset as u64
}

/// Writes all that never changes into a `part` that is zero.
pub(super) fn build(part: Part) {
    let point = |table: u32, index: u32, target: u32, flags: u64| {
        part.write(
            table + 8 * index,
            ((part.address + u64::from(target)) | flags).as_bytes(),
        );
    };
    point(FOURTH_LEVEL, 511, THIRD_LEVEL, LINK);
    point(THIRD_LEVEL, 511, SECOND_LEVEL, LINK);
    point(SECOND_LEVEL, 0, FIRST_LEVEL, LINK);
    for offset in (CODE..SPACE_SIZE as u32).step_by(LARGE_PAGE as usize) {
        point(
            SECOND_LEVEL,
            offset / CODE,
            offset,
            MAPPED | PTE_USER | PTE_LARGE,
        );
    }
    let written = PTE_WRITABLE | PTE_DIRTY;
    let targets = (TARGETS..TARGETS + (4 << 16)).step_by(PAGE as usize);
    let pages = [
        (IDT, 0),
        (HANDLER, 0),
        (STACK, written),
        (SAVED, PTE_USER | written),
    ];
    for (offset, flags) in targets.map(|offset| (offset, PTE_USER)).chain(pages) {
        point(FIRST_LEVEL, offset / PAGE, offset, MAPPED | flags);
    }

    // Interrupt gates that switch to a stack of the TSS's, even from ring 0.
    let handler = linear(HANDLER);
    let low = handler >> 16 << 48 | 0x8e00 << 32 | KERNEL_CODE_SELECTOR << 16 | handler & 0xffff;
    let mut gates = [[low | 1 << 32, handler >> 32]; EXCEPTIONS];
    gates[usize::from(VECTOR_PF)][0] = low | 2 << 32;
    part.write(IDT, gates.as_bytes());
    let stacks = [FRAME, PAGE_FAULT_FRAME].map(|frame| linear(frame + FRAME_SIZE));
    part.write(TSS + TSS_FIRST_STACK, stacks.as_bytes());
    let ([kernel, _], [code, stack]) =
        (Descriptor::flat(Ring::Kernel), Descriptor::flat(Ring::User));
    part.write(GDT, [0, kernel.0, code.0, stack.0].as_bytes());
    // The map of ports that ring 3 may use lies past the limit, so there is none.
    part.write(TSS + TSS_PORT_MAP, u16::MAX.as_bytes());
    // 1: jmp 1b
    part.write(HANDLER, &[0xeb, 0xfe]);
    for offset in [ENTER, RESUME] {
        // endbr64; iretq
        part.write(offset, &[0xf3, 0x0f, 0x1e, 0xfa, 0x48, 0xcf]);
    }
}

/// Makes the IRET at [`ENTER`] or [`RESUME`] lead to `offset`, and returns the stack pointer for it.
pub(super) fn set_frame(part: Part, offset: u32, registers: &Registers) -> u64 {
    let ([code, stack], flags) = (USER_SELECTORS, registers.rflags & !(RFLAGS_IF | RFLAGS_RF));
    part.write(
        FRAME,
        [linear(offset), code, flags, registers.general[RSP], stack].as_bytes(),
    );
    linear(FRAME)
}

/// Repeats the lower half of the guest's top-level page table, and returns the way to `offset` for a
/// `program` that `cpu` is in, or is about to return to.
pub(super) fn detour(
    part: Part,
    offset: u32,
    (cpu, program): (&Cpu, &Cpu),
    guest: &dyn Physical,
) -> Option<Detour> {
    let paging = cpu.paging;
    let mut lower_half = [0; PAGE as usize / 2];
    guest.read(paging.cr3 & PTE_ADDRESS, &mut lower_half).ok()?;
    part.write(ROOT, &lower_half);
    let next = match paging.cr4 & CR4_LA57 {
        0 => THIRD_LEVEL,
        _ => FOURTH_LEVEL,
    };
    part.write(
        ROOT + 8 * 511,
        ((part.address + u64::from(next)) | LINK).as_bytes(),
    );
    let table = |offset, limit| Table {
        base: linear(offset),
        limit,
    };
    let (rip, rsp) = match cpu.ring {
        Ring::User => (linear(offset), cpu.registers.general[RSP]),
        Ring::Kernel => (linear(ENTER), set_frame(part, offset, &program.registers)),
    };
    Some(Detour {
        rip,
        rsp,
        cr3: (part.address + u64::from(ROOT)) | (paging.cr3 % PAGE_SIZE),
        idt: table(IDT, 16 * EXCEPTIONS as u32 - 1),
        gdt: table(GDT, 31),
        tss: table(TSS, TSS_LIMIT),
        handler: linear(HANDLER),
    })
}
