// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The SSE and AVX instructions that C libraries' string functions use, and the few on doubles
//! whose result no mode in MXCSR changes.

use std::array::from_fn;

use super::ahead::Ahead;
use super::alu::{Flags, STATUS, flag, mask, signed};
use super::execute::Execution;
use super::known::Part;
use super::op::{Double, Lanes, Operand, Shuffle, Simd, Stop};
use super::ymm::{Vector, YMM, first};
use crate::guest::Access;
use crate::spec::x86::{RCX, RFLAGS_CF, RFLAGS_OF, RFLAGS_SF, RFLAGS_ZF};

const XMM: usize = 16;
/// In a shuffle, where the second source's bytes start, and the place of a zero.
const SECOND: usize = YMM;
const ZERO: usize = 2 * YMM;

fn lanes(how: Lanes, size: u8, a: &Vector, b: &Vector, width: usize) -> Vector {
    let (mut result, len) = (Vector::ZERO, usize::from(size));
    for start in (0..width).step_by(len) {
        let lane = a.get(start, len).zip(b.get(start, len));
        let value = lane.map(|(a, b)| match how {
            Lanes::And => a & b,
            Lanes::AndNot => !a & b,
            Lanes::Or => a | b,
            Lanes::Xor => a ^ b,
            Lanes::Add => a.wrapping_add(b),
            Lanes::Subtract => a.wrapping_sub(b),
            Lanes::Minimum => a.min(b),
            Lanes::Maximum => a.max(b),
            Lanes::Equal => flag(u64::MAX, a == b),
            Lanes::Greater => flag(u64::MAX, signed(a, size) > signed(b, size)),
        });
        result.set(start, len, value);
    }
    result
}

/// Where byte `index` of a shuffle's result comes from.
fn pick(how: Shuffle, index: usize, immediate: usize, b: &Vector) -> Option<usize> {
    let (lane, byte) = (index / XMM * XMM, index % XMM);
    Some(match how {
        Shuffle::Broadcast(size) => SECOND + index % usize::from(size),
        Shuffle::Interleave(size) => {
            let (element, rest) = (byte / usize::from(size), byte % usize::from(size));
            element % 2 * SECOND + lane + element / 2 * usize::from(size) + rest
        }
        Shuffle::Doublewords => SECOND + lane + (immediate >> (byte / 4 * 2) & 3) * 4 + byte % 4,
        Shuffle::LowWords if byte >= 8 => SECOND + index,
        Shuffle::LowWords => SECOND + lane + (immediate >> (byte / 2 * 2) & 3) * 2 + byte % 2,
        Shuffle::Bytes => match b.get(index, 1)? as usize {
            0x80.. => ZERO,
            selector => lane + selector % XMM,
        },
        Shuffle::Left if byte >= immediate => SECOND + index - immediate,
        Shuffle::Right | Shuffle::Align if byte + immediate < XMM => SECOND + index + immediate,
        Shuffle::Align if byte + immediate < 2 * XMM => index + immediate - XMM,
        Shuffle::Left | Shuffle::Right | Shuffle::Align => ZERO,
        Shuffle::Low if byte < 8 => SECOND + index,
        Shuffle::Low => index,
    })
}

fn shuffle(how: Shuffle, a: &Vector, b: &Vector, immediate: u8, width: usize) -> Vector {
    let (sources, mut result) = ([a, b, &Vector::ZERO], Vector::ZERO);
    for index in 0..width {
        let from = pick(how, index, immediate.into(), b);
        result.set(
            index,
            1,
            from.and_then(|from| sources[from / YMM].get(from % YMM, 1)),
        );
    }
    result
}

/// PCMPISTRI on unsigned bytes: the index, and the flags.
fn compare_strings(a: &Vector, b: &Vector, control: u8) -> Option<(u64, Flags)> {
    if (a.unknown | b.unknown) & first(XMM) != 0 || control & 3 != 0 {
        return None;
    }
    let [a, b] = [a, b].map(|vector| {
        let len = vector.bytes[..XMM]
            .iter()
            .take_while(|byte| **byte != 0)
            .count();
        &vector.bytes[..len]
    });
    let found: [bool; XMM] = from_fn(|index| {
        let byte = b.get(index);
        let within = |range: &[u8]| byte.is_some_and(|byte| (range[0]..=range[1]).contains(byte));
        match control >> 2 & 3 {
            0 => byte.is_some_and(|byte| a.contains(byte)),
            1 => a.chunks_exact(2).any(within),
            2 => byte == a.get(index),
            _ => (index..XMM)
                .zip(a)
                .all(|(at, byte)| b.get(at) == Some(byte)),
        }
    });
    let negated = match control >> 4 & 3 {
        1 => first(XMM),
        3 => first(b.len()),
        _ => 0,
    };
    let bits = found
        .iter()
        .rfold(0, |bits, set| bits << 1 | u32::from(*set))
        ^ negated;
    let index = match bits {
        0 => 16,
        _ if control & 0x40 != 0 => bits.ilog2(),
        _ => bits.trailing_zeros(),
    };
    let values = flag(RFLAGS_CF, bits != 0)
        | flag(RFLAGS_ZF, b.len() < XMM)
        | flag(RFLAGS_SF, a.len() < XMM)
        | flag(RFLAGS_OF, bits & 1 != 0);
    Some((index.into(), Flags::status(STATUS, values)))
}

/// Doubles hold every integer below this.
const EXACT: f64 = (1u64 << 53) as f64;

/// The result, if operands and result are whole numbers, so that nothing is rounded.
fn calculate(how: Double, a: f64, b: f64) -> Option<f64> {
    let result = match how {
        Double::Add => a + b,
        Double::Subtract => a - b,
        Double::Multiply => a * b,
    };
    let whole = |value: f64| value.abs() < EXACT && value as i64 as f64 == value;
    // The sign of a sum that is zero follows the rounding mode.
    (whole(a) && whole(b) && whole(result) && result != 0.0).then_some(result)
}

impl Execution<'_, Ahead<'_>> {
    fn source(&mut self, index: usize) -> Result<Vector, Stop> {
        let mut vector = Vector::ZERO;
        match self.op.operands[index] {
            Operand::Vector(number) => vector = self.machine.vectors[usize::from(number & 15)],
            Operand::General(part) => vector.set(0, part.size.into(), self.known.get(part)),
            Operand::Memory => {
                let bytes = &mut vector.bytes[..self.op.load.size.into()];
                let unknown = (self.machine.overlay).read(
                    self.machine.memory,
                    self.load.start,
                    bytes,
                    Access::Read,
                );
                vector.unknown = unknown? as u32;
            }
            Operand::None | Operand::Immediate => {}
        }
        Ok(vector)
    }

    fn deliver(&mut self, result: Vector, vex: bool) -> Result<(), Stop> {
        match self.op.operands[0] {
            Operand::Vector(number) => {
                let register = &mut self.machine.vectors[usize::from(number & 15)];
                if vex {
                    *register = result.truncate(self.op.size.into());
                } else {
                    register.bytes[..XMM].copy_from_slice(&result.bytes[..XMM]);
                    register.unknown ^= (register.unknown ^ result.unknown) & first(XMM);
                }
                Ok(())
            }
            Operand::Memory => {
                let (bytes, unknown) = (&result.bytes[..self.op.size.into()], result.unknown);
                (self.machine.overlay).write(
                    self.machine.memory,
                    self.store.start,
                    bytes,
                    unknown.into(),
                )
            }
            _ => self.write(result.get(0, self.op.size.into())),
        }
    }

    /// The second and third operands are the sources. With only one, it is the third.
    #[inline(never)]
    pub(super) fn simd(&mut self, simd: Simd, vex: bool) -> Result<(), Stop> {
        let (mut a, b) = (self.source(1)?, self.source(2)?);
        let (width, immediate) = (usize::from(self.op.size), self.op.immediate as u8);
        let result = match simd {
            Simd::Move(len) => b.truncate(len.into()),
            Simd::Lanes(how, size) => {
                use Lanes::{AndNot, Equal, Greater, Subtract, Xor};
                let twice = self.op.operands[1] == self.op.operands[2];
                match how {
                    AndNot | Xor | Subtract | Greater if twice => Vector::ZERO,
                    Equal if twice => lanes(how, 8, &Vector::ZERO, &Vector::ZERO, width),
                    _ => lanes(how, size, &a, &b, width),
                }
            }
            Simd::Shuffle(how) => shuffle(how, &a, &b, immediate, width),
            Simd::Signs(len) => {
                let bytes = b.bytes[..len.into()].iter();
                let signs = bytes.rfold(0, |signs, byte| signs << 1 | u64::from(byte >> 7));
                return self.write((b.unknown & first(len.into()) == 0).then_some(signs));
            }
            Simd::ZeroUpper => {
                for register in self.machine.vectors.iter_mut() {
                    *register = register.truncate(XMM);
                }
                return Ok(());
            }
            Simd::CompareStrings => {
                let outcome = compare_strings(&a, &b, immediate);
                (self.known).set(Part::low(RCX, 4), outcome.map(|(index, _)| index));
                (self.known).set_flags(outcome.map_or(Flags::unknown(STATUS), |(_, flags)| flags));
                return Ok(());
            }
            Simd::CompareDoubles => {
                let flags = a.double().zip(b.double()).map(|(a, b)| {
                    Flags::status(STATUS, flag(RFLAGS_ZF, a == b) | flag(RFLAGS_CF, a < b))
                });
                (self.known).set_flags(flags.unwrap_or(Flags::unknown(STATUS)));
                return Ok(());
            }
            Simd::Double(how) => {
                let result = (a.double().zip(b.double())).and_then(|(a, b)| calculate(how, a, b));
                a.set(0, 8, result.map(f64::to_bits));
                a
            }
            Simd::FromInteger(size) => {
                let value = b
                    .get(0, size.into())
                    .map(|value| signed(value, size) as f64);
                a.set(
                    0,
                    8,
                    value.filter(|value| value.abs() < EXACT).map(f64::to_bits),
                );
                a
            }
            Simd::ToInteger => {
                let fits = |value: &f64| value.abs() < (mask(self.op.size) / 2) as f64;
                let value = b.double().filter(fits).map(|value| value as i64);
                return self.write(value.map(i64::cast_unsigned));
            }
        };
        self.deliver(result, vex)
    }
}
