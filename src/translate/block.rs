// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Copies one block: the instructions up to a branch.

use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction,
    InstructionInfo, InstructionInfoFactory, Mnemonic as M, OpAccess, OpKind, Register, RflagsBits,
};

use super::assembler::{Assembler, Reason};
use super::tally::{KINDS, Tallies};
use crate::sample::BranchKind;
use crate::spec::x86::{MAX_INSTRUCTION_LEN, RAX, RBX, RDI, RSI};
use crate::trace::{Step, Touch};

/// The most instructions in a block, and the most bytes of the program that they take.
const LONGEST: usize = 48;
pub(super) const MOST_BYTES: usize = LONGEST * MAX_INSTRUCTION_LEN;

const JUMP: &[u8] = &[0xe9];

/// How an instruction is copied.
#[derive(Clone, Copy)]
enum Form {
    Unchanged,
    /// Its operand is relative to RIP, and becomes relative to this borrowed register. The number is
    /// the place of its ModRM byte.
    Rebased(usize, usize),
    Branch(BranchKind),
}

struct Decoded {
    instruction: Instruction,
    form: Form,
    /// Its events if it is no branch or one not taken, and if it is a taken one.
    events: [Tallies; 2],
}

/// Where a block's copy leads.
#[derive(Default)]
pub(super) struct Exits {
    /// The offset of each displacement that has to lead to the copy of an address, and that address.
    pub(super) branches: [Option<(u32, u64)>; 2],
    /// The address whose copy has to follow this one, or be jumped to.
    pub(super) next: Option<u64>,
    /// The address to which a call returns.
    pub(super) resumes: Option<u64>,
    /// The instructions that were copied.
    pub(super) len: usize,
}

/// Whether `code` ends before its first instruction does.
pub(super) fn is_cut_short(code: &[u8]) -> bool {
    code.len() < MAX_INSTRUCTION_LEN && {
        let mut decoder = Decoder::new(64, code, DecoderOptions::AMD);
        decoder.decode().is_invalid() && decoder.last_error() == DecoderError::NoMoreBytes
    }
}

pub(super) struct Copier {
    info: InstructionInfoFactory,
    block: Vec<Decoded>,
}

impl Copier {
    pub(super) fn new() -> Self {
        Self {
            info: InstructionInfoFactory::new(),
            block: Vec::with_capacity(LONGEST),
        }
    }

    /// Copies the block with which `code`, at `pc`, starts. It counts these `tallies`.
    pub(super) fn copy(
        &mut self,
        code: &[u8],
        pc: u64,
        tallies: Tallies,
        out: &mut Assembler,
    ) -> Exits {
        let unusual = self.decode(code, pc, tallies);
        let mut counts = [0; KINDS.len()];
        for decoded in &self.block {
            decoded
                .certain()
                .iter()
                .for_each(|number| counts[number] += 1);
        }
        let mut exits = Exits {
            len: self.block.len(),
            ..Exits::default()
        };
        // The count is cheapest just before the flags are overwritten anyway.
        let cheap = (self.block.iter()).position(|decoded| overwrites_flags(&decoded.instruction));
        for (index, decoded) in self.block.iter().enumerate() {
            if index == cheap.unwrap_or(exits.len - 1) {
                out.count(&counts, cheap.is_some());
            }
            let instruction = &decoded.instruction;
            let bytes = &code[(instruction.ip() - pc) as usize..][..instruction.len()];
            match decoded.form {
                Form::Unchanged => {
                    out.emit(&[bytes]);
                    out.retire(decoded.certain(), instruction.next_ip());
                }
                Form::Rebased(register, modrm) => {
                    out.borrow(register);
                    out.set(register, instruction.next_ip());
                    out.emit(&[&rebased(bytes, modrm, register)[..bytes.len()]]);
                    out.retire(decoded.certain(), instruction.next_ip());
                    out.give_back(register);
                }
                Form::Branch(kind) => {
                    decoded.branch(kind, out, &mut exits);
                    return exits;
                }
            }
        }
        match unusual {
            true => out.stop(Reason::Unusual),
            false => exits.next = Some(out.state.pc),
        }
        exits
    }

    /// Fills `block`. Returns whether an instruction that has no copy follows it.
    fn decode(&mut self, code: &[u8], pc: u64, tallies: Tallies) -> bool {
        self.block.clear();
        // As AMD reads them, the branches on which the vendors differ have 16 bits, and are not copied.
        let mut decoder = Decoder::with_ip(64, code, pc, DecoderOptions::AMD);
        while self.block.len() < LONGEST {
            let (start, instruction) = (decoder.position(), decoder.decode());
            if instruction.is_invalid() {
                // It may lie in the next page, which is then looked at.
                return self.block.is_empty();
            }
            let info = self.info.info(&instruction);
            let form = match instruction.flow_control() {
                FlowControl::Next if !is_ordinary(&instruction, info, tallies) => None,
                FlowControl::Next if instruction.is_ip_rel_memory_operand() => {
                    let modrm = decoder
                        .get_constant_offsets(&instruction)
                        .displacement_offset()
                        - 1;
                    rebase(
                        &instruction,
                        info,
                        &code[start..][..instruction.len()],
                        modrm,
                    )
                }
                FlowControl::Next => Some(Form::Unchanged),
                _ => branch_kind(&instruction).map(Form::Branch),
            };
            let Some(form) = form else { return true };
            let events = [false, true].map(|taken| tallies.caused_by(&step(info, form, taken)));
            self.block.push(Decoded {
                instruction,
                form,
                events,
            });
            if matches!(form, Form::Branch(_)) {
                break;
            }
        }
        false
    }
}

impl Decoded {
    /// The events that it has whichever way it goes.
    fn certain(&self) -> Tallies {
        Tallies(self.events[0].0 & self.events[1].0)
    }

    fn branch(&self, kind: BranchKind, out: &mut Assembler, exits: &mut Exits) {
        let instruction = &self.instruction;
        let (target, following) = (instruction.near_branch64(), instruction.next_ip());
        match kind {
            BranchKind::Conditional => return self.conditional(out, exits),
            BranchKind::Return => {
                out.borrow(RAX);
                // mov rax, [rsp]
                out.emit(&[&[0x48, 0x8b, 0x04, 0x24]]);
                out.move_stack(instruction.stack_pointer_increment());
            }
            BranchKind::IndirectJump | BranchKind::IndirectCall => load_target(instruction, out),
            _ => exits.next = Some(target),
        }
        if matches!(kind, BranchKind::DirectCall | BranchKind::IndirectCall) {
            out.push(following);
            exits.resumes = Some(following);
        }
        out.retire(self.certain(), target);
        if exits.next.is_none() {
            out.look_up_target();
        }
    }

    fn conditional(&self, out: &mut Assembler, exits: &mut Exits) {
        let instruction = &self.instruction;
        let (target, following) = (instruction.near_branch64(), instruction.next_ip());
        let condition = (instruction.condition_code() as u8).wrapping_sub(1);
        let is_jcc = instruction.is_jcc_short_or_near();
        if is_jcc && self.events[0] == self.events[1] {
            exits.branches[0] = Some((out.branch(&[0x0f, 0x80 | condition]), target));
            out.retire(self.certain(), following);
            exits.next = Some(following);
            return;
        }
        // Each way counts for itself, behind a short branch.
        let opcode = match instruction.mnemonic() {
            M::Loopne => 0xe0,
            M::Loope => 0xe1,
            M::Loop => 0xe2,
            M::Jrcxz => 0xe3,
            _ => 0x70 | condition,
        };
        out.emit(&[&[opcode, 0]]);
        let (before, end) = (out.state, out.bytes.len());
        for (way, pc) in [following, target].into_iter().enumerate() {
            // The way not taken has at most one total of its own, so it is short enough.
            out.bytes[end - 1] = (out.bytes.len() - end) as u8;
            out.state = before;
            out.retire(self.events[way], pc);
            out.count(&{ out.state.owed }, false);
            exits.branches[way] = Some((out.branch(JUMP), pc));
        }
    }
}

/// What the tracer would make of an instruction, as far as its events go.
fn step(info: &InstructionInfo, form: Form, taken: bool) -> Step {
    use OpAccess::{CondRead, CondWrite, Read, ReadCondWrite, ReadWrite, Write};
    let touch = |only: [OpAccess; 2]| {
        let mut accesses = info.used_memory().iter().map(|used| used.access());
        match accesses.any(|how| only.contains(&how) || matches!(how, ReadWrite | ReadCondWrite)) {
            true => Touch::Somewhere,
            false => Touch::None,
        }
    };
    let kind = match form {
        Form::Branch(kind) => Some(kind),
        _ => None,
    };
    Step {
        kind,
        taken: kind.is_some_and(|kind| taken || kind != BranchKind::Conditional),
        load: touch([Read, CondRead]),
        store: touch([Write, CondWrite]),
        ..Step::default()
    }
}

/// Whether `instruction` does the same in the copy, which has its own descriptor tables and flags.
fn is_ordinary(instruction: &Instruction, info: &InstructionInfo, tallies: Tallies) -> bool {
    let unusual = match instruction.mnemonic() {
        M::Pushf | M::Pushfq | M::Popf | M::Popfq | M::Wrfsbase | M::Wrgsbase => true,
        M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Lar | M::Lsl | M::Verr | M::Verw => true,
        // A program runs these after another CPU has changed its code.
        M::Cpuid | M::Serialize => true,
        // With a count of zero it makes no access.
        _ if instruction.is_string_instruction() => {
            (instruction.has_rep_prefix() || instruction.has_repne_prefix())
                && tallies.0 & Tallies::ACCESSES.0 != 0
        }
        _ => false,
    };
    let loads_segment = info.used_registers().iter().any(|used| {
        used.register().is_segment_register()
            && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
    });
    let leaves_thread = (instruction.cpuid_features().iter())
        .any(|feature| matches!(feature, CpuidFeature::SGX1 | CpuidFeature::UINTR));
    !(unusual || loads_segment || leaves_thread || instruction.is_privileged())
}

fn overwrites_flags(instruction: &Instruction) -> bool {
    matches!(
        instruction.mnemonic(),
        M::Add | M::Sub | M::Cmp | M::Neg | M::And | M::Or | M::Xor | M::Test
    ) && instruction.rflags_read() == RflagsBits::NONE
}

fn rebased(bytes: &[u8], modrm: usize, register: usize) -> [u8; MAX_INSTRUCTION_LEN] {
    let mut copy = [0; MAX_INSTRUCTION_LEN];
    copy[..bytes.len()].copy_from_slice(bytes);
    // The same displacement, from a register.
    copy[modrm] = 0x80 | copy[modrm] & 0x38 | register as u8;
    copy
}

/// The form of an instruction with an operand relative to RIP, if a register can stand in for that.
fn rebase(
    instruction: &Instruction,
    info: &InstructionInfo,
    bytes: &[u8],
    modrm: usize,
) -> Option<Form> {
    let is_used = |number: &usize| {
        let mut used = info.used_registers().iter().map(|used| used.register());
        used.any(|used| used.is_gpr() && used.full_register().number() == *number)
    };
    let register = [RSI, RDI, RBX]
        .into_iter()
        .find(|number| !is_used(number))?;
    // A prefix that RIP ignores would select another register.
    let check = Decoder::new(64, &rebased(bytes, modrm, register), DecoderOptions::AMD).decode();
    let base = check.memory_base();
    (check.code() == instruction.code() && base.is_gpr64() && base.number() == register)
        .then_some(Form::Rebased(register, modrm))
}

fn branch_kind(instruction: &Instruction) -> Option<BranchKind> {
    let is_wide = |register: Register| register.size() != 4;
    let is_plain = instruction.op0_kind() == OpKind::Register
        || is_wide(instruction.memory_base())
            && is_wide(instruction.memory_index())
            && instruction.memory_displ_size() != 4;
    Some(match instruction.code() {
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => BranchKind::DirectJump,
        Code::Call_rel32_64 => BranchKind::DirectCall,
        Code::Jmp_rm64 if is_plain => BranchKind::IndirectJump,
        Code::Call_rm64 if is_plain => BranchKind::IndirectCall,
        Code::Retnq | Code::Retnq_imm16 => BranchKind::Return,
        Code::Jrcxz_rel8_64 | Code::Loop_rel8_64_RCX => BranchKind::Conditional,
        Code::Loope_rel8_64_RCX | Code::Loopne_rel8_64_RCX => BranchKind::Conditional,
        _ if instruction.is_jcc_short_or_near()
            && instruction.op0_kind() == OpKind::NearBranch64 =>
        {
            BranchKind::Conditional
        }
        _ => return None,
    })
}

/// Borrows RAX, and moves the operand of an indirect branch there.
fn load_target(instruction: &Instruction, out: &mut Assembler) {
    out.borrow(RAX);
    if instruction.op0_kind() == OpKind::Register {
        let number = instruction.op0_register().number() as u8;
        return out.emit(&[&[0x48 | number >> 3, 0x8b, 0xc0 | number & 7]]);
    }
    let (mut base, mut displacement) = (
        instruction.memory_base(),
        instruction.memory_displacement64(),
    );
    if base == Register::RIP {
        out.set(RAX, displacement);
        (base, displacement) = (Register::RAX, 0);
    }
    let segment: &[u8] = match instruction.memory_segment() {
        Register::FS => &[0x64],
        Register::GS => &[0x65],
        _ => &[],
    };
    // With a SIB byte, index 4 is none. So is base 5, in the form without a base.
    let number = |register: Register, none| {
        if register.is_gpr() {
            register.number() as u8
        } else {
            none
        }
    };
    let modrm = if base.is_gpr() { 0x84 } else { 0x04 };
    let (base, index) = (number(base, 5), number(instruction.memory_index(), 4));
    let scale = instruction.memory_index_scale().trailing_zeros() as u8;
    let (rex, sib) = (
        0x48 | index >> 3 << 1 | base >> 3,
        scale << 6 | (index & 7) << 3 | base & 7,
    );
    out.emit(&[
        segment,
        &[rex, 0x8b, modrm, sib],
        &(displacement as u32).to_le_bytes(),
    ]);
}
