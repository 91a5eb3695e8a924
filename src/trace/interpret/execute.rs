// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The semantics of integer instructions and branches.
//!
//! Each does all that can stop it before it changes a register, and its one store is whole or not
//! made. So a stop leaves no trace.

use std::ops::Range;

use super::alu::{self, Flags, STATUS, mask, signed};
use super::known::{Known, Part};
use super::op::{Action, Arithmetic, BitTest, Op, Operand, Place, Segment, Stop};
use crate::guest::Cpu;
use crate::spec::x86::{RAX, RBP, RCX, RDX, RFLAGS_CF, RFLAGS_ZF, RSP};

const AH: Part = Part {
    number: 0,
    offset: 1,
    size: 1,
};

/// What an instruction works on, besides the general registers.
pub(super) trait Machine: Sized {
    /// Whether a result may be unknown. If not, an instruction stops rather than give one.
    const FORECASTS: bool;

    /// Reads an integer of 1 to 8 bytes.
    fn load(&mut self, address: u64, size: u8) -> Result<Option<u64>, Stop>;

    /// Writes all of one, or none.
    fn store(&mut self, address: u64, size: u8, value: Option<u64>) -> Result<(), Stop>;

    /// Runs a string or vector instruction, or one that has no semantics here.
    fn run_other(execution: &mut Execution<Self>) -> Result<(), Stop>;
}

/// One instruction on its way through the interpreter.
pub(super) struct Execution<'a, M> {
    pub(super) op: &'a Op,
    pub(super) known: &'a mut Known,
    pub(super) machine: &'a mut M,
    pub(super) load: Range<u64>,
    pub(super) store: Range<u64>,
    /// The address of the instruction that follows in memory.
    pub(super) following: u64,
    /// Set by a taken branch.
    pub(super) target: Option<u64>,
    /// The width of a canonical address.
    address_bits: u32,
}

/// Separates the result of known operands from its flags. Unknown ones leave both unknown.
#[inline]
fn split(outcome: Option<(u64, Flags)>) -> (Option<u64>, Flags) {
    outcome.map_or((None, Flags::unknown(STATUS)), |(result, flags)| {
        (Some(result), flags)
    })
}

impl<'a, M: Machine> Execution<'a, M> {
    /// Readies `op`, which is at `pc`. `cpu` gives only the registers that no instruction changes.
    #[inline]
    pub(super) fn new(
        op: &'a Op,
        pc: u64,
        cpu: &Cpu,
        known: &'a mut Known,
        machine: &'a mut M,
    ) -> Option<Self> {
        let locate = |place: &Place| {
            if place.size == 0 {
                return Some(0..0);
            }
            let start = place.offset(known)?.wrapping_add(match place.segment {
                Segment::Flat => 0,
                Segment::Fs => cpu.fs_base,
                Segment::Gs => cpu.gs_base,
            });
            let end = start.checked_add(place.size.into())?;
            (!op.aligned || start & (u64::from(place.size) - 1) == 0).then_some(start..end)
        };
        Some(Self {
            load: locate(&op.load)?,
            store: locate(&op.store)?,
            op,
            known,
            machine,
            following: pc.wrapping_add(op.len.into()),
            target: None,
            address_bits: cpu.paging.top_shift() + 9,
        })
    }

    #[inline]
    pub(super) fn read(&mut self, index: usize) -> Result<Option<u64>, Stop> {
        match self.op.operands[index] {
            Operand::General(part) => Ok(self.known.get(part)),
            Operand::Immediate => Ok(Some(self.op.immediate & mask(self.op.size))),
            Operand::Memory => self.loaded(),
            _ => Ok(None),
        }
    }

    /// Writes the first operand.
    #[inline]
    pub(super) fn write(&mut self, value: Option<u64>) -> Result<(), Stop> {
        match self.op.operands[0] {
            Operand::General(part) => self.known.set(part, value),
            _ => self.put(value)?,
        }
        Ok(())
    }

    #[inline]
    fn write_with(&mut self, (value, flags): (Option<u64>, Flags)) -> Result<(), Stop> {
        self.write(value)?;
        self.known.set_flags(flags);
        Ok(())
    }

    #[inline]
    fn loaded(&mut self) -> Result<Option<u64>, Stop> {
        self.machine.load(self.load.start, self.op.load.size)
    }

    #[inline]
    fn put(&mut self, value: Option<u64>) -> Result<(), Stop> {
        self.machine
            .store(self.store.start, self.op.store.size, value)
    }

    #[inline]
    fn push(&mut self, value: Option<u64>) -> Result<(), Stop> {
        self.put(value)?;
        self.known.set_full(RSP, Some(self.store.start));
        Ok(())
    }

    #[inline]
    fn jump(&mut self, target: Option<u64>) -> Result<(), Stop> {
        let is_canonical =
            |target: &u64| matches!(target.cast_signed() >> (self.address_bits - 1), 0 | -1);
        self.target = Some(target.filter(is_canonical).ok_or(Stop)?);
        Ok(())
    }

    #[inline]
    fn jump_if(&mut self, taken: Option<bool>) -> Result<(), Stop> {
        match taken.ok_or(Stop)? {
            true => self.jump(Some(self.op.immediate)),
            false => Ok(()),
        }
    }

    #[inline]
    pub(super) fn run(&mut self) -> Result<(), Stop> {
        let size = self.op.size;
        match self.op.action {
            Action::Stop => return Err(Stop),
            Action::Opaque { .. } | Action::Simd { .. } | Action::Text(..) => M::run_other(self)?,
            Action::Nop => {}
            Action::Move => {
                let value = self.read(1)?;
                self.write(value)?;
            }
            Action::SignExtend(from) => {
                let value = self.read(1)?;
                self.write(value.map(|value| signed(value, from).cast_unsigned()))?;
            }
            Action::SignFill => {
                let fill = self.read(1)?.map(|value| signed(value, size) >> 63);
                self.known
                    .set(Part::low(RDX, size), fill.map(i64::cast_unsigned));
            }
            Action::Lea => self.write(self.op.load.offset(self.known))?,
            Action::Exchange => {
                let (first, second) = (self.read(0)?, self.read(1)?);
                let Operand::General(part) = self.op.operands[1] else {
                    return Err(Stop);
                };
                self.write(second)?;
                self.known.set(part, first);
            }
            Action::SwapBytes => {
                let value = self.read(1)?;
                self.write(value.map(|value| value.swap_bytes() >> (64 - size * 8)))?;
            }
            Action::Not => {
                let value = self.read(0)?;
                self.write(value.map(|value| !value))?;
            }
            Action::Arithmetic(how) => self.arithmetic(how)?,
            Action::Shift(how) => {
                let operands = self.read(0)?.zip(self.read(1)?);
                self.write_with(split(operands.map(|(a, n)| alu::shift(how, a, n, size))))?;
            }
            Action::ShiftInto(how) => {
                let operands = self.read(1)?.zip(self.read(2)?);
                self.write(operands.map(|(a, n)| alu::shift(how, a, n, size).0))?;
            }
            Action::ShiftDouble(how) => self.shift_double(how)?,
            Action::CompareExchange => self.compare_exchange()?,
            Action::Bits(how) => self.bits(how)?,
            Action::BitTest(how) => self.bit_test(how)?,
            Action::Multiply => {
                let other = if self.op.operands[2] == Operand::None {
                    0
                } else {
                    2
                };
                let operands = self.read(1)?.zip(self.read(other)?);
                let product = operands.map(|(a, b)| alu::multiply(a, b, true, size));
                self.write_with(split(product.map(|(low, _, flags)| (low, flags))))?;
            }
            Action::MultiplyWide { signed } => self.multiply_wide(signed)?,
            Action::Divide { signed } => self.divide(signed)?,
            Action::SetIf(condition) => self.write(self.known.holds(condition).map(u64::from))?,
            Action::MoveIf(condition) => {
                let (old, new) = (self.read(0)?, self.read(1)?);
                let moves = self.known.holds(condition);
                self.write(moves.and_then(|moves| if moves { new } else { old }))?;
            }
            Action::SetFlag(flag, set) => self.known.set_flags(Flags {
                written: flag.into(),
                defined: flag.into(),
                values: alu::flag(flag.into(), set),
            }),
            Action::Push => {
                let value = self.read(0)?;
                self.push(value)?;
            }
            Action::Pop => {
                let value = self.loaded()?;
                if self.op.operands[0] == Operand::Memory {
                    self.put(value)?;
                }
                self.known.set_full(RSP, Some(self.load.end));
                if let Operand::General(part) = self.op.operands[0] {
                    self.known.set(part, value);
                }
            }
            Action::Leave => {
                let value = self.loaded()?;
                self.known.set_full(RSP, Some(self.load.end));
                self.known.set_full(RBP, value);
            }
            Action::Jump | Action::Call => {
                let target = self.read(0)?;
                self.jump(target)?;
                if self.op.action == Action::Call {
                    self.push(Some(self.following))?;
                }
            }
            Action::JumpIf(condition) => self.jump_if(self.known.holds(condition))?,
            Action::JumpIfRcxZero => self.jump_if(self.known.full(RCX).map(|rcx| rcx == 0))?,
            Action::Loop => {
                let left = self.known.full(RCX).map(|rcx| rcx.wrapping_sub(1));
                self.jump_if(left.map(|left| left != 0))?;
                self.known.set_full(RCX, left);
            }
            Action::Return => {
                let target = self.loaded()?;
                self.jump(target)?;
                let rsp = self.load.end.wrapping_add(self.op.immediate);
                self.known.set_full(RSP, Some(rsp));
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn compare_exchange(&mut self) -> Result<(), Stop> {
        let (size, accumulator) = (self.op.size, Part::low(RAX, self.op.size));
        let (old, new) = (self.read(0)?, self.read(1)?);
        let compared = self.known.get(accumulator).zip(old);
        let equal = compared.map(|(a, b)| a == b);
        self.write(equal.and_then(|equal| if equal { new } else { old }))?;
        match equal {
            Some(true) => {}
            Some(false) => self.known.set(accumulator, old),
            None => self.known.set_full(RAX, None),
        }
        let (_, flags) = split(compared.map(|(a, b)| alu::subtract(a, b, false, size)));
        self.known.set_flags(flags);
        Ok(())
    }

    #[inline(never)]
    fn shift_double(&mut self, how: alu::Shift) -> Result<(), Stop> {
        let operands = self.read(0)?.zip(self.read(1)?).zip(self.read(2)?);
        let shift = |((a, b), count)| alu::shift_double(how, a, b, count, self.op.size);
        self.write_with(split(operands.map(shift)))
    }

    #[inline]
    fn arithmetic(&mut self, how: Arithmetic) -> Result<(), Stop> {
        use Arithmetic as A;
        let size = self.op.size;
        let (mut a, mut b) = (self.read(0)?, self.read(1)?);
        if a.is_none() {
            // The idioms whose result does not depend on the first operand.
            let twice = self.op.operands[0] == self.op.operands[1];
            match how {
                A::Sub | A::Sbb | A::Cmp | A::Xor if twice => (a, b) = (Some(0), Some(0)),
                A::And if b == Some(0) => a = b,
                A::Or if b == Some(mask(size)) => a = b,
                _ => {}
            }
        }
        let carry = self.known.flag(RFLAGS_CF);
        let (result, mut flags) = split(a.and_then(|a| {
            Some(match how {
                A::Add => alu::add(a, b?, false, size),
                A::Adc => alu::add(a, b?, carry?, size),
                A::Sub | A::Cmp => alu::subtract(a, b?, false, size),
                A::Sbb => alu::subtract(a, b?, carry?, size),
                A::And | A::Test => alu::logic(a & b?, size),
                A::Or => alu::logic(a | b?, size),
                A::Xor => alu::logic(a ^ b?, size),
                A::Inc => alu::add(a, 1, false, size),
                A::Dec => alu::subtract(a, 1, false, size),
                A::Neg => alu::subtract(0, a, false, size),
            })
        }));
        if matches!(how, A::Inc | A::Dec) {
            flags = flags.only(STATUS & !RFLAGS_CF);
        }
        if !matches!(how, A::Cmp | A::Test) {
            self.write(result)?;
        }
        self.known.set_flags(flags);
        Ok(())
    }

    #[inline(never)]
    fn bits(&mut self, how: alu::Bits) -> Result<(), Stop> {
        let second = match self.op.operands[2] {
            Operand::None => Some(0),
            _ => self.read(2)?,
        };
        let (result, flags) = match self.read(1)?.zip(second) {
            Some((a, b)) => alu::bits(how, a, b, self.op.size),
            None => (None, Flags::unknown(STATUS)),
        };
        match (result, self.op.operands[0]) {
            (None, _) if !M::FORECASTS => return Err(Stop),
            // BSF and BSR may leave even the upper half as it was.
            (None, Operand::General(part)) => self.known.set_full(part.number.into(), None),
            _ => self.write(result)?,
        }
        self.known.set_flags(flags);
        Ok(())
    }

    #[inline(never)]
    fn bit_test(&mut self, how: BitTest) -> Result<(), Stop> {
        let (size, index) = (self.op.size, self.read(1)?);
        let width = u64::from(size) * 8;
        if let [Operand::Memory, Operand::General(_), _] = self.op.operands {
            if self.op.load.narrow {
                return Err(Stop);
            }
            let words = signed(index.ok_or(Stop)?, size) >> width.trailing_zeros();
            let start = self.load.start.wrapping_add_signed(words * i64::from(size));
            self.load = start..start.checked_add(size.into()).ok_or(Stop)?;
            if how != BitTest::Keep {
                self.store = self.load.clone();
            }
        }
        let operands = self.read(0)?.zip(index.map(|index| 1 << (index % width)));
        if how != BitTest::Keep {
            self.write(operands.map(|(value, bit)| match how {
                BitTest::Set => value | bit,
                BitTest::Reset => value & !bit,
                _ => value ^ bit,
            }))?;
        }
        let flags = operands.map_or(Flags::unknown(STATUS), |(value, bit)| {
            Flags::status(RFLAGS_CF, alu::flag(RFLAGS_CF, value & bit != 0))
        });
        self.known.set_flags(flags.only(STATUS & !RFLAGS_ZF));
        Ok(())
    }

    /// The high and low halves of the operand that MUL and DIV imply.
    fn halves(&self) -> (Part, Part) {
        let size = self.op.size;
        let high = if size == 1 { AH } else { Part::low(RDX, size) };
        (high, Part::low(RAX, size))
    }

    #[inline(never)]
    fn multiply_wide(&mut self, signed: bool) -> Result<(), Stop> {
        let (high, low) = self.halves();
        let operands = self.read(0)?.zip(self.known.get(low));
        let product = operands.map(|(a, b)| alu::multiply(a, b, signed, self.op.size));
        self.known.set(low, product.map(|product| product.0));
        self.known.set(high, product.map(|product| product.1));
        self.known
            .set_flags(product.map_or(Flags::unknown(STATUS), |product| product.2));
        Ok(())
    }

    #[inline(never)]
    fn divide(&mut self, signed: bool) -> Result<(), Stop> {
        let (high, low) = self.halves();
        let dividend = self.known.get(high).zip(self.known.get(low));
        let (dividend, divisor) = dividend.zip(self.read(0)?).ok_or(Stop)?;
        let (quotient, remainder) =
            alu::divide(dividend, divisor, signed, self.op.size).ok_or(Stop)?;
        self.known.set(low, Some(quotient));
        self.known.set(high, Some(remainder));
        self.known.set_flags(Flags::unknown(STATUS));
        Ok(())
    }
}
