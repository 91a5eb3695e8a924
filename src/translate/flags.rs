// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Lets a copy count with a single ADD, and keeps the flags of that ADD from the program.
//!
//! The ADD goes just before an instruction that overwrites the flags anyway. If the vCPU stops between
//! the two, the program's own flags are lost. So that instruction is completed here, before a signal
//! handler or a debugger can look.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic as M, OpKind, Register};

use crate::guest::{Cpu, Linear};
use crate::sample::Ring;
use crate::spec::x86::{MAX_INSTRUCTION_LEN, PAGE_SIZE};
use crate::trace::alu;

/// Whether `instruction` writes all status flags, reads none, and cannot fault.
pub(super) fn overwrites_flags(instruction: &Instruction) -> bool {
    matches!(
        instruction.mnemonic(),
        M::Add | M::Sub | M::Cmp | M::Neg | M::And | M::Or | M::Xor | M::Test
    ) && ![instruction.op0_kind(), instruction.op1_kind()].contains(&OpKind::Memory)
}

/// The number of the whole register, and the position of this part in it.
fn place(register: Register) -> (usize, u32) {
    let is_high = (Register::AH..=Register::BH).contains(&register);
    (register.full_register().number(), 8 * u32::from(is_high))
}

/// Runs the next instruction of `cpu`, if it [overwrites the flags](overwrites_flags).
pub(super) fn complete(cpu: &mut Cpu, memory: &Linear) -> Option<()> {
    let mut bytes = [0; MAX_INSTRUCTION_LEN];
    let in_page = bytes.len().min((PAGE_SIZE - cpu.rip % PAGE_SIZE) as usize);
    let len = [bytes.len(), in_page]
        .into_iter()
        .find(|&len| memory.read(cpu.rip, &mut bytes[..len], Ring::User).is_ok())?;
    let instruction = Decoder::with_ip(64, &bytes[..len], cpu.rip, DecoderOptions::NONE).decode();
    (overwrites_flags(&instruction) && cpu.paging.is_canonical(instruction.next_ip()))
        .then_some(())?;

    let (general, target) = (&mut cpu.registers.general, instruction.op0_register());
    let size = target.size() as u8;
    let read = |register| general[place(register).0] >> place(register).1 & alu::mask(size);
    let (a, b) = match instruction.try_immediate(1) {
        _ if instruction.mnemonic() == M::Neg => (0, read(target)),
        Ok(immediate) => (read(target), immediate & alu::mask(size)),
        Err(_) => (read(target), read(instruction.op1_register())),
    };
    let (result, flags) = match instruction.mnemonic() {
        M::Add => alu::add(a, b, false, size),
        M::And | M::Test => alu::logic(a & b, size),
        M::Or => alu::logic(a | b, size),
        M::Xor => alu::logic(a ^ b, size),
        _ => alu::subtract(a, b, false, size),
    };
    if !matches!(instruction.mnemonic(), M::Cmp | M::Test) {
        let (number, shift) = place(target);
        // A doubleword's write clears the rest of the register.
        let kept = if size < 4 {
            !(alu::mask(size) << shift)
        } else {
            0
        };
        general[number] = general[number] & kept | (result & alu::mask(size)) << shift;
    }
    cpu.registers.rflags = flags.applied_to(cpu.registers.rflags);
    cpu.rip = instruction.next_ip();
    Some(())
}
