// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Writes the copy of one block.

use iced_x86::{Instruction, Mnemonic as M, OpKind, Register};

use super::assembler::{Assembler, JUMP};
use super::decode::{Block, Decoded, Form, Text};
use super::flags::overwrites_flags;
use super::history::Site;
use super::marks::Mark;
use super::tally::KINDS;
use crate::sample::BranchKind;
use crate::spec::x86::RAX;

const JRCXZ: u8 = 0xe3;

/// A branch in the copy that has to lead to the copy of an address.
#[derive(Clone, Copy)]
pub(super) struct Link {
    /// The offset of its displacement.
    pub(super) field: u32,
    pub(super) pc: u64,
}

/// What follows a block.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sequel {
    /// It runs on into this address, whose copy has to come next or be jumped to.
    Next(u64),
    /// It ends in a call, which returns to this address.
    Return(u64),
    None,
}

/// Copies `block`, which was read from `text`, and adds its direct branches to `links`.
pub(super) fn copy(
    block: &Block,
    text: Text,
    links: &mut Vec<Link>,
    out: &mut Assembler,
) -> Sequel {
    if text.is_volatile {
        out.verify(&text.bytes[..block.len]);
    }
    for run in
        (block.instructions).split_inclusive(|decoded| matches!(decoded.form, Form::Branch(_)))
    {
        if let Some(sequel) = copy_run(run, text, links, out) {
            return sequel;
        }
    }
    let Some(reason) = block.stop else {
        settle(out);
        return Sequel::Next(out.state().pc);
    };
    out.stop(reason);
    Sequel::None
}

/// Copies instructions of which only the last may branch. `None` if they run on into the next.
fn copy_run(
    run: &[Decoded],
    text: Text,
    links: &mut Vec<Link>,
    out: &mut Assembler,
) -> Option<Sequel> {
    let mut counts = [0; KINDS.len()];
    for decoded in run {
        (decoded.certain().iter()).for_each(|number| counts[number] += 1);
    }
    // A count is cheapest where a register is free, or just before the flags are overwritten anyway.
    let mut cheap = None;
    if out.state().borrowed != 0 {
        out.count(counts, false);
        out.give_back();
    } else {
        cheap = run
            .iter()
            .position(|decoded| overwrites_flags(&decoded.instruction));
    }
    for (index, decoded) in run.iter().enumerate() {
        if Some(index) == cheap {
            out.count(counts, true);
        }
        let instruction = &decoded.instruction;
        let bytes = &text.bytes[(instruction.ip() - text.pc) as usize..][..instruction.len()];
        match decoded.form {
            Form::Unchanged => out.emit([bytes]),
            Form::Address => {
                let register = instruction.op0_register().number();
                out.set(register, instruction.memory_displacement64());
            }
            Form::Rebased(rebased) => {
                if let Some(base) = rebased.base {
                    out.borrow(base.into());
                    out.set(base.into(), instruction.next_ip());
                }
                out.emit([rebased.bytes()]);
            }
            Form::Branch(kind) if kind != BranchKind::Conditional => {
                return Some(unconditional(decoded, kind, links, out));
            }
            Form::Branch(_) | Form::Repeated => {
                links.push(match decoded.form {
                    Form::Repeated => repeated(decoded, bytes, out),
                    _ => conditional(decoded, out),
                });
                settle(out);
                break;
            }
        }
        out.retire(decoded.certain(), bytes.len());
        out.give_back();
    }
    None
}

/// Counts what is owed, and gives the registers back, as the start of a block demands.
fn settle(out: &mut Assembler) {
    out.count(out.state().owed, false);
    out.give_back();
}

fn site(instruction: &Instruction, kind: BranchKind) -> Site {
    let (from, is_direct) = (
        instruction.ip(),
        instruction.op0_kind() == OpKind::NearBranch64,
    );
    Site {
        from,
        reach: is_direct.then(|| instruction.near_branch64().wrapping_sub(from).cast_signed()),
        kind,
    }
}

/// Follows a direct branch that has just been taken from the state `before`.
fn take(decoded: &Decoded, kind: BranchKind, before: Mark, out: &mut Assembler) -> Link {
    let pc = decoded.instruction.near_branch64();
    out.resume(Mark { pc, ..before });
    out.retire(decoded.events[1], 0);
    out.log(site(&decoded.instruction, kind));
    settle(out);
    Link {
        field: out.branch(JUMP),
        pc,
    }
}

fn unconditional(
    decoded: &Decoded,
    kind: BranchKind,
    links: &mut Vec<Link>,
    out: &mut Assembler,
) -> Sequel {
    let instruction = &decoded.instruction;
    let site = site(instruction, kind);
    if kind == BranchKind::Return {
        out.borrow(RAX);
        match instruction.stack_pointer_increment() {
            // pop rax
            8 => out.emit([&[0x58]]),
            // mov rax, [rsp]; lea rsp, [rsp + bytes]
            bytes => out.emit([
                &[0x48, 0x8b, 0x04, 0x24, 0x48, 0x8d, 0xa4, 0x24],
                &bytes.to_le_bytes(),
            ]),
        }
    } else if site.reach.is_none() {
        load_target(instruction, out);
    }
    let mut sequel = Sequel::None;
    if matches!(kind, BranchKind::DirectCall | BranchKind::IndirectCall) {
        out.push(instruction.next_ip());
        sequel = Sequel::Return(instruction.next_ip());
    }
    if site.reach.is_some() {
        links.push(take(decoded, kind, out.state(), out));
    } else {
        out.lead_to_rax();
        out.retire(decoded.certain(), 0);
        out.log(site);
        out.count(out.state().owed, false);
        out.look_up_target();
    }
    sequel
}

fn conditional(decoded: &Decoded, out: &mut Assembler) -> Link {
    const KIND: BranchKind = BranchKind::Conditional;
    let instruction = &decoded.instruction;
    let condition = (instruction.condition_code() as u8).wrapping_sub(1);
    let is_jcc = instruction.is_jcc_short_or_near();
    let is_logged = out.records(&site(instruction, KIND)).is_some();
    if is_jcc && !is_logged && decoded.events[0] == decoded.events[1] {
        let mut counts = out.state().owed;
        (decoded.certain().iter()).for_each(|number| counts[number] += 1);
        out.count(counts, false);
        out.give_back();
        let field = out.branch(&[0x0f, 0x80 | condition]);
        out.retire(decoded.certain(), instruction.len());
        return Link {
            field,
            pc: instruction.near_branch64(),
        };
    }

    // Each way has work of its own. The one not taken comes last, so that the next block can follow.
    let before = out.state();
    let skip = if is_jcc {
        out.branch(&[0x0f, 0x80 | condition ^ 1])
    } else {
        let opcode = match instruction.mnemonic() {
            M::Loopne => 0xe0,
            M::Loope => 0xe1,
            M::Loop => 0xe2,
            _ => JRCXZ,
        };
        out.emit([&[opcode, 5]]);
        out.retire(decoded.events[0], instruction.len());
        out.branch(JUMP)
    };
    let branch = take(decoded, KIND, before, out);
    out.code.link_new(skip, out.code.offset());
    out.resume(before);
    out.retire(decoded.events[0], instruction.len());
    branch
}

/// With a count of zero, a repeated instruction makes no access.
fn repeated(decoded: &Decoded, bytes: &[u8], out: &mut Assembler) -> Link {
    let before = out.state();
    out.emit([&[JRCXZ, bytes.len() as u8 + 5], bytes]);
    out.retire(decoded.events[1], bytes.len());
    let (after, skip) = (out.state(), out.branch(JUMP));
    out.resume(before);
    out.retire(decoded.events[0], bytes.len());
    settle(out);
    let branch = Link {
        field: out.branch(JUMP),
        pc: after.pc,
    };
    out.code.link_new(skip, out.code.offset());
    out.resume(after);
    branch
}

/// Borrows RAX, and moves the operand of an indirect branch there.
fn load_target(instruction: &Instruction, out: &mut Assembler) {
    out.borrow(RAX);
    if instruction.op0_kind() == OpKind::Register {
        let number = instruction.op0_register().number() as u8;
        return out.emit([&[0x48 | number >> 3, 0x8b, 0xc0 | number & 7]]);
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
    out.emit([
        segment,
        &[rex, 0x8b, modrm, sib],
        &(displacement as u32).to_le_bytes(),
    ]);
}
