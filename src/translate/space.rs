// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The copy of one address space's code: its blocks, and the links between them.

use std::collections::{HashMap, VecDeque};

use super::assembler::{Assembler, Mark, Reason, displacement};
use super::block::{Copier, MOST_BYTES, is_cut_short};
use super::layout::{self, CODE, TARGETS};
use super::memory::{Part, SPACE_SIZE};
use super::pages::Pages;
use super::tally::Tallies;
use crate::spec::x86::{MAX_INSTRUCTION_LEN, PAGE_SIZE};

/// A missing block costs an exit, so about this many instructions that may follow are copied with it.
const BATCH: usize = 96;
/// More than the bytes that one batch takes.
const BATCH_SIZE: u32 = 64 << 10;
/// The most targets of indirect branches that share their low 16 bits.
const MOST_CHECKS: u8 = 32;

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub(super) offset: u32,
    /// Its first instruction has no copy.
    pub(super) is_empty: bool,
    /// An indirect branch finds it.
    is_target: bool,
}

/// What to copy next.
#[derive(Clone, Copy)]
struct Wanted {
    pc: u64,
    as_target: bool,
}

pub(super) struct Space {
    /// The guest's top-level page table.
    pub(super) root: u64,
    /// When it was last entered, by the translator's count.
    pub(super) used: u64,
    pub(super) tallies: Tallies,
    pub(super) pages: Pages,
    blocks: HashMap<u64, Block>,
    /// For a block that is missing, the offsets of the displacements that are to lead to it.
    waiting: HashMap<u64, Vec<u32>>,
    /// By the low bits of a target, the offset of the first check for one, and the number of checks.
    checks: HashMap<u16, (u32, u8)>,
    marks: Vec<Mark>,
    /// The offset after the last instruction.
    end: u32,
}

impl Space {
    /// An empty copy, in a `part` that is zero.
    pub(super) fn new(root: u64, tallies: Tallies, pages: Pages, part: Part) -> Self {
        layout::build(part);
        let mut marks = Vec::new();
        // A target that has no check leads here.
        let mut out = Assembler::new(CODE, &mut marks);
        out.start_check();
        out.stop(Reason::Indirect);
        part.write(CODE, &out.bytes);
        Self {
            root,
            used: 0,
            tallies,
            pages,
            blocks: HashMap::new(),
            waiting: HashMap::new(),
            checks: HashMap::new(),
            end: out.offset(),
            marks,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.end + BATCH_SIZE > SPACE_SIZE as u32 || self.pages.is_full()
    }

    /// About the bytes of the host's memory that it takes.
    pub(super) fn size(&self) -> usize {
        const TABLES: usize = 300 << 10;
        let links = 48 * self.blocks.len() + 96 * self.waiting.len() + 24 * self.checks.len();
        let code = (self.end - CODE) as usize + size_of_val(&self.marks[..]);
        TABLES + links + code + self.pages.len() * PAGE_SIZE as usize
    }

    /// The way back from `offset`, if that is in the code.
    pub(super) fn mark(&self, offset: u64) -> Option<Mark> {
        let after = self
            .marks
            .partition_point(|mark| u64::from(mark.offset) <= offset);
        self.marks[..after]
            .last()
            .copied()
            .filter(|_| offset < self.end.into())
    }

    pub(super) fn block(&self, pc: u64, as_target: bool) -> Option<Block> {
        (self.blocks.get(&pc).copied()).filter(|block| block.is_target || !as_target)
    }

    /// Whether all of the instruction at `pc` lies in known pages.
    fn knows(&self, pc: u64) -> bool {
        !is_cut_short(self.pages.code(pc, &mut [0; MAX_INSTRUCTION_LEN]))
    }

    /// Copies the block at `pc`, if that is in known pages, and some that may follow it.
    pub(super) fn extend(&mut self, pc: u64, as_target: bool, copier: &mut Copier, part: Part) {
        if let Some(block) = self.blocks.get_mut(&pc) {
            // Its check may have made way for others.
            block.is_target = false;
        }
        let mut marks = std::mem::take(&mut self.marks);
        let mut batch = Batch {
            out: Assembler::new(self.end, &mut marks),
            wanted: VecDeque::from([Wanted { pc, as_target }]),
            branches: Vec::new(),
            copied: 0,
            space: self,
            copier,
            part,
        };
        while let Some(wanted) = batch.wanted.pop_front().filter(|_| batch.copied < BATCH) {
            batch.add(wanted);
        }
        batch.finish();
        self.marks = marks;
    }
}

/// Blocks that are copied together.
struct Batch<'a> {
    space: &'a mut Space,
    copier: &'a mut Copier,
    part: Part<'a>,
    out: Assembler<'a>,
    wanted: VecDeque<Wanted>,
    /// The offsets of displacements, and the addresses to whose copies they are to lead.
    branches: Vec<(u32, u64)>,
    copied: usize,
}

impl Batch<'_> {
    fn add(&mut self, Wanted { pc, as_target }: Wanted) {
        if self.space.block(pc, as_target).is_some() || !self.space.knows(pc) {
            return;
        }
        if as_target {
            self.add_check(pc);
        }
        let mut next = Some(pc);
        while let Some(pc) = next {
            self.out.state = Mark {
                pc,
                ..Mark::default()
            };
            let is_new = !self.space.blocks.contains_key(&pc) && self.space.knows(pc);
            next = match is_new && self.copied < BATCH {
                true => self.copy(pc),
                false => self.jump(pc),
            };
        }
        if let Some(block) = self.space.blocks.get_mut(&pc) {
            block.is_target |= as_target;
        }
    }

    /// Puts a check for `pc` in front of those that share its place in the table.
    fn add_check(&mut self, pc: u64) {
        let (first, count) = self.space.checks.entry(pc as u16).or_insert((CODE, 0));
        let next = if *count < MOST_CHECKS { *first } else { CODE };
        (*first, *count) = (self.out.offset(), *count % MOST_CHECKS + 1);
        (self.part).write(
            TARGETS + 4 * u32::from(pc as u16),
            &(*first - CODE).to_le_bytes(),
        );
        self.out.check_target(pc, next);
    }

    /// Returns the address whose copy has to follow.
    fn copy(&mut self, pc: u64) -> Option<u64> {
        let (offset, mut buffer) = (self.out.offset(), [0; MOST_BYTES]);
        let code = self.space.pages.code(pc, &mut buffer);
        let exits = (self.copier).copy(code, pc, self.space.tallies, &mut self.out);
        let block = Block {
            offset,
            is_empty: exits.len == 0,
            is_target: false,
        };
        self.space.blocks.insert(pc, block);
        for field in self.space.waiting.remove(&pc).unwrap_or_default() {
            self.part.write(field, &displacement(field, offset));
        }
        self.copied += exits.len.max(1);
        let direct = exits.branches.into_iter().flatten();
        self.branches.extend(direct.clone());
        let targets = direct
            .map(|(_, pc)| (pc, false))
            .chain(exits.resumes.map(|pc| (pc, true)));
        self.wanted
            .extend(targets.map(|(pc, as_target)| Wanted { pc, as_target }));
        exits.next
    }

    fn jump(&mut self, pc: u64) -> Option<u64> {
        self.branches.push((self.out.branch(&[0xe9]), pc));
        None
    }

    /// Links each branch to its block, or else to a stop, and writes all into the copy.
    fn finish(mut self) {
        let start = self.space.end;
        for (field, pc) in self.branches {
            let target = self.space.blocks.get(&pc).map_or_else(
                || {
                    self.space.waiting.entry(pc).or_default().push(field);
                    let offset = self.out.offset();
                    self.out.state = Mark {
                        pc,
                        ..Mark::default()
                    };
                    self.out.stop(Reason::Missing);
                    offset
                },
                |block| block.offset,
            );
            self.out.bytes[(field - start) as usize..][..4]
                .copy_from_slice(&displacement(field, target));
        }
        self.part.write(start, &self.out.bytes);
        self.space.end = self.out.offset();
    }
}
