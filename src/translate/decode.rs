// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Reads one block, the instructions up to a branch, and decides how each is copied.

use iced_x86::{
    Code, CpuidFeature, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction,
    InstructionInfoFactory, InstructionInfoOptions, Mnemonic as M, OpAccess, OpKind, Register,
};

use super::marks::Reason;
use super::tally::{LONGEST, Tallies};
use crate::sample::BranchKind;
use crate::spec::x86::{MAX_INSTRUCTION_LEN, RBX, RDI, RSI};
use crate::trace::{Step, Touch};

/// A volatile block goes on past conditional branches, as one comparison of its bytes is cheaper than
/// several. With these limits on its instructions and those branches, its copy still fits into a page.
const LONGEST_VOLATILE: usize = 16;
const MOST_CONDITIONS: usize = 4;

/// An instruction whose operand was relative to RIP, with another operand for the same address.
#[derive(Clone, Copy)]
pub(super) struct Rebased {
    bytes: [u8; MAX_INSTRUCTION_LEN + 1],
    len: u8,
    /// The register that has to hold the value of RIP, unless the address is absolute.
    pub(super) base: Option<u8>,
}

impl Rebased {
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// How an instruction is copied.
#[derive(Clone, Copy)]
pub(super) enum Form {
    Unchanged,
    /// An LEA relative to RIP, which becomes a constant.
    Address,
    Rebased(Rebased),
    /// A repeated string instruction, whose events depend on whether RCX is zero.
    Repeated,
    Branch(BranchKind),
}

pub(super) struct Decoded {
    pub(super) instruction: Instruction,
    pub(super) form: Form,
    /// Its events if it does not branch or repeat, and if it does.
    pub(super) events: [Tallies; 2],
}

impl Decoded {
    /// The events that it has whichever way it goes.
    pub(super) fn certain(&self) -> Tallies {
        Tallies(self.events[0].0 & self.events[1].0)
    }
}

/// The program's code from some address on.
#[derive(Clone, Copy)]
pub(super) struct Text<'a> {
    pub(super) pc: u64,
    pub(super) bytes: &'a [u8],
    /// It may change at any time, so its copy has to compare it each time that it runs.
    pub(super) is_volatile: bool,
}

/// Whether `code` ends before its first instruction does.
pub(super) fn is_cut_short(code: &[u8]) -> bool {
    code.len() < MAX_INSTRUCTION_LEN && {
        let mut decoder = Decoder::new(64, code, DecoderOptions::AMD);
        decoder.decode().is_invalid() && decoder.last_error() == DecoderError::NoMoreBytes
    }
}

/// The last block that was read.
pub(super) struct Block {
    info: InstructionInfoFactory,
    pub(super) instructions: Vec<Decoded>,
    /// Why the instruction after those has no copy.
    pub(super) stop: Option<Reason>,
    /// The bytes of all of them.
    pub(super) len: usize,
}

impl Block {
    pub(super) fn new() -> Self {
        Self {
            info: InstructionInfoFactory::new(),
            instructions: Vec::with_capacity(LONGEST),
            stop: None,
            len: 0,
        }
    }

    /// Reads the block with which `text` starts, for a copy that counts `tallies`.
    pub(super) fn read(&mut self, text: Text, tallies: Tallies) {
        self.instructions.clear();
        (self.stop, self.len) = (None, 0);
        // As AMD reads them, the branches on which the vendors differ have 16 bits, and are not copied.
        let mut decoder = Decoder::with_ip(64, text.bytes, text.pc, DecoderOptions::AMD);
        let (longest, mut conditions) = match text.is_volatile {
            true => (LONGEST_VOLATILE, MOST_CONDITIONS),
            false => (LONGEST, 1),
        };
        while self.instructions.len() < longest && conditions > 0 {
            let instruction = decoder.decode();
            // It may only be cut short by the end of the page.
            if instruction.is_invalid() && self.len > 0 {
                return;
            }
            let bytes = &text.bytes[self.len..decoder.position()];
            self.len += bytes.len();
            let Some(form) = form_of(&instruction, bytes, &decoder, tallies) else {
                self.stop = Some(match bytes {
                    [0x0f, 0x05] => Reason::SystemCall,
                    _ => Reason::Unusual,
                });
                return;
            };
            let step = match tallies.has_accesses() || text.is_volatile {
                true => self.accesses(&instruction),
                false => Step::default(),
            };
            let events = match form {
                Form::Branch(kind) => [kind != BranchKind::Conditional, true].map(|taken| {
                    let kind = Some(kind);
                    tallies.caused_by(&Step {
                        kind,
                        taken,
                        ..step
                    })
                }),
                Form::Repeated => [Tallies::INSTRUCTIONS, tallies.caused_by(&step)],
                _ if tallies.has_accesses() => [tallies.caused_by(&step); 2],
                _ => [Tallies::INSTRUCTIONS; 2],
            };
            self.instructions.push(Decoded {
                instruction,
                form,
                events,
            });
            match form {
                Form::Branch(BranchKind::Conditional) => conditions -= 1,
                Form::Branch(_) | Form::Repeated => return,
                // A store may change the very next instruction.
                _ if text.is_volatile && step.store != Touch::None => return,
                _ => {}
            }
        }
    }

    /// A step that has the loads and stores of `instruction`.
    fn accesses(&mut self, instruction: &Instruction) -> Step {
        use OpAccess::{CondRead, CondWrite, Read, ReadCondWrite, ReadWrite, Write};
        let info = (self.info).info_options(instruction, InstructionInfoOptions::NO_REGISTER_USAGE);
        let touch = |only: [OpAccess; 2]| {
            let mut accesses = info.used_memory().iter().map(|used| used.access());
            match accesses
                .any(|how| only.contains(&how) || matches!(how, ReadWrite | ReadCondWrite))
            {
                true => Touch::Somewhere,
                false => Touch::None,
            }
        };
        Step {
            load: touch([Read, CondRead]),
            store: touch([Write, CondWrite]),
            ..Step::default()
        }
    }
}

/// `None` if `instruction`, which `decoder` has just read from `bytes`, has no copy.
fn form_of(
    instruction: &Instruction,
    bytes: &[u8],
    decoder: &Decoder,
    tallies: Tallies,
) -> Option<Form> {
    let repeats = || {
        (instruction.has_rep_prefix() || instruction.has_repne_prefix())
            && instruction.is_string_instruction()
    };
    match (instruction.flow_control(), instruction.memory_base()) {
        (FlowControl::Next, _) if !is_ordinary(instruction) => None,
        (FlowControl::Next, Register::EIP) => None,
        (FlowControl::Next, Register::RIP) if instruction.code() == Code::Lea_r64_m => {
            Some(Form::Address)
        }
        (FlowControl::Next, Register::RIP) => {
            let field = decoder
                .get_constant_offsets(instruction)
                .displacement_offset();
            rebase(instruction, bytes, field).map(Form::Rebased)
        }
        (FlowControl::Next, _) if tallies.has_accesses() && repeats() => {
            // With this prefix the count is in ECX.
            (!bytes.contains(&0x67)).then_some(Form::Repeated)
        }
        (FlowControl::Next, _) => Some(Form::Unchanged),
        _ => branch_kind(instruction).map(Form::Branch),
    }
}

/// Whether `instruction` does the same in the copy, which has its own descriptor tables and flags.
fn is_ordinary(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        M::Pushf | M::Pushfq | M::Popf | M::Popfq | M::Wrfsbase | M::Wrgsbase => false,
        M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Lar | M::Lsl | M::Verr | M::Verw => false,
        M::Lfs | M::Lgs | M::Lss => false,
        // A program runs these after another CPU has changed its code.
        M::Cpuid | M::Serialize => false,
        M::Mov | M::Push | M::Pop => {
            !(instruction.op0_register().is_segment_register()
                || instruction.op1_register().is_segment_register()
                || instruction.is_privileged())
        }
        _ => {
            let leaves_thread =
                |feature: &_| matches!(feature, CpuidFeature::SGX1 | CpuidFeature::UINTR);
            !(instruction.cpuid_features().iter().any(leaves_thread) || instruction.is_privileged())
        }
    }
}

/// Replaces an operand relative to RIP, whose displacement is at `field` in `bytes`.
fn rebase(instruction: &Instruction, bytes: &[u8], field: usize) -> Option<Rebased> {
    let mut copy = Rebased {
        bytes: [0; MAX_INSTRUCTION_LEN + 1],
        len: bytes.len() as u8,
        base: None,
    };
    copy.bytes[..bytes.len()].copy_from_slice(bytes);
    let modrm = bytes[field - 1] & 0x38;
    if let Ok(address) = i32::try_from(instruction.memory_displacement64()) {
        // A SIB byte that names no register goes before the displacement.
        copy.bytes.copy_within(field..bytes.len(), field + 1);
        copy.bytes[field - 1..][..2].copy_from_slice(&[modrm | 4, 0x25]);
        copy.bytes[field + 1..][..4].copy_from_slice(&address.to_le_bytes());
        copy.len += 1;
    } else {
        // Only CMPXCHG8B and CMPXCHG16B use one of these without naming it, and they name no other.
        let named = (0..instruction.op_count()).map(|operand| instruction.op_register(operand));
        let is_free = |number: &usize| {
            !(named.clone())
                .any(|named| named.is_gpr() && named.full_register().number() == *number)
        };
        let base = [RSI, RDI, RBX].into_iter().find(is_free)? as u8;
        (copy.bytes[field - 1], copy.base) = (0x80 | modrm | base, Some(base));
    }
    // A prefix that RIP ignores would select another register.
    let check = Decoder::new(64, copy.bytes(), DecoderOptions::AMD).decode();
    let base = check.memory_base();
    let is_same = check.code() == instruction.code()
        && check.memory_index() == Register::None
        && base.is_gpr().then(|| base.number() as u8) == copy.base;
    is_same.then_some(copy)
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
