// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Integer arithmetic and its flags (Intel SDM, volume 2). Sizes are in bytes, and operands come
//! zero-extended.

use crate::spec::x86::{RFLAGS_AF, RFLAGS_CF, RFLAGS_OF, RFLAGS_PF, RFLAGS_SF, RFLAGS_ZF};

pub(super) use crate::spec::x86::RFLAGS_STATUS as STATUS;

/// What an instruction does to the flags.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flags {
    pub(super) written: u64,
    /// The written flags whose value is known.
    pub(super) defined: u64,
    pub(super) values: u64,
}

impl Flags {
    pub(super) const KEPT: Self = Self::unknown(0);

    pub(super) const fn unknown(written: u64) -> Self {
        Self {
            written,
            defined: 0,
            values: 0,
        }
    }

    /// Writes all status flags, and defines some.
    #[inline]
    pub(super) fn status(defined: u64, values: u64) -> Self {
        Self {
            written: STATUS,
            defined,
            values,
        }
    }

    /// `rflags` after the instruction, with zero for an undefined flag.
    #[inline]
    pub(crate) fn applied_to(self, rflags: u64) -> u64 {
        rflags & !self.written | self.values & self.defined
    }

    /// Leaves the flags outside `written` alone.
    #[inline]
    pub(super) fn only(self, written: u64) -> Self {
        Self {
            written,
            defined: self.defined & written,
            ..self
        }
    }
}

/// The flags that a condition reads, and whether it holds. `code` is the low four bits of a Jcc opcode.
#[inline]
pub(crate) fn condition(code: u8, rflags: u64) -> (u64, bool) {
    const LESS: u64 = RFLAGS_SF | RFLAGS_OF;
    const READS: [u64; 8] = [
        RFLAGS_OF,
        RFLAGS_CF,
        RFLAGS_ZF,
        RFLAGS_CF | RFLAGS_ZF,
        RFLAGS_SF,
        RFLAGS_PF,
        LESS,
        LESS | RFLAGS_ZF,
    ];
    let reads = READS[usize::from(code >> 1 & 7)];
    let mut set = rflags & reads;
    if set & LESS == LESS {
        set &= !LESS;
    }
    (reads, (set != 0) != (code & 1 != 0))
}

#[inline]
pub(crate) fn mask(size: u8) -> u64 {
    u64::MAX.wrapping_shr(64u32.wrapping_sub(u32::from(size) * 8))
}

#[inline]
pub(super) fn signed(value: u64, size: u8) -> i64 {
    let unused = 64u32.wrapping_sub(u32::from(size) * 8);
    value
        .cast_signed()
        .wrapping_shl(unused)
        .wrapping_shr(unused)
}

#[inline]
pub(super) fn flag(flag: u64, set: bool) -> u64 {
    if set { flag } else { 0 }
}

#[inline]
fn negative(value: u64, size: u8) -> bool {
    signed(value, size) < 0
}

/// SF, ZF and PF.
#[inline]
fn describe(result: u64, size: u8) -> u64 {
    let even = 0x9669 >> ((result ^ result >> 4) & 15) & 1 != 0;
    flag(RFLAGS_SF, negative(result, size))
        | flag(RFLAGS_ZF, result & mask(size) == 0)
        | flag(RFLAGS_PF, even)
}

/// `carries` has a bit for each position that carries or borrows from the next.
#[inline]
fn carried(result: u64, carries: u64, size: u8) -> (u64, Flags) {
    let values = describe(result, size)
        | flag(RFLAGS_CF, negative(carries, size))
        | flag(RFLAGS_OF, negative(carries ^ carries << 1, size))
        | carries << 1 & RFLAGS_AF;
    (result, Flags::status(STATUS, values))
}

#[inline]
pub(crate) fn add(a: u64, b: u64, carry: bool, size: u8) -> (u64, Flags) {
    let result = a.wrapping_add(b).wrapping_add(carry.into());
    carried(result, a & b | (a | b) & !result, size)
}

#[inline]
pub(crate) fn subtract(a: u64, b: u64, borrow: bool, size: u8) -> (u64, Flags) {
    let result = a.wrapping_sub(b).wrapping_sub(borrow.into());
    carried(result, !a & b | (!a | b) & result, size)
}

#[inline]
pub(crate) fn logic(result: u64, size: u8) -> (u64, Flags) {
    let flags = Flags::status(STATUS & !RFLAGS_AF, describe(result, size));
    (result, flags)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shift {
    Left,
    Right,
    Arithmetic,
    RotateLeft,
    RotateRight,
}

pub(super) fn shift(how: Shift, a: u64, count: u64, size: u8) -> (u64, Flags) {
    let bits = u32::from(size) * 8;
    let count = count as u32 & if size == 8 { 63 } else { 31 };
    if count == 0 {
        return (a, Flags::KEPT);
    }
    let rotate = |left: u32| a << (left & (bits - 1)) | a >> (left.wrapping_neg() & (bits - 1));
    let (result, carry) = match how {
        Shift::Left => (a << count, negative(a << (count - 1), size)),
        Shift::Right => (a >> count, a >> (count - 1) & 1 != 0),
        Shift::Arithmetic => {
            let nearly = signed(a, size) >> (count - 1);
            ((nearly >> 1).cast_unsigned(), nearly & 1 != 0)
        }
        Shift::RotateLeft => (rotate(count), rotate(count) & 1 != 0),
        Shift::RotateRight => {
            let result = rotate(count.wrapping_neg());
            (result, negative(result, size))
        }
    };
    let values = describe(result, size)
        | flag(RFLAGS_CF, carry)
        | flag(RFLAGS_OF, negative(a ^ result, size));
    let undefined = RFLAGS_AF | flag(RFLAGS_OF, count != 1) | flag(RFLAGS_CF, count >= bits);
    let flags = Flags::status(STATUS & !undefined, values);
    match how {
        Shift::RotateLeft | Shift::RotateRight => (result, flags.only(RFLAGS_CF | RFLAGS_OF)),
        _ => (result, flags),
    }
}

/// Shifts `a` left or right, and fills it with the bits of `b`.
pub(super) fn shift_double(how: Shift, a: u64, b: u64, count: u64, size: u8) -> (u64, Flags) {
    let bits = u64::from(size) * 8;
    let (count, (shifted, flags)) = (count % bits, shift(how, a, count, size));
    let result = match how {
        _ if count == 0 => return (a, Flags::KEPT),
        Shift::Left => shifted | b >> (bits - count),
        _ => shifted | b << (bits - count),
    };
    let values = flags.values & RFLAGS_CF
        | describe(result, size)
        | flag(RFLAGS_OF, negative(a ^ result, size));
    (result, Flags { values, ..flags })
}

/// The low and high halves of a product.
pub(super) fn multiply(a: u64, b: u64, is_signed: bool, size: u8) -> (u64, u64, Flags) {
    let widen = |value: u64| match is_signed {
        true => i128::from(signed(value, size)).cast_unsigned(),
        false => u128::from(value & mask(size)),
    };
    let product = widen(a).wrapping_mul(widen(b));
    let overflow = RFLAGS_CF | RFLAGS_OF;
    let flags = Flags::status(overflow, flag(overflow, widen(product as u64) != product));
    (product as u64, (product >> (size * 8)) as u64, flags)
}

/// The quotient and remainder, or `None` for a divide error.
pub(super) fn divide(
    (high, low): (u64, u64),
    divisor: u64,
    is_signed: bool,
    size: u8,
) -> Option<(u64, u64)> {
    if is_signed {
        let dividend = i128::from(signed(high, size)) << (size * 8) | i128::from(low);
        let divisor = i128::from(signed(divisor, size));
        let quotient = dividend.checked_div(divisor)?;
        (i128::from(signed(quotient as u64, size)) == quotient)
            .then(|| (quotient as u64, (dividend - quotient * divisor) as u64))
    } else {
        let dividend = u128::from(high) << (size * 8) | u128::from(low);
        let quotient = dividend.checked_div(divisor.into())? as u64;
        (high < divisor).then(|| (quotient, (dividend % u128::from(divisor)) as u64))
    }
}

/// The instructions that count, find or mask bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bits {
    Bsf,
    Bsr,
    Tzcnt,
    Lzcnt,
    Popcnt,
    Blsi,
    Blsmsk,
    Blsr,
    Andn,
    Bzhi,
}

/// `b` is for the instructions with two sources. `None` if the result is undefined.
pub(super) fn bits(how: Bits, a: u64, b: u64, size: u8) -> (Option<u64>, Flags) {
    let width = u32::from(size) * 8;
    let found = |index: u32| {
        let flags = Flags::status(RFLAGS_ZF, flag(RFLAGS_ZF, a == 0));
        ((a != 0).then_some(index.into()), flags)
    };
    let with = |defined: u64, result: u64, carry: bool| {
        let values = describe(result, size) | flag(RFLAGS_CF, carry);
        (Some(result), Flags::status(defined, values))
    };
    let counted = |count: u32| with(RFLAGS_CF | RFLAGS_ZF, count.into(), a == 0);
    let masked = |result, carry| with(STATUS & !(RFLAGS_AF | RFLAGS_PF), result, carry);
    match how {
        Bits::Bsf => found(a.trailing_zeros()),
        Bits::Bsr => found(a.leading_zeros() ^ 63),
        Bits::Tzcnt => counted(a.trailing_zeros().min(width)),
        Bits::Lzcnt => counted(a.leading_zeros() + width - 64),
        Bits::Popcnt => (
            Some(a.count_ones().into()),
            Flags::status(STATUS, flag(RFLAGS_ZF, a == 0)),
        ),
        Bits::Blsi => masked(a & a.wrapping_neg(), a != 0),
        Bits::Blsmsk => masked(a ^ a.wrapping_sub(1), a == 0),
        Bits::Blsr => masked(a & a.wrapping_sub(1), a == 0),
        Bits::Andn => masked(!a & b, false),
        Bits::Bzhi if b & 0xff >= width.into() => masked(a, true),
        Bits::Bzhi => masked(a & !(u64::MAX << (b & 0xff)), false),
    }
}
