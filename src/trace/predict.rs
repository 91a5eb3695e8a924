// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Works out what the next instruction will do, from the registers before it.

use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory,
    InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register,
};

use super::interpret::alu;
use super::step::{Step, Touch};
use crate::guest::{Cpu, Frame, Linear, Vcpu};
use crate::sample::{BranchKind, Ring};
use crate::spec::x86::{
    MAX_INSTRUCTION_LEN, MSR_CSTAR, MSR_LSTAR, MSR_SYSENTER_EIP, RCX, RDX, RFLAGS_RF, RSP,
    VECTOR_BP, VECTOR_GP, VECTOR_PF, VECTOR_UD,
};

/// What an instruction will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Prediction {
    /// It retires, unless its own data access faults.
    Step(Step),
    /// It loads SS, which hides the next instruction from breakpoints, so the two retire together.
    Pair(Step, Step),
    /// It raises the fault with this vector.
    Fault(u8),
    /// It waits for an interrupt, or leads where the registers do not tell.
    Unknown,
}

/// The instruction at `cpu`, or the vector of the fault that fetching it raises.
pub(crate) fn decode(memory: &Linear, cpu: &Cpu) -> Result<Instruction, u8> {
    let mut bytes = [0; MAX_INSTRUCTION_LEN];
    let len = memory.fetch(cpu.pc(), &mut bytes, cpu.ring);
    let mut decoder = Decoder::with_ip(cpu.bitness, &bytes[..len], cpu.rip, DecoderOptions::NONE);
    let instruction = decoder.decode();
    match decoder.last_error() {
        DecoderError::None => Ok(instruction),
        DecoderError::NoMoreBytes => Err(VECTOR_PF),
        _ => Err(VECTOR_UD),
    }
}

/// The number of instructions from the vCPU's next one up to and including a branch, at least 1 and
/// at most `limit`.
pub(crate) fn straight_line(vcpu: &dyn Vcpu, limit: u32) -> u32 {
    let mut cpu = *vcpu.cpu();
    let falls_through = |_: &u32| {
        decode(&vcpu.linear(), &cpu).is_ok_and(|instruction| {
            cpu.rip = instruction.next_ip();
            instruction.flow_control() == FlowControl::Next
        })
    };
    1 + (1..limit).take_while(falls_through).count() as u32
}

/// Predicts single instructions of any kind.
pub(super) struct Predictor(InstructionInfoFactory);

impl Predictor {
    pub(super) fn new() -> Self {
        Self(InstructionInfoFactory::new())
    }

    pub(super) fn predict(&mut self, vcpu: &dyn Vcpu, cpu: &Cpu) -> Prediction {
        let (first, instruction) = match self.step(vcpu, cpu) {
            Ok((step, instruction)) if loads_ss(&instruction) => (step, instruction),
            Ok((step, _)) => return Prediction::Step(step),
            Err(prediction) => return prediction,
        };
        let mut after = *cpu;
        after.rip = instruction.next_ip();
        let rsp = &mut after.registers.general[RSP];
        *rsp = rsp.wrapping_add_signed(instruction.stack_pointer_increment().into());
        match self.step(vcpu, &after) {
            // Processors differ on whether a second load hides a third instruction.
            Ok((second, next)) if !loads_ss(&next) => Prediction::Pair(first, second),
            _ => Prediction::Unknown,
        }
    }

    fn step(&mut self, vcpu: &dyn Vcpu, cpu: &Cpu) -> Result<(Step, Instruction), Prediction> {
        let instruction = decode(&vcpu.linear(), cpu).map_err(Prediction::Fault)?;
        let mut step = Step {
            pc: cpu.pc(),
            next: cpu.pc().wrapping_add(instruction.len() as u64),
            len: instruction.len() as u8,
            ring: cpu.ring,
            next_ring: cpu.ring,
            ..Step::default()
        };
        self.find_accesses(&instruction, cpu, &mut step);
        follow(vcpu, cpu, &instruction, &mut step)?;
        Ok((step, instruction))
    }

    fn find_accesses(&mut self, instruction: &Instruction, cpu: &Cpu, step: &mut Step) {
        let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
        if repeats && instruction.is_string_instruction() && cpu.registers.general[RCX] == 0 {
            return;
        }
        let options = InstructionInfoOptions::NO_REGISTER_USAGE;
        for used in self
            .0
            .info_options(instruction, options)
            .used_memory()
            .iter()
            .rev()
        {
            let address = used.virtual_address(0, |register, _, _| value(cpu, register));
            let touch = address.map_or(Touch::Somewhere, Touch::At);
            match used.access() {
                OpAccess::Read | OpAccess::CondRead => step.load = touch,
                OpAccess::Write | OpAccess::CondWrite => step.store = touch,
                OpAccess::ReadWrite | OpAccess::ReadCondWrite => {
                    (step.load, step.store) = (touch, touch);
                }
                _ => {}
            }
        }
    }
}

/// Whether `step`, from `cpu`, is an IRET that makes the next instruction pass its breakpoint.
pub(super) fn sets_resume_flag(memory: &Linear, cpu: &Cpu, step: &Step) -> bool {
    let far = (step.kind == Some(BranchKind::Far)).then(|| decode(memory, cpu));
    let size = match far
        .and_then(Result::ok)
        .map(|instruction| instruction.code())
    {
        Some(Code::Iretq) => 8,
        Some(Code::Iretd) => 4,
        _ => return false,
    };
    loaded(memory, step, 2 * size, size).is_ok_and(|flags| flags & RFLAGS_RF != 0)
}

/// A register's part in an address.
fn value(cpu: &Cpu, register: Register) -> Option<u64> {
    match register {
        Register::FS => Some(cpu.fs_base),
        Register::GS => Some(cpu.gs_base),
        Register::CS => Some(cpu.cs_base),
        _ if register.is_segment_register() => Some(0),
        _ if register.is_gpr() => {
            let full = cpu.registers.general[register.full_register().number()];
            Some(full & u64::MAX >> (64 - register.size() * 8))
        }
        _ => None,
    }
}

/// Fills in where `instruction` leads, if it is a branch.
fn follow(
    vcpu: &dyn Vcpu,
    cpu: &Cpu,
    instruction: &Instruction,
    step: &mut Step,
) -> Result<(), Prediction> {
    let memory = vcpu.linear();
    if let Some((next, ring)) = far_target(vcpu, cpu, instruction, step)? {
        (step.kind, step.taken) = (Some(BranchKind::Far), true);
        (step.next, step.next_ring) = (next, ring);
        return Ok(());
    }
    let direct = instruction.near_branch_target();
    let indirect = || match instruction.op0_kind() {
        OpKind::Register => value(cpu, instruction.op0_register()).ok_or(Prediction::Unknown),
        _ => loaded(&memory, step, 0, instruction.memory_size().size()),
    };
    let (kind, target) = match instruction.flow_control() {
        FlowControl::ConditionalBranch => (BranchKind::Conditional, direct),
        FlowControl::UnconditionalBranch => (BranchKind::DirectJump, direct),
        FlowControl::Call if instruction.is_call_near() => (BranchKind::DirectCall, direct),
        FlowControl::IndirectBranch => (BranchKind::IndirectJump, indirect()?),
        FlowControl::IndirectCall => (BranchKind::IndirectCall, indirect()?),
        FlowControl::Return => {
            let popped = instruction.stack_pointer_increment() - instruction.immediate16() as i32;
            (
                BranchKind::Return,
                loaded(&memory, step, 0, popped as usize)?,
            )
        }
        FlowControl::Exception => return Err(Prediction::Fault(VECTOR_UD)),
        _ => return Ok(()),
    };
    step.kind = Some(kind);
    step.taken = kind != BranchKind::Conditional || is_taken(instruction, cpu);
    if step.taken {
        step.next = cpu.cs_base.wrapping_add(target);
    }
    Ok(())
}

/// `size` bytes at `offset` from the address that `step` loads.
fn loaded(memory: &Linear, step: &Step, offset: usize, size: usize) -> Result<u64, Prediction> {
    let mut bytes = [0; 8];
    let (Touch::At(address), Some(part)) = (step.load, bytes.get_mut(..size)) else {
        return Err(Prediction::Unknown);
    };
    memory
        .read(address.wrapping_add(offset as u64), part, step.ring)
        .map_err(|_| Prediction::Fault(VECTOR_PF))?;
    Ok(u64::from_le_bytes(bytes))
}

/// Where `instruction` leads, if it loads CS.
fn far_target(
    vcpu: &dyn Vcpu,
    cpu: &Cpu,
    instruction: &Instruction,
    step: &Step,
) -> Result<Option<(u64, Ring)>, Prediction> {
    let memory = vcpu.linear();
    let general = &cpu.registers.general;
    let kernel = |entry: Option<u64>| entry.map(|entry| (entry, Ring::Kernel));
    let through = |selector: u64, offset: u64| {
        let code = cpu.descriptor(&memory, selector as u16)?;
        let base = if code.bitness() == 64 { 0 } else { code.base() };
        Some((
            base.wrapping_add(offset),
            Ring::of_selector(selector as u16),
        ))
    };
    let pointer = |size| {
        let selector = loaded(&memory, step, size, 2)?;
        Ok(through(selector, loaded(&memory, step, 0, size)?))
    };
    if cpu.ring == Ring::User && instruction.mnemonic() == Mnemonic::Hlt {
        return Err(Prediction::Fault(VECTOR_GP));
    }
    let target = match instruction.code() {
        Code::Syscall if cpu.bitness == 64 => kernel(vcpu.msr(MSR_LSTAR)),
        Code::Syscall => kernel(vcpu.msr(MSR_CSTAR)),
        Code::Sysenter => kernel(vcpu.msr(MSR_SYSENTER_EIP)),
        Code::Int3 => kernel(cpu.handler(&memory, VECTOR_BP)),
        Code::Int_imm8 => kernel(cpu.handler(&memory, instruction.immediate8())),
        Code::Sysretq => Some((general[RCX], Ring::User)),
        Code::Sysretd => Some((general[RCX] & 0xffff_ffff, Ring::User)),
        Code::Sysexitd => Some((general[RDX] & 0xffff_ffff, Ring::User)),
        Code::Iretq => Frame::at(&memory, general[RSP]).and_then(|f| through(f.cs.into(), f.rip)),
        Code::Retfq | Code::Retfq_imm16 | Code::Jmp_m1664 | Code::Call_m1664 => pointer(8)?,
        Code::Retfd | Code::Retfd_imm16 | Code::Jmp_m1632 | Code::Call_m1632 | Code::Iretd => {
            pointer(4)?
        }
        Code::Jmp_ptr1632 | Code::Call_ptr1632 => through(
            instruction.far_branch_selector().into(),
            instruction.far_branch32().into(),
        ),
        _ if cannot_be_followed(instruction) => None,
        _ => return Ok(None),
    };
    target.map(Some).ok_or(Prediction::Unknown)
}

fn loads_ss(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Pop)
        && instruction.op0_register() == Register::SS
}

fn cannot_be_followed(instruction: &Instruction) -> bool {
    use Mnemonic::{
        Hlt, Iret, Mwait, Mwaitx, Retf, Rsm, Sysexitq, Vmlaunch, Vmresume, Vmrun, Xbegin,
    };
    match instruction.mnemonic() {
        Hlt | Mwait | Mwaitx | Iret | Retf | Rsm | Sysexitq | Xbegin => true,
        Vmlaunch | Vmresume | Vmrun => true,
        _ => {
            instruction.is_jmp_far()
                || instruction.is_call_far()
                || instruction.is_jmp_far_indirect()
                || instruction.is_call_far_indirect()
        }
    }
}

fn is_taken(instruction: &Instruction, cpu: &Cpu) -> bool {
    // iced numbers the conditions as Jcc's opcodes do, after one for none.
    let code = (instruction.condition_code() as u8).checked_sub(1);
    let condition = code.is_none_or(|code| alu::condition(code, cpu.registers.rflags).1);
    let rcx = cpu.registers.general[RCX];
    let count = match instruction.mnemonic() {
        Mnemonic::Jrcxz => return rcx == 0,
        Mnemonic::Jecxz => return rcx as u32 == 0,
        Mnemonic::Jcxz => return rcx as u16 == 0,
        Mnemonic::Loop | Mnemonic::Loope | Mnemonic::Loopne => match instruction.code() {
            Code::Loop_rel8_64_RCX | Code::Loope_rel8_64_RCX | Code::Loopne_rel8_64_RCX => rcx,
            Code::Loop_rel8_32_CX | Code::Loope_rel8_32_CX | Code::Loopne_rel8_32_CX => {
                rcx & 0xffff
            }
            _ => rcx & 0xffff_ffff,
        },
        _ => return condition,
    };
    condition && count != 1
}
