// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A decoded instruction, in the form that is quick to interpret.

use super::alu::{Bits, Shift};
use super::known::{Known, Part};
use crate::sample::BranchKind;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Segment {
    #[default]
    Flat,
    Fs,
    Gs,
}

/// A memory operand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) displacement: u64,
    pub(super) base: Option<u8>,
    pub(super) index: Option<u8>,
    pub(super) scale: u8,
    /// Whether the address has 32 bits.
    pub(super) narrow: bool,
    pub(super) segment: Segment,
    /// The bytes accessed. With none, the address is at most calculated, as by LEA.
    pub(super) size: u8,
}

impl Place {
    /// The address within the segment.
    #[inline]
    pub(super) fn offset(&self, known: &Known) -> Option<u64> {
        let mut offset = self.displacement;
        if let Some(base) = self.base {
            offset = offset.wrapping_add(known.full(base.into())?);
        }
        if let Some(index) = self.index {
            offset = offset.wrapping_add(known.full(index.into())?.wrapping_mul(self.scale.into()));
        }
        Some(if self.narrow {
            offset & 0xffff_ffff
        } else {
            offset
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Operand {
    #[default]
    None,
    General(Part),
    /// An XMM or YMM register below 16.
    Vector(u8),
    Immediate,
    /// [`Op::load`] when read, [`Op::store`] when written.
    Memory,
}

/// The instructions that combine their first two operands and set all status flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arithmetic {
    Add,
    Adc,
    Sub,
    Sbb,
    Cmp,
    And,
    Or,
    Xor,
    Test,
    Inc,
    Dec,
    Neg,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BitTest {
    Keep,
    Set,
    Reset,
    Complement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Text {
    Movs,
    Stos,
    Lods,
    Cmps,
    Scas,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Repeat {
    Once,
    /// REP, or REPE.
    WhileEqual,
    WhileUnequal,
}

/// What is done to each pair of elements. Minimum and maximum are unsigned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lanes {
    And,
    AndNot,
    Or,
    Xor,
    Add,
    Subtract,
    Minimum,
    Maximum,
    Equal,
    Greater,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shuffle {
    Broadcast(u8),
    /// The low halves of both sources.
    Interleave(u8),
    Doublewords,
    LowWords,
    Bytes,
    Left,
    Right,
    Align,
    /// Replaces the low quadword.
    Low,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Double {
    Add,
    Subtract,
    Multiply,
}

/// What a vector instruction does. The numbers are sizes in bytes, of an element or a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Simd {
    Move(u8),
    Lanes(Lanes, u8),
    Shuffle(Shuffle),
    Signs(u8),
    ZeroUpper,
    CompareStrings,
    CompareDoubles,
    Double(Double),
    FromInteger(u8),
    ToInteger,
}

/// What an instruction does. A condition is the low four bits of a Jcc opcode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Action {
    #[default]
    Stop,
    /// Makes what it writes unknown: a bit for each register, and the flags as in RFLAGS.
    Opaque {
        general: u16,
        vectors: u16,
        flags: u16,
    },
    Nop,
    Move,
    /// From this many bytes.
    SignExtend(u8),
    /// CWD, CDQ and CQO.
    SignFill,
    Lea,
    Exchange,
    SwapBytes,
    Not,
    Arithmetic(Arithmetic),
    Shift(Shift),
    /// BMI2's shifts, which have a destination of their own and keep the flags.
    ShiftInto(Shift),
    /// SHLD and SHRD, of at least four bytes.
    ShiftDouble(Shift),
    /// CMPXCHG on memory, without LOCK.
    CompareExchange,
    Bits(Bits),
    BitTest(BitTest),
    /// IMUL with two or three operands.
    Multiply,
    MultiplyWide {
        signed: bool,
    },
    Divide {
        signed: bool,
    },
    SetIf(u8),
    MoveIf(u8),
    SetFlag(u16, bool),
    Push,
    Pop,
    Leave,
    Jump,
    JumpIf(u8),
    JumpIfRcxZero,
    Loop,
    Call,
    Return,
    Text(Text, Repeat),
    /// With VEX, the rest of the destination register is cleared.
    Simd {
        simd: Simd,
        vex: bool,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Op {
    pub(super) action: Action,
    pub(super) operands: [Operand; 3],
    /// Sign-extended. Also the target of a direct branch.
    pub(super) immediate: u64,
    pub(super) load: Place,
    pub(super) store: Place,
    /// The first operand's size in bytes.
    pub(super) size: u8,
    pub(super) len: u8,
    pub(super) kind: Option<BranchKind>,
    /// Whether it faults unless its memory operand is aligned to its size.
    pub(super) aligned: bool,
    /// Whether CR0 can make it fault.
    pub(super) uses_fpu: bool,
}

/// The next instruction is one for the vCPU itself.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Stop;
