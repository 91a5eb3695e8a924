// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Turns machine code into an [`Op`], and decides which instructions are harmless.

use iced_x86::{
    Code, CodeSize, ConditionCode, CpuidFeature, Decoder, DecoderOptions, EncodingKind,
    FlowControl, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic as M, OpAccess,
    OpKind, Register, RflagsBits, UsedMemory,
};

use super::alu::{Bits, Shift, flag};
use super::compile_vector::vector;
use super::known::Part;
use super::op::{Action, Arithmetic, BitTest, Op, Operand, Place, Repeat, Segment, Text};
use super::overlay::LINE;
use crate::sample::BranchKind;
use crate::spec::x86::{
    RAX, RFLAGS_AF, RFLAGS_CF, RFLAGS_DF, RFLAGS_OF, RFLAGS_PF, RFLAGS_SF, RFLAGS_ZF,
};

pub(super) struct Compiler(InstructionInfoFactory);

impl Compiler {
    pub(super) fn new() -> Self {
        let mut compiler = Self(InstructionInfoFactory::new());
        // Builds the decoder's tables, and grows its list of registers: none uses more than VZEROALL.
        compiler.compile(&[0xc5, 0xfc, 0x77], 0);
        compiler
    }

    /// `None` unless `bytes` start with a whole, valid instruction.
    pub(super) fn compile(&mut self, bytes: &[u8], pc: u64) -> Option<Op> {
        // As AMD reads them, the branches on which the vendors differ have 16 bits, and so stop.
        let instruction = Decoder::with_ip(64, bytes, pc, DecoderOptions::AMD).decode();
        (!instruction.is_invalid()).then(|| Op {
            len: instruction.len() as u8,
            ..self.lower(&instruction).unwrap_or_default()
        })
    }

    /// `None` if the interpreter has to stop at `instruction`.
    fn lower(&mut self, instruction: &Instruction) -> Option<Op> {
        let mut op = Op {
            uses_fpu: is_harmless(instruction)? == Unit::Fpu,
            ..Op::default()
        };
        let info = self.0.info(instruction);
        let opaque = opaque(instruction, info)?;
        for used in info.used_memory().iter().rev() {
            let place = place(instruction, used)?;
            if !matches!(used.access(), OpAccess::Write | OpAccess::CondWrite) {
                op.load = place;
            }
            if writes(used.access()) {
                op.store = place;
            }
        }
        op.aligned = needs_alignment(instruction, op.load.size.max(op.store.size));
        op.size = match instruction.op0_kind() {
            OpKind::Register => instruction.op0_register().size() as u8,
            _ => op.load.size.max(op.store.size),
        };
        let mut plain = true;
        for (index, operand) in (0..instruction.op_count()).zip(&mut op.operands) {
            *operand = match instruction.op_kind(index) {
                OpKind::Register => register(instruction.op_register(index)),
                OpKind::NearBranch64 => {
                    op.immediate = instruction.near_branch64();
                    Operand::Immediate
                }
                OpKind::NearBranch16 | OpKind::NearBranch32 => Operand::None,
                _ => instruction
                    .try_immediate(index)
                    .map_or(Operand::Memory, |immediate| {
                        op.immediate = immediate;
                        Operand::Immediate
                    }),
            };
            plain &= *operand != Operand::None;
        }
        op.action = match instruction.flow_control() {
            FlowControl::Next if instruction.is_string_instruction() => text(instruction, &mut op)?,
            FlowControl::Next if plain && op.uses_fpu => {
                vector(instruction, &mut op).unwrap_or(opaque)
            }
            FlowControl::Next if plain => integer(instruction, &mut op).unwrap_or(opaque),
            FlowControl::Next => opaque,
            _ if plain => branch(instruction, &mut op)?,
            _ => return None,
        };
        Some(op)
    }
}

#[derive(PartialEq, Eq)]
enum Unit {
    Integer,
    Fpu,
}

/// What runs `instruction`, if it can at most change registers and the memory that it names.
fn is_harmless(instruction: &Instruction) -> Option<Unit> {
    use CpuidFeature as F;
    let refused = match instruction.mnemonic() {
        M::Xchg => instruction.op0_kind() == OpKind::Memory,
        M::Popf | M::Popfq | M::Enter | M::Xlatb | M::Wait => true,
        M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Smsw => true,
        M::Lar | M::Lsl | M::Verr | M::Verw => true,
        M::Ldmxcsr | M::Vldmxcsr | M::Fldenv | M::Frstor | M::Fnsave => true,
        M::Maskmovq | M::Maskmovdqu | M::Vmaskmovdqu => true,
        _ => false,
    };
    if refused || instruction.is_privileged() || instruction.has_lock_prefix() {
        return None;
    }
    let mut unit = Unit::Integer;
    for feature in instruction.cpuid_features() {
        match feature {
            F::INTEL8086 | F::INTEL186 | F::INTEL286 | F::INTEL386 | F::INTEL486 | F::X64 => {}
            F::CMOV | F::MULTIBYTENOP | F::CET_IBT | F::PREFETCHW | F::MOVBE => {}
            F::ADX | F::BMI1 | F::BMI2 | F::LZCNT | F::POPCNT => {}
            F::TSC | F::RDTSCP | F::RDPID | F::RDRAND | F::RDSEED => {}
            F::FPU | F::FPU287 | F::FPU387 | F::MMX => unit = Unit::Fpu,
            F::SSE | F::SSE2 | F::SSE3 | F::SSSE3 | F::SSE4_1 | F::SSE4_2 => unit = Unit::Fpu,
            F::AVX | F::AVX2 | F::FMA | F::F16C => unit = Unit::Fpu,
            F::AES | F::VAES | F::PCLMULQDQ | F::VPCLMULQDQ | F::SHA | F::GFNI => unit = Unit::Fpu,
            F::AVX512F | F::AVX512VL | F::AVX512BW | F::AVX512DQ => unit = Unit::Fpu,
            _ => return None,
        }
    }
    Some(unit)
}

fn needs_alignment(instruction: &Instruction, size: u8) -> bool {
    match instruction.mnemonic() {
        M::Movups | M::Movupd | M::Movdqu | M::Lddqu => false,
        M::Pcmpestri | M::Pcmpestrm | M::Pcmpistri | M::Pcmpistrm => false,
        M::Vmovaps | M::Vmovapd | M::Vmovdqa | M::Vmovdqa32 | M::Vmovdqa64 => true,
        M::Vmovntps | M::Vmovntpd | M::Vmovntdq | M::Vmovntdqa => true,
        _ => size == 16 && instruction.encoding() == EncodingKind::Legacy,
    }
}

fn writes(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

/// The action that only forgets the outputs. `None` if one of them is a segment register.
fn opaque(instruction: &Instruction, info: &InstructionInfo) -> Option<Action> {
    let (mut general, mut vectors) = (0, 0u32);
    for used in info.used_registers() {
        let register = used.register();
        match writes(used.access()) {
            true if register.is_segment_register() => return None,
            true if register.is_gpr() => general |= 1 << register.full_register().number(),
            true if register.is_vector_register() => vectors |= 1 << register.number(),
            _ => {}
        }
    }
    let modified = match instruction.mnemonic() {
        // iced-x86 lists none for a whole number of turns, which leaves OF undefined all the same.
        M::Rcl | M::Rcr => RflagsBits::CF | RflagsBits::OF,
        _ => instruction.rflags_modified(),
    };
    let flags = [
        (RflagsBits::CF, RFLAGS_CF),
        (RflagsBits::PF, RFLAGS_PF),
        (RflagsBits::AF, RFLAGS_AF),
        (RflagsBits::ZF, RFLAGS_ZF),
        (RflagsBits::SF, RFLAGS_SF),
        (RflagsBits::OF, RFLAGS_OF),
    ]
    .map(|(theirs, ours)| flag(ours, modified & theirs != 0) as u16);
    Some(Action::Opaque {
        general,
        vectors: vectors as u16,
        flags: flags.iter().sum(),
    })
}

fn register(register: Register) -> Operand {
    if (register.is_xmm() || register.is_ymm()) && register.number() < 16 {
        return Operand::Vector(register.number() as u8);
    }
    if !register.is_gpr() {
        return Operand::None;
    }
    Operand::General(Part {
        number: register.full_register().number() as u8,
        offset: (Register::AH..=Register::BH).contains(&register).into(),
        size: register.size() as u8,
    })
}

fn number(register: Register) -> Option<u8> {
    register
        .is_gpr()
        .then(|| register.full_register().number() as u8)
}

/// `None` for a gather, a scatter or more than a line.
fn place(instruction: &Instruction, used: &UsedMemory) -> Option<Place> {
    let size = match instruction.is_string_instruction() {
        true => instruction.memory_size().size(),
        false => used.memory_size().size(),
    };
    (used.vsib_size() == 0 && (1..=LINE).contains(&size)).then(|| Place {
        displacement: used.displacement(),
        base: number(used.base()),
        index: number(used.index()),
        scale: used.scale() as u8,
        narrow: used.address_size() == CodeSize::Code32,
        segment: match used.segment() {
            Register::FS => Segment::Fs,
            Register::GS => Segment::Gs,
            _ => Segment::Flat,
        },
        size: size as u8,
    })
}

fn condition(instruction: &Instruction) -> Option<u8> {
    (instruction.condition_code() as u8).checked_sub(ConditionCode::o as u8)
}

fn branch(instruction: &Instruction, op: &mut Op) -> Option<Action> {
    let (kind, action) = match instruction.code() {
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => (BranchKind::DirectJump, Action::Jump),
        Code::Jmp_rm64 => (BranchKind::IndirectJump, Action::Jump),
        Code::Call_rel32_64 => (BranchKind::DirectCall, Action::Call),
        Code::Call_rm64 => (BranchKind::IndirectCall, Action::Call),
        Code::Retnq | Code::Retnq_imm16 => (BranchKind::Return, Action::Return),
        Code::Jrcxz_rel8_64 => (BranchKind::Conditional, Action::JumpIfRcxZero),
        Code::Loop_rel8_64_RCX => (BranchKind::Conditional, Action::Loop),
        _ if instruction.is_jcc_short_or_near() => (
            BranchKind::Conditional,
            Action::JumpIf(condition(instruction)?),
        ),
        _ => return None,
    };
    (op.kind, op.size) = (Some(kind), 8);
    Some(action)
}

fn text(instruction: &Instruction, op: &mut Op) -> Option<Action> {
    let text = match instruction.mnemonic() {
        M::Movsb | M::Movsw | M::Movsd | M::Movsq => Text::Movs,
        M::Stosb | M::Stosw | M::Stosd | M::Stosq => Text::Stos,
        M::Lodsb | M::Lodsw | M::Lodsd | M::Lodsq => Text::Lods,
        M::Cmpsb | M::Cmpsw | M::Cmpsd | M::Cmpsq => Text::Cmps,
        M::Scasb | M::Scasw | M::Scasd | M::Scasq => Text::Scas,
        _ => return None,
    };
    let repeat = match (
        instruction.has_repe_prefix(),
        instruction.has_repne_prefix(),
    ) {
        (false, false) => Repeat::Once,
        (true, false) => Repeat::WhileEqual,
        (false, true) if matches!(text, Text::Cmps | Text::Scas) => Repeat::WhileUnequal,
        _ => return None,
    };
    op.size = op.load.size.max(op.store.size);
    let is_flat = |place: &Place| !place.narrow && place.segment == Segment::Flat;
    (is_flat(&op.load) && is_flat(&op.store)).then_some(Action::Text(text, repeat))
}

/// The semantics of an instruction on general registers and memory, if it has any here.
fn integer(instruction: &Instruction, op: &mut Op) -> Option<Action> {
    let source_size = match op.operands[1] {
        Operand::General(part) => part.size,
        _ => op.load.size,
    };
    let mut accumulator = |size: u8, from: u8, action| {
        op.size = size;
        op.operands[0] = Operand::General(Part::low(RAX, size));
        op.operands[1] = Operand::General(Part::low(RAX, from));
        action
    };
    Some(match instruction.mnemonic() {
        M::Cbw => accumulator(2, 1, Action::SignExtend(1)),
        M::Cwde => accumulator(4, 2, Action::SignExtend(2)),
        M::Cdqe => accumulator(8, 4, Action::SignExtend(4)),
        M::Cwd => accumulator(2, 2, Action::SignFill),
        M::Cdq => accumulator(4, 4, Action::SignFill),
        M::Cqo => accumulator(8, 8, Action::SignFill),
        M::Nop | M::Endbr64 => Action::Nop,
        M::Mov | M::Movzx => Action::Move,
        M::Movsx | M::Movsxd => Action::SignExtend(source_size),
        M::Lea => {
            let (base, index) = (instruction.memory_base(), instruction.memory_index());
            op.load = Place {
                displacement: instruction.memory_displacement64(),
                base: number(base),
                index: number(index),
                scale: instruction.memory_index_scale() as u8,
                narrow: base.size() == 4 || index.size() == 4,
                ..Place::default()
            };
            Action::Lea
        }
        M::Xchg => Action::Exchange,
        M::Bswap if op.size > 2 => {
            op.operands[1] = op.operands[0];
            Action::SwapBytes
        }
        M::Movbe => Action::SwapBytes,
        M::Not => Action::Not,
        M::Add => Action::Arithmetic(Arithmetic::Add),
        M::Adc => Action::Arithmetic(Arithmetic::Adc),
        M::Sub => Action::Arithmetic(Arithmetic::Sub),
        M::Sbb => Action::Arithmetic(Arithmetic::Sbb),
        M::Cmp => Action::Arithmetic(Arithmetic::Cmp),
        M::And => Action::Arithmetic(Arithmetic::And),
        M::Or => Action::Arithmetic(Arithmetic::Or),
        M::Xor => Action::Arithmetic(Arithmetic::Xor),
        M::Test => Action::Arithmetic(Arithmetic::Test),
        M::Inc => Action::Arithmetic(Arithmetic::Inc),
        M::Dec => Action::Arithmetic(Arithmetic::Dec),
        M::Neg => Action::Arithmetic(Arithmetic::Neg),
        M::Shl | M::Sal => Action::Shift(Shift::Left),
        M::Shr => Action::Shift(Shift::Right),
        M::Sar => Action::Shift(Shift::Arithmetic),
        M::Rol => Action::Shift(Shift::RotateLeft),
        M::Ror => Action::Shift(Shift::RotateRight),
        M::Shlx => Action::ShiftInto(Shift::Left),
        M::Shrx => Action::ShiftInto(Shift::Right),
        M::Sarx => Action::ShiftInto(Shift::Arithmetic),
        M::Rorx => Action::ShiftInto(Shift::RotateRight),
        M::Shld if op.size > 2 => Action::ShiftDouble(Shift::Left),
        M::Shrd if op.size > 2 => Action::ShiftDouble(Shift::Right),
        M::Cmpxchg if op.operands[0] == Operand::Memory => Action::CompareExchange,
        M::Bsf => Action::Bits(Bits::Bsf),
        M::Bsr => Action::Bits(Bits::Bsr),
        M::Tzcnt => Action::Bits(Bits::Tzcnt),
        M::Lzcnt => Action::Bits(Bits::Lzcnt),
        M::Popcnt => Action::Bits(Bits::Popcnt),
        M::Blsi => Action::Bits(Bits::Blsi),
        M::Blsmsk => Action::Bits(Bits::Blsmsk),
        M::Blsr => Action::Bits(Bits::Blsr),
        M::Andn => Action::Bits(Bits::Andn),
        M::Bzhi => Action::Bits(Bits::Bzhi),
        M::Bt => Action::BitTest(BitTest::Keep),
        M::Bts => Action::BitTest(BitTest::Set),
        M::Btr => Action::BitTest(BitTest::Reset),
        M::Btc => Action::BitTest(BitTest::Complement),
        M::Imul if instruction.op_count() > 1 => Action::Multiply,
        M::Imul => Action::MultiplyWide { signed: true },
        M::Mul => Action::MultiplyWide { signed: false },
        M::Idiv => Action::Divide { signed: true },
        M::Div => Action::Divide { signed: false },
        M::Clc => Action::SetFlag(RFLAGS_CF as u16, false),
        M::Stc => Action::SetFlag(RFLAGS_CF as u16, true),
        M::Cld => Action::SetFlag(RFLAGS_DF as u16, false),
        M::Std => Action::SetFlag(RFLAGS_DF as u16, true),
        M::Push | M::Pushfq => Action::Push,
        M::Pop => Action::Pop,
        M::Leave if op.load.size == 8 => Action::Leave,
        _ if instruction.op_count() == 1 => Action::SetIf(condition(instruction)?),
        _ => Action::MoveIf(condition(instruction)?),
    })
}
