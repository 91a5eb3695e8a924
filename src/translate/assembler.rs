// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Writes a copy's instructions, and for each the way back to the program's own state.

use super::code::Code;
use super::history::{Site, stride};
use super::layout::{BUDGETS, CODE, LOG, LOG_HEAD, LOG_TARGETS, SAVED, TARGETS, linear};
use super::marks::{Change, Mark, Reason};
use super::tally::{KINDS, Style, Tallies};
use crate::sample::Recorded;
use crate::spec::x86::{RAX, RCX};

pub(super) const JUMP: &[u8] = &[0xe9];
const UD2: &[u8] = &[0x0f, 0x0b];

/// Appends to a copy. Each method keeps the flags, unless it says otherwise.
pub(super) struct Assembler {
    pub(super) style: Style,
    pub(super) code: Code,
    pub(super) sites: Vec<Site>,
}

impl Assembler {
    pub(super) fn new(style: Style) -> Self {
        Self {
            style,
            code: Code::new(),
            sites: Vec::new(),
        }
    }

    pub(super) fn offset(&self) -> u32 {
        self.code.offset()
    }

    /// The state before the next instruction.
    pub(super) fn state(&self) -> Mark {
        self.code.marks.last
    }

    /// Keeps what `append` adds only if that leaves `spare` bytes in the page.
    pub(super) fn attempt<T>(
        &mut self,
        spare: u32,
        append: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let (bytes, marks, sites) = (
            self.code.bytes.len(),
            self.code.marks.checkpoint(),
            self.sites.len(),
        );
        let result = append(self);
        if !self.code.has_room(spare) {
            self.code.bytes.truncate(bytes);
            self.code.marks.take_back(marks);
            self.sites.truncate(sites);
            return None;
        }
        Some(result)
    }

    /// Appends one instruction, or several that share a mark.
    #[inline]
    pub(super) fn emit<const N: usize>(&mut self, parts: [&[u8]; N]) {
        for part in parts {
            self.code.bytes.extend_from_slice(part);
        }
    }

    #[inline]
    fn change(&mut self, change: Change) {
        self.code.marks.change(self.code.offset(), change);
    }

    /// Starts code in which the vCPU is just as the program would be at `pc`.
    pub(super) fn begin(&mut self, pc: u64) {
        self.code.marks.begin(self.code.offset(), pc);
    }

    /// Starts code that is reached in `state`, which has only an address, registers and events.
    pub(super) fn resume(&mut self, state: Mark) {
        self.begin(state.pc);
        if state.borrowed != 0 {
            self.change(Change::Borrowed(state.borrowed));
        }
        for (number, count) in (0..).zip(state.owed).filter(|(_, count)| *count != 0) {
            self.change(Change::Owed(number, count));
        }
    }

    /// Notes that the program's next instruction is at the address in RAX, which is borrowed.
    pub(super) fn lead_to_rax(&mut self) {
        self.change(Change::InRax(true));
    }

    fn set_reason(&mut self, reason: Reason) {
        self.change(Change::Reason(reason));
    }

    /// Notes that an instruction of `len` bytes, with these `events`, has retired.
    pub(super) fn retire(&mut self, events: Tallies, len: usize) {
        self.change(Change::Retired(len as u8, events));
    }

    /// An instruction on a quadword at `offset`, with one of the first eight registers or an
    /// opcode's extension.
    fn on_memory(&mut self, opcode: u8, register: usize, offset: u32) {
        self.emit([
            &[0x48, opcode, (register as u8) << 3 | 4, 0x25],
            &absolute(offset),
        ]);
    }

    /// Saves `register`, unless that has been done, so that the copy can use it.
    pub(super) fn borrow(&mut self, register: usize) {
        if self.state().borrowed >> register & 1 == 0 {
            self.on_memory(0x89, register, SAVED + 8 * register as u32);
            self.change(Change::Borrowed(self.state().borrowed | 1 << register));
        }
    }

    pub(super) fn give_back(&mut self) {
        let borrowed = self.state().borrowed;
        if borrowed != 0 {
            for register in (0..8).filter(|register| borrowed >> register & 1 != 0) {
                self.on_memory(0x8b, register, SAVED + 8 * register as u32);
            }
            self.change(Change::Borrowed(0));
        }
    }

    pub(super) fn set(&mut self, register: usize, value: u64) {
        let opcode = [0x48 | register as u8 >> 3, 0xb8 | register as u8 & 7];
        self.emit([&opcode, &value.to_le_bytes()]);
    }

    /// Takes `counts` off the budgets. Unless it `may_change_flags`, it borrows RCX.
    pub(super) fn count(&mut self, counts: [i8; KINDS.len()], may_change_flags: bool) {
        for number in self
            .style
            .tallies
            .iter()
            .filter(|number| counts[*number] != 0)
        {
            let (budget, change) = (BUDGETS + 8 * number as u32, -counts[number]);
            if may_change_flags {
                // add qword [budget], change
                self.on_memory(0x83, 0, budget);
                self.emit([&change.to_le_bytes()]);
                if !self.state().flags_lost {
                    self.change(Change::FlagsLost);
                }
            } else {
                // mov rcx, [budget]; lea rcx, [rcx + change]; mov [budget], rcx
                self.borrow(RCX);
                self.on_memory(0x8b, RCX, budget);
                self.emit([&[0x48, 0x8d, 0x49, change as u8]]);
                self.on_memory(0x89, RCX, budget);
            }
            self.change(Change::Owed(number as u8, change));
            if self.style.limited.has(number) {
                self.stop_unless(match may_change_flags {
                    // jns
                    true => &[0x79],
                    // bswap rcx; movzx ecx, cl; jrcxz
                    false => &[0x48, 0x0f, 0xc9, 0x0f, 0xb6, 0xc9, 0xe3],
                });
            }
        }
    }

    /// Stops for a spent budget, unless `code`, which ends in a short branch's opcode, branches.
    fn stop_unless(&mut self, code: &[u8]) {
        self.emit([code, &[UD2.len() as u8]]);
        self.set_reason(Reason::Spent);
        self.emit([UD2]);
        self.set_reason(Reason::Fault);
    }

    /// Stops unless the program has `code` at its next instruction. It borrows RAX and RCX.
    pub(super) fn verify(&mut self, code: &[u8]) {
        let width = 1 << code.len().min(8).ilog2();
        self.set_reason(Reason::Changed);
        self.borrow(RAX);
        self.borrow(RCX);
        for start in (0..code.len()).step_by(width) {
            let (start, mut expected) = (start.min(code.len() - width), [0; 8]);
            expected[..width].copy_from_slice(&code[start..][..width]);
            // mov rax, [address], or the same for a narrower register and then movzx eax
            let (load, widen): (&[u8], &[u8]) = match width {
                8 => (&[0x48, 0xa1], &[]),
                4 => (&[0xa1], &[]),
                2 => (&[0x66, 0xa1], &[0x0f, 0xb7, 0xc0]),
                _ => (&[0xa0], &[0x0f, 0xb6, 0xc0]),
            };
            self.emit([load, &(self.state().pc + start as u64).to_le_bytes(), widen]);
            self.skip_if_rax_is(u64::from_le_bytes(expected), UD2.len());
            self.emit([UD2]);
        }
        self.set_reason(Reason::Fault);
    }

    /// Changes RCX.
    fn skip_if_rax_is(&mut self, value: u64, bytes: usize) {
        self.set(RCX, value.wrapping_neg());
        // lea rcx, [rcx + rax]; jrcxz
        self.emit([&[0x48, 0x8d, 0x0c, 0x01, 0xe3, bytes as u8]]);
    }

    /// What the LBR does about the branch at `site`.
    pub(super) fn records(&self, site: &Site) -> Option<Recorded> {
        self.style.branches?.records(&site.taken(0))
    }

    /// Notes that the branch at `site` has been taken, and logs it if the LBR would. An indirect
    /// one has its target in RAX. It borrows RCX.
    pub(super) fn log(&mut self, site: Site) {
        let (Some(filter), Some(recorded)) = (self.style.branches, self.records(&site)) else {
            return;
        };
        self.sites.push(site);
        let number = self.sites.len() as u32;
        self.change(Change::Unlogged(number));
        self.borrow(RCX);
        // movzx ecx, byte [LOG_HEAD]
        self.emit([&[0x0f, 0xb6, 0x0c, 0x25], &absolute(LOG_HEAD)]);
        // mov dword [LOG + rcx], value; and lea ecx, [rcx + bytes]
        let (store, advance) = (&[0xc7, 0x81], &[0x8d, 0x49]);
        let stride = stride(&filter) as u8;
        if recorded == Recorded::Popped {
            // With movzx ecx, cl in between.
            self.emit([advance, &[stride.wrapping_neg(), 0x0f, 0xb6, 0xc9]]);
            self.emit([store, &absolute(LOG), &[0; 4]]);
        } else {
            if site.reach.is_none() {
                // mov [LOG_TARGETS + rcx], rax
                self.emit([&[0x48, 0x89, 0x81], &absolute(LOG_TARGETS)]);
            }
            self.emit([
                store,
                &absolute(LOG),
                &number.to_le_bytes(),
                advance,
                &[stride],
            ]);
        }
        // mov [LOG_HEAD], cl
        self.emit([&[0x88, 0x0c, 0x25], &absolute(LOG_HEAD)]);
        self.change(Change::Unlogged(0));
    }

    /// Pushes `value`. The stack pointer moves last, so that a stop in between changes nothing.
    pub(super) fn push(&mut self, value: u64) {
        let [low, high] = [value as u32, (value >> 32) as u32].map(u32::to_le_bytes);
        if i32::try_from(value).is_ok() {
            return self.emit([&[0x68], &low]);
        }
        if self.style.watched {
            self.borrow(RCX);
            self.set(RCX, value);
            // push rcx
            return self.emit([&[0x51]]);
        }
        // mov dword [rsp - 8], low; mov dword [rsp - 4], high; lea rsp, [rsp - 8]
        self.emit([
            &[0xc7, 0x44, 0x24, 0xf8],
            &low,
            &[0xc7, 0x44, 0x24, 0xfc],
            &high,
        ]);
        self.emit([&[0x48, 0x8d, 0x64, 0x24, 0xf8]]);
    }

    /// Appends `opcode` and a 32-bit displacement, and returns the offset of that.
    pub(super) fn branch(&mut self, opcode: &[u8]) -> u32 {
        self.emit([opcode, &[0; 4]]);
        self.offset() - 4
    }

    /// Makes the vCPU stop. A jump can take the place of that.
    pub(super) fn stop(&mut self, reason: Reason) {
        self.set_reason(reason);
        self.emit([UD2, &[0; 3]]);
    }

    /// Goes to the first of the [checks](Self::check_target) for the target in RAX, which is borrowed.
    pub(super) fn look_up_target(&mut self) {
        self.borrow(RCX);
        // movzx ecx, ax; mov ecx, [TARGETS + 4 * rcx]; lea rcx, [CODE + rcx]; jmp rcx
        self.emit([&[0x0f, 0xb7, 0xc8, 0x8b, 0x0c, 0x8d], &absolute(TARGETS)]);
        self.emit([&[0x48, 0x8d, 0x89], &absolute(CODE), &[0xff, 0xe1]]);
    }

    /// Starts the code to which [`look_up_target`](Self::look_up_target) leads.
    pub(super) fn start_check(&mut self, pc: u64) {
        self.begin(pc);
        self.change(Change::Borrowed(1 << RAX | 1 << RCX));
        self.lead_to_rax();
    }

    /// Goes on if an indirect branch's target is `pc`, and otherwise to the check at `next`.
    pub(super) fn check_target(&mut self, pc: u64, next: u32) {
        self.start_check(pc);
        self.skip_if_rax_is(pc, 5);
        let field = self.branch(JUMP);
        self.code.link_new(field, next);
        self.change(Change::InRax(false));
        self.give_back();
    }
}

/// The 32-bit address of `offset`, which the processor sign-extends.
fn absolute(offset: u32) -> [u8; 4] {
    (linear(offset) as u32).to_le_bytes()
}
