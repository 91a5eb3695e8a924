// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Writes a copy's instructions, and for each the way back to the program's own state.

use super::layout::{CODE, SAVED, TARGETS, TOTALS, linear};
use super::tally::{KINDS, Tallies};
use crate::spec::x86::{RAX, RCX};

/// Why the copy would stop at a place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Reason {
    /// An instruction of the program's has faulted.
    #[default]
    Fault,
    /// The next instruction is not one for a copy.
    Unusual,
    /// The next block has no copy yet.
    Missing,
    /// The same for the target of an indirect branch, which is in RAX.
    Indirect,
}

/// How the vCPU's state at a place in the copy differs from the program's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mark {
    /// The mark holds from this offset up to the next mark's.
    pub(super) offset: u32,
    /// The program's next instruction.
    pub(super) pc: u64,
    /// The registers whose values are at [`SAVED`], with a bit for each.
    pub(super) borrowed: u16,
    /// What has to be added to each total. A block adds all its events at once.
    pub(super) owed: [i8; KINDS.len()],
    pub(super) reason: Reason,
}

/// Appends to a copy. Each method keeps the flags, unless it says otherwise.
pub(super) struct Assembler<'a> {
    /// The offset of `bytes`.
    start: u32,
    pub(super) bytes: Vec<u8>,
    marks: &'a mut Vec<Mark>,
    /// The state before the next instruction.
    pub(super) state: Mark,
}

impl<'a> Assembler<'a> {
    pub(super) fn new(start: u32, marks: &'a mut Vec<Mark>) -> Self {
        Self {
            start,
            bytes: Vec::with_capacity(4096),
            marks,
            state: Mark::default(),
        }
    }

    pub(super) fn offset(&self) -> u32 {
        self.start + self.bytes.len() as u32
    }

    /// Appends one instruction.
    pub(super) fn emit(&mut self, parts: &[&[u8]]) {
        let state = self.state;
        if self
            .marks
            .last()
            .is_none_or(|last| Mark { offset: 0, ..*last } != state)
        {
            let offset = self.offset();
            self.marks.push(Mark { offset, ..state });
        }
        parts
            .iter()
            .for_each(|part| self.bytes.extend_from_slice(part));
    }

    /// An instruction on a quadword at `offset`, with `register` or an opcode's extension.
    fn on_memory(&mut self, opcode: u8, register: usize, offset: u32, immediate: &[u8]) {
        let (rex, modrm) = (
            0x48 | (register as u8 >> 3) << 2,
            (register as u8 & 7) << 3 | 4,
        );
        self.emit(&[&[rex, opcode, modrm, 0x25], &absolute(offset), immediate]);
    }

    /// Saves `register`, so that the copy can use it.
    pub(super) fn borrow(&mut self, register: usize) {
        self.on_memory(0x89, register, SAVED + 8 * register as u32, &[]);
        self.state.borrowed |= 1 << register;
    }

    pub(super) fn give_back(&mut self, register: usize) {
        self.on_memory(0x8b, register, SAVED + 8 * register as u32, &[]);
        self.state.borrowed &= !(1 << register);
    }

    pub(super) fn set(&mut self, register: usize, value: u64) {
        let opcode = [0x48 | register as u8 >> 3, 0xb8 | register as u8 & 7];
        self.emit(&[&opcode, &value.to_le_bytes()]);
    }

    /// Notes that an instruction with these `events` has retired, and has led to `pc`.
    pub(super) fn retire(&mut self, events: Tallies, pc: u64) {
        events
            .iter()
            .for_each(|number| self.state.owed[number] += 1);
        self.state.pc = pc;
    }

    /// Adds `counts` to the totals. That takes fewer instructions if it `may_change_flags`.
    pub(super) fn count(&mut self, counts: &[i8; KINDS.len()], may_change_flags: bool) {
        for (number, count) in counts.iter().enumerate().filter(|(_, count)| **count != 0) {
            let (total, immediate) = (TOTALS + 8 * number as u32, count.to_le_bytes());
            if may_change_flags {
                // add qword [total], count
                self.on_memory(0x83, 0, total, &immediate);
            } else {
                if self.state.borrowed == 0 {
                    self.borrow(RAX);
                }
                // mov rax, [total]; lea rax, [rax + count]; mov [total], rax
                self.on_memory(0x8b, RAX, total, &[]);
                self.emit(&[&[0x48, 0x8d, 0x40], &immediate]);
                self.on_memory(0x89, RAX, total, &[]);
            }
            self.state.owed[number] -= count;
        }
        if self.state.borrowed != 0 {
            self.give_back(RAX);
        }
    }

    /// Pushes `value`. The stack pointer moves last, so that a stop in between changes nothing.
    pub(super) fn push(&mut self, value: u64) {
        let [low, high] = [value as u32, (value >> 32) as u32].map(u32::to_le_bytes);
        if i32::try_from(value).is_ok() {
            // mov qword [rsp - 8], value
            self.emit(&[&[0x48, 0xc7, 0x44, 0x24, 0xf8], &low]);
        } else {
            // mov dword [rsp - 8], low; mov dword [rsp - 4], high
            self.emit(&[&[0xc7, 0x44, 0x24, 0xf8], &low]);
            self.emit(&[&[0xc7, 0x44, 0x24, 0xfc], &high]);
        }
        self.move_stack(-8);
    }

    pub(super) fn move_stack(&mut self, bytes: i32) {
        // lea rsp, [rsp + bytes]
        self.emit(&[&[0x48, 0x8d, 0xa4, 0x24], &bytes.to_le_bytes()]);
    }

    /// Appends a branch with this `opcode` and a 32-bit displacement, and returns the offset of that.
    pub(super) fn branch(&mut self, opcode: &[u8]) -> u32 {
        self.emit(&[opcode, &[0; 4]]);
        self.offset() - 4
    }

    /// Makes the vCPU stop.
    pub(super) fn stop(&mut self, reason: Reason) {
        self.state.reason = reason;
        // ud2
        self.emit(&[&[0x0f, 0x0b]]);
    }

    /// Goes to the first of the [checks](Self::check_target) for the target in RAX, which is borrowed.
    pub(super) fn look_up_target(&mut self) {
        (self.state.pc, self.state.reason) = (0, Reason::Indirect);
        self.borrow(RCX);
        // movzx ecx, ax; mov ecx, [TARGETS + 4 * rcx]; lea rcx, [CODE + rcx]; jmp rcx
        self.emit(&[&[0x0f, 0xb7, 0xc8]]);
        self.emit(&[&[0x8b, 0x0c, 0x8d], &absolute(TARGETS)]);
        self.emit(&[&[0x48, 0x8d, 0x89], &absolute(CODE)]);
        self.emit(&[&[0xff, 0xe1]]);
    }

    /// Starts the code to which [`look_up_target`](Self::look_up_target) leads.
    pub(super) fn start_check(&mut self) {
        self.state = Mark {
            borrowed: 1 << RAX | 1 << RCX,
            reason: Reason::Indirect,
            ..Mark::default()
        };
    }

    /// Goes on if an indirect branch's target is `pc`, and otherwise to the check at `next`.
    pub(super) fn check_target(&mut self, pc: u64, next: u32) {
        self.start_check();
        self.set(RCX, pc.wrapping_neg());
        // lea rcx, [rcx + rax]; jrcxz 1f; jmp next; 1:
        self.emit(&[&[0x48, 0x8d, 0x0c, 0x01]]);
        self.emit(&[&[0xe3, 5]]);
        self.emit(&[&[0xe9], &displacement(self.offset() + 1, next)]);
        (self.state.pc, self.state.reason) = (pc, Reason::Fault);
        self.give_back(RCX);
        self.give_back(RAX);
    }
}

/// The 32-bit address of `offset`, which the processor sign-extends.
fn absolute(offset: u32) -> [u8; 4] {
    (linear(offset) as u32).to_le_bytes()
}

/// The displacement at offset `field` that leads to offset `target`.
pub(super) fn displacement(field: u32, target: u32) -> [u8; 4] {
    target.wrapping_sub(field + 4).to_le_bytes()
}
