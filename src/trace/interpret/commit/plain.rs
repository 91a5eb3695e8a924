// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The commonest instructions, in one form that runs with few branches and no call.
//!
//! Most of a kernel's instructions only move, add, compare or mask integers, or branch. Each is
//! a part of the same sequence: find an address, load, compute, store, and go on. That is quicker
//! than an [`Execution`](super::super::execute::Execution), with which tests compare it.

use vm_memory::GuestMemory;

use super::super::alu::{self, Flags, mask};
use super::super::op::{Action, Arithmetic, Op, Operand, Place, Segment};
use super::ram::Ram;
use crate::guest::Cpu;
use crate::sample::Registers;
use crate::spec::x86::RSP;

// The slots after the general registers.
const ZERO: u8 = 16;
const GS_BASE: u8 = 17;
const IMMEDIATE: u8 = 18;
/// A memory operand's value, or else its address.
const MEMORY: u8 = 19;
/// Takes a result that no register gets.
const NOWHERE: u8 = 20;

/// The registers of a run.
pub(super) struct State {
    slots: [u64; 32],
    rflags: u64,
    pub(super) pc: u64,
}

impl State {
    pub(super) fn new(cpu: &Cpu) -> Self {
        let mut state = Self {
            slots: [0; 32],
            rflags: 0,
            pc: cpu.rip,
        };
        state.set_registers(&cpu.registers);
        *state.slot(GS_BASE) = cpu.gs_base;
        state
    }

    #[inline]
    pub(super) fn registers(&self) -> Registers {
        Registers {
            general: std::array::from_fn(|number| self.slots[number]),
            rflags: self.rflags,
        }
    }

    #[inline]
    pub(super) fn set_registers(&mut self, registers: &Registers) {
        self.slots[..16].copy_from_slice(&registers.general);
        self.rflags = registers.rflags;
    }

    #[inline]
    fn slot(&mut self, slot: u8) -> &mut u64 {
        &mut self.slots[usize::from(slot & 31)]
    }
}

/// An instruction that has this form. Registers are slots of a [`State`], and sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Plain {
    displacement: u64,
    immediate: u64,
    /// Where a taken branch leads, unless it `returns`.
    target: u64,
    /// The bits of the second operand, and the one among them that is extended.
    second_bits: u64,
    sign: u64,
    /// The bits of the result, and those of its register that stay.
    bits: u64,
    kept: u64,
    /// Whether it does more than branch.
    moves_data: bool,
    base: u8,
    index: u8,
    scale: u8,
    segment: u8,
    /// The size of the load, and of the store. Zero is none.
    load: u8,
    store: u8,
    first: u8,
    second: u8,
    /// Without one, the result is the second operand.
    arithmetic: Option<Arithmetic>,
    size: u8,
    result: u8,
    stack_change: i8,
    branches: bool,
    condition: Option<u8>,
    returns: bool,
    len: u8,
}

impl Plain {
    /// `None` if `op`, which is at `pc`, has another form.
    pub(super) fn of(op: &Op, pc: u64) -> Option<Self> {
        use Arithmetic::{Add, And, Cmp, Or, Sub, Test, Xor};
        let place = match (op.load, op.store) {
            (load, Place { size: 0, .. }) => load,
            (Place { size: 0, .. }, store) => store,
            (load, store) => (load == store).then_some(load)?,
        };
        let slot = |index: usize| match op.operands[index] {
            Operand::General(part) if part.offset == 0 => Some(part.number),
            Operand::Immediate => Some(IMMEDIATE),
            Operand::Memory => Some(MEMORY),
            _ => None,
        };
        let mut plain = Self {
            displacement: place.displacement,
            immediate: op.immediate,
            target: op.immediate,
            second_bits: match op.operands[1] {
                Operand::General(part) => mask(part.size),
                _ => mask(op.size),
            },
            sign: 0,
            bits: mask(op.size),
            // A doubleword clears the upper half of its register.
            kept: if op.size < 4 { !mask(op.size) } else { 0 },
            moves_data: !matches!(op.action, Action::Nop | Action::Jump | Action::JumpIf(_)),
            base: place.base.unwrap_or(ZERO),
            index: place.index.unwrap_or(ZERO),
            scale: place.scale,
            segment: match place.segment {
                Segment::Flat if !place.narrow => ZERO,
                Segment::Gs if !place.narrow => GS_BASE,
                _ => return None,
            },
            load: op.load.size,
            store: op.store.size,
            first: ZERO,
            second: ZERO,
            arithmetic: None,
            size: op.size,
            result: NOWHERE,
            stack_change: 0,
            branches: op.kind.is_some(),
            condition: None,
            returns: false,
            len: op.len,
        };
        let is_direct = op.operands[0] == Operand::Immediate && is_kernel(op.immediate);
        let is_register = matches!(op.operands[0], Operand::General(part) if part.size == 8);
        match op.action {
            Action::Nop => {}
            Action::Move | Action::Lea => {
                (plain.result, plain.second) = (slot(0)?, slot(1)?);
            }
            Action::SignExtend(from) => {
                (plain.result, plain.second) = (slot(0)?, slot(1)?);
                plain.sign = 1 << (8 * from - 1);
            }
            Action::Arithmetic(how @ (Add | Sub | Cmp | And | Or | Xor | Test)) => {
                (plain.first, plain.second, plain.arithmetic) = (slot(0)?, slot(1)?, Some(how));
                if !matches!(how, Cmp | Test) {
                    plain.result = plain.first;
                }
            }
            Action::Push if is_register => (plain.second, plain.stack_change) = (slot(0)?, -8),
            Action::Pop if is_register => {
                (plain.result, plain.second, plain.stack_change) = (slot(0)?, MEMORY, 8);
            }
            Action::Jump if is_direct => {}
            Action::JumpIf(condition) if is_direct => plain.condition = Some(condition),
            Action::Call if is_direct => {
                plain.immediate = pc.wrapping_add(op.len.into());
                (plain.second, plain.stack_change) = (IMMEDIATE, -8);
            }
            Action::Return if op.immediate == 0 => {
                (plain.second, plain.stack_change, plain.returns) = (MEMORY, 8, true);
            }
            _ => return None,
        }
        Some(plain)
    }

    /// Returns whether a branch was taken. `None` stops before the instruction, and changes nothing.
    #[inline(always)]
    pub(super) fn run<M: GuestMemory>(&self, state: &mut State, ram: &mut Ram<M>) -> Option<bool> {
        let result = match self.moves_data {
            true => self.move_data(state, ram)?,
            false => 0,
        };
        let holds = |condition| alu::condition(condition, state.rflags).1;
        let taken = self.branches && self.condition.is_none_or(holds);
        state.pc = match taken {
            true if self.returns => result,
            true => self.target,
            false => state.pc.wrapping_add(self.len.into()),
        };
        Some(taken)
    }

    #[inline(always)]
    fn move_data<M: GuestMemory>(&self, state: &mut State, ram: &mut Ram<M>) -> Option<u64> {
        let address = (state.slot(self.index).wrapping_mul(self.scale.into()))
            .wrapping_add(*state.slot(self.base))
            .wrapping_add(*state.slot(self.segment))
            .wrapping_add(self.displacement);
        *state.slot(IMMEDIATE) = self.immediate;
        *state.slot(MEMORY) = match self.load {
            0 => address,
            size => ram.read(address, size)?,
        };
        let second =
            (*state.slot(self.second) & self.second_bits ^ self.sign).wrapping_sub(self.sign);
        let (mut result, mut rflags) = (second, state.rflags);
        if let Some(how) = self.arithmetic {
            let flags;
            (result, flags) = compute(how, *state.slot(self.first) & self.bits, second, self.size);
            rflags = flags.applied_to(rflags);
        }
        if self.store != 0 {
            ram.write(address, self.store, result)?;
        }
        if self.returns && !is_kernel(result) {
            return None;
        }
        state.rflags = rflags;
        state.slots[RSP] = state.slots[RSP].wrapping_add_signed(self.stack_change.into());
        let register = state.slot(self.result);
        *register = *register & self.kept | result & self.bits;
        Some(result)
    }
}

/// Whether `address` is in the upper half, and canonical in every paging mode.
#[inline]
fn is_kernel(address: u64) -> bool {
    address.cast_signed() >> 47 == -1
}

/// It has no `match`, whose jump table would cost an emulated host as much as all the rest.
#[inline(always)]
fn compute(how: Arithmetic, a: u64, b: u64, size: u8) -> (u64, Flags) {
    use Arithmetic::{Add, And, Cmp, Or, Sub, Test, Xor};
    let is =
        |set: &[Arithmetic]| set.iter().fold(0, |all, one| all | 1 << *one as u8) >> how as u8 & 1;
    if is(&[Sub, Cmp]) != 0 {
        alu::subtract(a, b, false, size)
    } else if is(&[Add]) != 0 {
        alu::add(a, b, false, size)
    } else {
        alu::logic(
            (a & b) * is(&[And, Test, Or]) + (a ^ b) * is(&[Xor, Or]),
            size,
        )
    }
}
