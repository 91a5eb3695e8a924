// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The copy of one address space's code: its blocks, and the links between them.

use foldhash::HashMap;

use super::assembler::{Assembler, JUMP};
use super::code::PageNumber;
use super::layout::{self, CODE, TARGETS};
use super::marks::Reason;
use super::memory::{Part, SPACE_SIZE};
use super::pages::{Copied, Pages};
use super::tally::Style;

/// More than the bytes that one batch takes, or the stops for all blocks that can go at once.
const RESERVE: u32 = 1 << 20;
/// The most blocks that are dropped one by one, beyond the number that is in use. Each leaves a jump
/// to its successor.
const MOST_DROPPED: usize = 1024;
/// The most targets of indirect branches that share their low 16 bits.
const MOST_CHECKS: u8 = 32;

/// A block that has no copy, and is branched to.
#[derive(Clone, Copy)]
struct Missing {
    /// The offset of the stop that stands in for it.
    stop: u32,
    /// The index of the last such branch in [`Space::waiting`].
    last: u32,
}

pub(super) struct Space {
    /// The guest's top-level page table.
    pub(super) root: u64,
    /// When it was last entered, by the translator's count.
    pub(super) used: u64,
    pub(super) pages: Pages,
    pub(super) out: Assembler,
    missing: HashMap<u64, Missing>,
    /// The page for their stops, which seldom run.
    stops: Option<PageNumber>,
    /// The offset of a displacement that leads to a stop, and the index of the one before it.
    waiting: Vec<(u32, Option<u32>)>,
    /// By the low bits of a target, the offset of the first check for one, and the number of checks.
    checks: HashMap<u16, (u32, u8)>,
    dropped: usize,
}

impl Space {
    /// An empty copy, in a `part` that is zero.
    pub(super) fn new(root: u64, style: Style, part: Part) -> Self {
        layout::build(part);
        // A target that has no check leads here.
        let mut out = Assembler::new(style);
        out.start_check(0);
        out.stop(Reason::Missing);
        out.code.flush(part);
        Self {
            root,
            used: 0,
            pages: Pages::default(),
            out,
            missing: HashMap::default(),
            stops: None,
            waiting: Vec::new(),
            checks: HashMap::default(),
            dropped: 0,
        }
    }

    /// Whether it has to start afresh.
    pub(super) fn is_full(&self) -> bool {
        let outdated = self.pages.outdated.len();
        self.out.code.end() as usize + 5 * outdated > (SPACE_SIZE as u32 - RESERVE) as usize
            || self.pages.is_full()
            || self.dropped + outdated > self.pages.blocks() + MOST_DROPPED
    }

    /// About the bytes of the host's memory that it takes.
    pub(super) fn size(&self) -> usize {
        const TABLES: usize = 300 << 10;
        const SLOT: usize = 20;
        let slots = self.missing.capacity() + self.checks.capacity();
        let links = SLOT * slots + size_of_val(&self.waiting[..]);
        TABLES + links + self.out.code.size() + size_of_val(&self.out.sites[..]) + self.pages.size()
    }

    /// Takes in the `block` at `pc`, and links the branches that wait for it.
    pub(super) fn insert(&mut self, pc: u64, block: Copied, part: Part) {
        self.pages.add_block(pc, block);
        let mut next = self.missing.remove(&pc).map(|missing| missing.last);
        while let Some((field, before)) = next.map(|index| self.waiting[index as usize]) {
            self.out.code.link(field, block.offset, part);
            next = before;
        }
    }

    /// Makes the displacement at `field` lead to the copy of `pc`, or for now to a stop.
    pub(super) fn link(&mut self, field: u32, pc: u64, part: Part) {
        if let Some(block) = self.pages.block(pc) {
            return self.out.code.link(field, block.offset, part);
        }
        let before = self.missing.get(&pc).copied();
        let stop = before.map_or_else(|| self.add_stop(pc, part), |missing| missing.stop);
        let last = self.waiting.len() as u32;
        self.missing.insert(pc, Missing { stop, last });
        self.waiting
            .push((field, before.map(|missing| missing.last)));
        self.out.code.link(field, stop, part);
    }

    fn add_stop(&mut self, pc: u64, part: Part) -> u32 {
        self.out.code.open(&mut self.stops, 5, part);
        let offset = self.out.offset();
        self.out.begin(pc);
        self.out.stop(Reason::Missing);
        offset
    }

    /// Appends a check for `pc`, in front of those that share its place in the table.
    pub(super) fn add_check(&mut self, pc: u64, part: Part) {
        let (first, count) = self.checks.entry(pc as u16).or_insert((CODE, 0));
        let next = if *count < MOST_CHECKS { *first } else { CODE };
        (*first, *count) = (self.out.offset(), *count % MOST_CHECKS + 1);
        part.write(
            TARGETS + 4 * u32::from(pc as u16),
            &(*first - CODE).to_le_bytes(),
        );
        self.out.check_target(pc, next);
    }

    /// The offset to which an indirect branch to `pc` goes.
    pub(super) fn first_check(&self, pc: u64) -> u32 {
        self.checks
            .get(&(pc as u16))
            .map_or(CODE, |(first, _)| *first)
    }

    /// Wipes the blocks whose code has changed or gone. Each becomes a branch to a missing one.
    pub(super) fn drop_outdated(&mut self, part: Part) {
        let outdated = std::mem::take(&mut self.pages.outdated);
        for (pc, block) in &outdated {
            part.write(
                block.offset,
                &[JUMP, &vec![0; usize::from(block.size) - 1]].concat(),
            );
            self.link(block.offset + 1, *pc, part);
        }
        if !outdated.is_empty() {
            self.dropped += outdated.len();
            self.out.code.flush(part);
        }
    }
}
