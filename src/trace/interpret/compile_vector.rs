// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Picks out the vector instructions that have semantics here.

use iced_x86::{EncodingKind, Instruction, Mnemonic as M};

use super::op::{Action, Double, Lanes, Op, Operand, Shuffle, Simd};

/// Gives `op` its action, and its operands in the order of a VEX instruction with two sources.
pub(super) fn vector(instruction: &Instruction, op: &mut Op) -> Option<Action> {
    let vex = match instruction.encoding() {
        EncodingKind::Legacy => false,
        EncodingKind::VEX => true,
        _ => return None,
    };
    let [first, second, third] = op.operands;
    let (operands, last) = match third {
        Operand::None if first == Operand::Memory => ([first, Operand::None, second], 1),
        Operand::None | Operand::Immediate if second == Operand::Immediate => ([first; 3], 0),
        Operand::None | Operand::Immediate => ([first, first, second], 1),
        _ => ([first, second, third], 2),
    };
    let source_size = match operands[2] {
        Operand::Memory => op.load.size,
        _ => instruction.op_register(last).size() as u8,
    };
    let (loads, stores) = (op.load.size != 0, op.store.size != 0);
    let simd = match instruction.mnemonic() {
        M::Movaps | M::Movups | M::Movapd | M::Movupd | M::Movdqa | M::Movdqu | M::Lddqu => {
            Simd::Move(16)
        }
        M::Vmovaps | M::Vmovups | M::Vmovapd | M::Vmovupd | M::Vmovdqa | M::Vmovdqu => {
            Simd::Move(op.size)
        }
        M::Movd | M::Vmovd => Simd::Move(4),
        M::Movq | M::Vmovq => Simd::Move(8),
        M::Movss | M::Vmovss if loads || stores => Simd::Move(4),
        M::Movsd | M::Vmovsd if loads || stores => Simd::Move(8),
        M::Movlps | M::Movlpd if stores => Simd::Move(8),
        M::Movsd | M::Vmovsd | M::Movlps | M::Movlpd => Simd::Shuffle(Shuffle::Low),
        M::Movhps | M::Movhpd | M::Vmovhps if loads => Simd::Shuffle(Shuffle::Interleave(8)),
        M::Punpcklbw | M::Vpunpcklbw => Simd::Shuffle(Shuffle::Interleave(1)),
        M::Punpcklwd | M::Vpunpcklwd => Simd::Shuffle(Shuffle::Interleave(2)),
        M::Punpckldq | M::Vpunpckldq => Simd::Shuffle(Shuffle::Interleave(4)),
        M::Punpcklqdq | M::Vpunpcklqdq | M::Movlhps => Simd::Shuffle(Shuffle::Interleave(8)),
        M::Vpbroadcastb => Simd::Shuffle(Shuffle::Broadcast(1)),
        M::Vpbroadcastd => Simd::Shuffle(Shuffle::Broadcast(4)),
        M::Vpbroadcastq => Simd::Shuffle(Shuffle::Broadcast(8)),
        M::Pshufd | M::Vpshufd => Simd::Shuffle(Shuffle::Doublewords),
        M::Pshuflw | M::Vpshuflw => Simd::Shuffle(Shuffle::LowWords),
        M::Pshufb | M::Vpshufb => Simd::Shuffle(Shuffle::Bytes),
        M::Pslldq | M::Vpslldq => Simd::Shuffle(Shuffle::Left),
        M::Psrldq | M::Vpsrldq => Simd::Shuffle(Shuffle::Right),
        M::Palignr => Simd::Shuffle(Shuffle::Align),
        M::Pand | M::Vpand | M::Andps | M::Andpd => Simd::Lanes(Lanes::And, 4),
        M::Pandn | M::Vpandn => Simd::Lanes(Lanes::AndNot, 4),
        M::Por | M::Vpor | M::Orps | M::Orpd => Simd::Lanes(Lanes::Or, 4),
        M::Pxor | M::Vpxor | M::Xorps | M::Xorpd | M::Vxorps | M::Vxorpd => {
            Simd::Lanes(Lanes::Xor, 4)
        }
        M::Paddb | M::Vpaddb => Simd::Lanes(Lanes::Add, 1),
        M::Paddd | M::Vpaddd => Simd::Lanes(Lanes::Add, 4),
        M::Paddq | M::Vpaddq => Simd::Lanes(Lanes::Add, 8),
        M::Psubb | M::Vpsubb => Simd::Lanes(Lanes::Subtract, 1),
        M::Psubd | M::Vpsubd => Simd::Lanes(Lanes::Subtract, 4),
        M::Psubq | M::Vpsubq => Simd::Lanes(Lanes::Subtract, 8),
        M::Pminub | M::Vpminub => Simd::Lanes(Lanes::Minimum, 1),
        M::Pminud | M::Vpminud => Simd::Lanes(Lanes::Minimum, 4),
        M::Pmaxub | M::Vpmaxub => Simd::Lanes(Lanes::Maximum, 1),
        M::Pcmpeqb | M::Vpcmpeqb => Simd::Lanes(Lanes::Equal, 1),
        M::Pcmpeqd | M::Vpcmpeqd => Simd::Lanes(Lanes::Equal, 4),
        M::Pcmpgtb | M::Vpcmpgtb => Simd::Lanes(Lanes::Greater, 1),
        M::Pmovmskb | M::Vpmovmskb => Simd::Signs(source_size),
        M::Vzeroupper => Simd::ZeroUpper,
        M::Pcmpistri | M::Vpcmpistri => Simd::CompareStrings,
        M::Comisd | M::Ucomisd | M::Vcomisd | M::Vucomisd => Simd::CompareDoubles,
        M::Addsd | M::Vaddsd => Simd::Double(Double::Add),
        M::Subsd | M::Vsubsd => Simd::Double(Double::Subtract),
        M::Mulsd | M::Vmulsd => Simd::Double(Double::Multiply),
        M::Cvtsi2sd | M::Vcvtsi2sd => Simd::FromInteger(source_size),
        M::Cvttsd2si | M::Vcvttsd2si => Simd::ToInteger,
        _ => return None,
    };
    op.operands = operands;
    Some(Action::Simd { simd, vex })
}
