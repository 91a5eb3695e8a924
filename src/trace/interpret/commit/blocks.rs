// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps decoded runs of instructions from one burst to the next.
//!
//! The guest may change its code at any time, so each run of the executor compares a block with
//! memory before it first uses it.

use std::ops::Range;

use vm_memory::GuestMemory;
use zerocopy::IntoBytes;

use super::super::compile::Compiler;
use super::super::op::{Action, Op, Operand};
use super::plain::Plain;
use super::ram::Ram;
use crate::spec::x86::MAX_INSTRUCTION_LEN;

/// The most instructions in a block, and the most aligned quadwords that those lie in.
const BLOCK_OPS: usize = 16;
const BLOCK_WORDS: usize = BLOCK_OPS * MAX_INSTRUCTION_LEN / 8 + 2;
/// When any of these is used up, all blocks are forgotten.
const OPS: usize = 8192;
const WORDS: usize = 8192;
const BLOCKS: usize = 2048;
/// The most blocks that one run decodes. Later runs get further.
const NEW_BLOCKS: usize = 512;
const SLOTS: usize = 8192;
/// The slots in which a block may be found.
const PROBES: usize = 4;

/// The instructions that the executor runs, and that a forecast does not.
#[derive(Clone, Copy, Debug)]
pub(super) enum System {
    /// CLI, as interrupts are closed already, and LFENCE, as nothing runs out of order.
    NoEffect,
    Pushf,
    Rdtsc,
    Rdmsr,
    Wrmsr,
    Rdpmc,
}

/// The [`System`] instruction at the start of `code`, and its length.
pub(super) fn system(code: &[u8]) -> Option<(System, u8)> {
    Some(match code {
        [0xfa, ..] => (System::NoEffect, 1),
        [0x0f, 0xae, 0xe8, ..] => (System::NoEffect, 3),
        [0x9c, ..] => (System::Pushf, 1),
        [0x0f, 0x30, ..] => (System::Wrmsr, 2),
        // Linux pads WRMSR with a prefix, to the length of WRMSRNS.
        [0x3e, 0x0f, 0x30, ..] => (System::Wrmsr, 3),
        [0x0f, 0x31, ..] => (System::Rdtsc, 2),
        [0x0f, 0x32, ..] => (System::Rdmsr, 2),
        [0x0f, 0x33, ..] => (System::Rdpmc, 2),
        _ => return None,
    })
}

/// The instruction that ends a block, if that is not a [`Plain`] one.
#[derive(Clone, Copy, Debug)]
pub(super) enum End {
    /// There is none, and the next block follows.
    Open,
    Other(Op),
    /// With its length.
    System(System, u8),
    /// The vCPU has to run it.
    Stop,
}

struct Block {
    pc: u64,
    /// The last run that found `words` around `pc`.
    epoch: u64,
    words: Range<usize>,
    ops: Range<usize>,
    end: End,
}

pub(super) struct Blocks {
    compiler: Compiler,
    epoch: u64,
    /// How many more blocks this run may decode.
    allowance: usize,
    blocks: Vec<Block>,
    words: Vec<u64>,
    ops: Vec<Plain>,
    /// Indices into `blocks`, by address.
    slots: Box<[u16; SLOTS]>,
}

impl Blocks {
    pub(super) fn new() -> Self {
        Self {
            compiler: Compiler::new(),
            epoch: 0,
            allowance: 0,
            blocks: Vec::with_capacity(BLOCKS),
            words: Vec::with_capacity(WORDS),
            ops: Vec::with_capacity(OPS),
            slots: Box::new([0; SLOTS]),
        }
    }

    pub(super) fn start(&mut self) {
        (self.epoch, self.allowance) = (self.epoch + 1, NEW_BLOCKS);
    }

    /// The code that is at `pc` now.
    #[inline(always)]
    pub(super) fn get<M: GuestMemory>(
        &mut self,
        pc: u64,
        ram: &mut Ram<M>,
    ) -> Option<(&[Plain], &End)> {
        let found = probes(pc)
            .map(|slot| usize::from(self.slots[slot]))
            .find(|index| (self.blocks.get(*index)).is_some_and(|block| block.pc == pc));
        let mut is_current = |block: &Block| {
            let mut words = (0..).zip(&self.words[block.words.clone()]);
            block.epoch == self.epoch
                || words.all(|(n, word)| ram.fetch((pc & !7).wrapping_add(8 * n)) == Some(*word))
        };
        let index = match found {
            Some(index) if is_current(&self.blocks[index]) => index,
            _ => self.add(pc, ram)?,
        };
        let block = &mut self.blocks[index];
        block.epoch = self.epoch;
        Some((&self.ops[block.ops.clone()], &block.end))
    }

    /// Decodes the block at `pc`, and returns its index.
    #[cold]
    #[inline(never)]
    fn add<M: GuestMemory>(&mut self, pc: u64, ram: &mut Ram<M>) -> Option<usize> {
        self.allowance = self.allowance.checked_sub(1)?;
        if self.blocks.len() == BLOCKS
            || self.ops.len() + BLOCK_OPS > OPS
            || self.words.len() + BLOCK_WORDS > WORDS
        {
            self.blocks.clear();
            self.words.clear();
            self.ops.clear();
        }
        let block = self.decode(pc, &mut |address| ram.fetch(address))?;
        let taken = |slot: &usize| {
            let other = self.blocks.get(usize::from(self.slots[*slot]));
            other.is_some_and(|other| other.pc != pc && probes(other.pc).any(|at| at == *slot))
        };
        let slot = probes(pc).find(|slot| !taken(slot)).or(probes(pc).next())?;
        self.slots[slot] = self.blocks.len() as u16;
        self.blocks.push(block);
        Some(self.blocks.len() - 1)
    }

    fn decode(&mut self, pc: u64, fetch: &mut dyn FnMut(u64) -> Option<u64>) -> Option<Block> {
        let (mut words, mut fetched) = ([0; BLOCK_WORDS], 0);
        let (first_op, mut offset, mut end) = (self.ops.len(), pc as usize % 8, End::Open);
        let address = |offset: usize| (pc & !7).wrapping_add(offset as u64);
        while self.ops.len() - first_op < BLOCK_OPS {
            while 8 * fetched < offset + MAX_INSTRUCTION_LEN
                && let Some(word) = fetch(address(8 * fetched))
            {
                (words[fetched], fetched) = (word, fetched + 1);
            }
            let code = words[..fetched]
                .as_bytes()
                .get(offset..)
                .filter(|_| fetched > 0)?;
            let op = (self.compiler.compile(code, address(offset))).unwrap_or_default();
            let plain = Plain::of(&op, address(offset));
            offset += usize::from(op.len);
            let Some(plain) = plain else {
                end = match system(code) {
                    Some((system, len)) => End::System(system, len),
                    None if is_certain(&op) => End::Other(op),
                    None => End::Stop,
                };
                break;
            };
            self.ops.push(plain);
            if matches!(op.action, Action::Jump | Action::Call | Action::Return) {
                break;
            }
        }
        let first_word = self.words.len();
        self.words.extend(&words[..fetched.min(offset / 8 + 1)]);
        Some(Block {
            pc,
            epoch: self.epoch,
            words: first_word..self.words.len(),
            ops: first_op..self.ops.len(),
            end,
        })
    }
}

#[inline]
fn probes(pc: u64) -> impl Iterator<Item = usize> {
    let home = (pc.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 51) as usize;
    (0..PROBES).map(move |probe| (home + probe) % SLOTS)
}

/// Whether known inputs give `op` known outputs, through at most one load and one store.
fn is_certain(op: &Op) -> bool {
    match op.action {
        Action::Stop | Action::Opaque { .. } | Action::Simd { .. } => false,
        // PUSHF with a prefix.
        Action::Push => op.operands[0] != Operand::None,
        _ => true,
    }
}
