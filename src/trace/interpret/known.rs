// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The general registers and flags, as far as the interpreter knows them.

use super::alu::{self, Flags, STATUS, mask};
use crate::sample::Registers;
use crate::spec::x86::RFLAGS_DF;
use crate::trace::fingerprint::Fingerprint;

/// What a forecast says of the registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Known {
    general: [u64; 16],
    /// For each register, a bit for each byte that is unknown.
    unknown: [u8; 16],
    flags: u64,
    known_flags: u64,
}

/// Part of a general register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) number: u8,
    /// In bytes: 1 for AH, CH, DH and BH, otherwise 0.
    pub(super) offset: u8,
    pub(super) size: u8,
}

impl Part {
    pub(super) const fn low(number: usize, size: u8) -> Self {
        Self {
            number: number as u8,
            offset: 0,
            size,
        }
    }

    #[inline]
    fn index(self) -> usize {
        usize::from(self.number & 15)
    }

    #[inline]
    fn bytes(self) -> u8 {
        (((1u32 << self.size) - 1) << self.offset) as u8
    }
}

impl Known {
    pub(super) fn new(registers: &Registers) -> Self {
        Self {
            general: registers.general,
            unknown: [0; 16],
            flags: registers.rflags,
            known_flags: STATUS | RFLAGS_DF,
        }
    }

    /// The registers, with zero for what is unknown.
    pub(super) fn values(&self) -> Registers {
        Registers {
            general: self.general,
            rflags: self.flags,
        }
    }

    /// Whether `registers` hold all that is known. A flag that an instruction leaves undefined is
    /// not known.
    #[cfg(any(test, fuzzing))]
    pub(crate) fn agrees(&self, registers: &Registers) -> bool {
        let same = |number: usize| {
            let differs = self.general[number] ^ registers.general[number];
            let may_differ = |byte: u32| self.unknown[number] >> byte & 1 != 0;
            differs == 0 || (0..8).all(|byte| differs >> (byte * 8) & 0xff == 0 || may_differ(byte))
        };
        (self.flags ^ registers.rflags) & self.known_flags == 0 && (0..16).all(same)
    }

    /// A digest of the known flags, and of the registers that are known in full.
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        let whole =
            (self.unknown.iter().rev()).fold(0, |set, bytes| set << 1 | u16::from(*bytes == 0));
        Fingerprint::new(&self.general, whole, self.flags, self.known_flags as u16)
    }

    #[inline]
    pub(super) fn get(&self, part: Part) -> Option<u64> {
        (self.unknown[part.index()] & part.bytes() == 0)
            .then_some(self.general[part.index()] >> (part.offset * 8) & mask(part.size))
    }

    /// All of a register.
    #[inline]
    pub(super) fn full(&self, number: usize) -> Option<u64> {
        (self.unknown[number & 15] == 0).then_some(self.general[number & 15])
    }

    /// Writes as an instruction does: a doubleword clears the upper half.
    #[inline]
    pub(super) fn set(&mut self, part: Part, value: Option<u64>) {
        let index = part.index();
        let bits = value.unwrap_or(0) & mask(part.size);
        let unknown = if value.is_some() { 0 } else { part.bytes() };
        if part.size >= 4 {
            (self.general[index], self.unknown[index]) = (bits, unknown);
        } else {
            let shift = part.offset * 8;
            self.general[index] = self.general[index] & !(mask(part.size) << shift) | bits << shift;
            self.unknown[index] = self.unknown[index] & !part.bytes() | unknown;
        }
    }

    #[inline]
    pub(super) fn set_full(&mut self, number: usize, value: Option<u64>) {
        self.set(Part::low(number, 8), value);
    }

    #[inline]
    pub(super) fn flag(&self, flag: u64) -> Option<bool> {
        (self.known_flags & flag != 0).then_some(self.flags & flag != 0)
    }

    #[inline]
    pub(super) fn set_flags(&mut self, flags: Flags) {
        self.flags = flags.applied_to(self.flags);
        self.known_flags = self.known_flags & !flags.written | flags.defined;
    }

    /// Evaluates a condition, given as the low four bits of a Jcc opcode.
    #[inline]
    pub(super) fn holds(&self, condition: u8) -> Option<bool> {
        let (reads, holds) = alu::condition(condition, self.flags);
        (self.known_flags & reads == reads).then_some(holds)
    }
}
