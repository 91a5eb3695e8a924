// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Copies a missing block, and with it those that are likely to follow, as each miss costs an exit.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::assembler::{Assembler, JUMP};
use super::block::{Link, Sequel, copy};
use super::decode::Block;
use super::memory::Part;
use super::pages::{Copied, LONGEST_TEXT};
use super::space::Space;
use crate::guest::Physical;
use crate::spec::x86::PAGE_SIZE;

/// About the instructions in one batch.
const BATCH: usize = 128;

/// The bytes that are kept free after a block: for a check for a target, and a jump.
const SPARE: u32 = 48;
/// A page with fewer bytes free is full.
const LEAST_ROOM: u32 = 128;

/// The copy that a batch extends, its memory, and the guest's.
pub(super) struct Job<'a> {
    pub(super) space: &'a mut Space,
    pub(super) part: Part<'a>,
    pub(super) memory: &'a dyn Physical,
}

/// What batches reuse.
pub(super) struct Copier {
    block: Block,
    /// The targets of jumps. They go first and in order, so that a function's loops stay together.
    jumped_to: BinaryHeap<Reverse<u64>>,
    called: VecDeque<u64>,
    links: Vec<Link>,
    copied: usize,
}

impl Copier {
    pub(super) fn new() -> Self {
        Self {
            block: Block::new(),
            jumped_to: BinaryHeap::new(),
            called: VecDeque::new(),
            links: Vec::new(),
            copied: 0,
        }
    }

    /// Starts at `pc`, which an indirect branch has to find if it is wanted `as_target`.
    pub(super) fn extend(&mut self, job: &mut Job, pc: u64, as_target: bool) {
        self.copied = 0;
        self.add_run(job, pc, as_target);
        while self.copied < BATCH
            && let Some(pc) =
                (self.jumped_to.pop().map(|pc| pc.0)).or_else(|| self.called.pop_front())
        {
            self.add_run(job, pc, false);
        }
        self.jumped_to.clear();
        self.called.clear();
        for Link { field, pc } in self.links.drain(..) {
            job.space.link(field, pc, job.part);
        }
        job.space.out.code.flush(job.part);
    }

    /// Copies the block at `pc`, and those that follow it in the program.
    fn add_run(&mut self, job: &mut Job, mut pc: u64, mut as_target: bool) {
        let is_wanted = as_target || job.space.pages.block(pc).is_none();
        let Some(page) = is_wanted.then(|| job.space.pages.copy_of(pc)).flatten() else {
            return;
        };
        job.space.out.code.open(page, LEAST_ROOM, job.part);
        let mut is_reached = false;
        loop {
            if as_target {
                job.space.add_check(pc, job.part);
            }
            let known = self.links.len();
            let Some(sequel) = self.add_block(job, pc, as_target) else {
                if is_reached || as_target {
                    let field = job.space.out.branch(JUMP);
                    self.links.push(Link { field, pc });
                }
                return;
            };
            let targets = self.links[known..].iter().map(|link| link.pc);
            match sequel {
                Sequel::Return(_) => self.called.extend(targets),
                _ => self.jumped_to.extend(targets.map(Reverse)),
            }
            let mut is_found = |pc| {
                job.space
                    .pages
                    .block(pc)
                    .is_some_and(|block| block.is_target)
            };
            (pc, as_target, is_reached) = match sequel {
                Sequel::Next(next) => (next, false, true),
                Sequel::Return(address) if !is_found(address) => (address, true, false),
                _ => return,
            };
        }
    }

    /// `None` if it has a copy already, or gets none in this batch.
    fn add_block(&mut self, job: &mut Job, pc: u64, as_target: bool) -> Option<Sequel> {
        let (space, part, memory) = (&mut *job.space, job.part, job.memory);
        if let Some(block) = space.pages.block(pc) {
            block.is_target |= as_target;
            return None;
        }
        let mut buffer = [0; LONGEST_TEXT];
        let text = (self.copied < BATCH).then(|| space.pages.text(pc, &mut buffer, memory))??;
        self.block.read(text, space.out.style.tallies);
        let (block, out) = (&self.block, &mut space.out);
        let (links, mut page) = (&mut self.links, None);
        let append = |out: &mut Assembler, links: &mut Vec<Link>| {
            let offset = out.offset();
            out.begin(pc);
            (offset, copy(block, text, links, out))
        };
        let known = links.len();
        let (offset, sequel) = out
            .attempt(SPARE, |out| append(out, links))
            .unwrap_or_else(|| {
                links.truncate(known);
                out.begin(pc);
                let field = out.branch(JUMP);
                links.push(Link { field, pc });
                out.code.open(&mut page, 0, part);
                append(out, links)
            });
        if let Some(copy) = page.and_then(|_| space.pages.copy_of(pc)) {
            *copy = page;
        }
        let copied = Copied {
            start: (pc % PAGE_SIZE) as u16,
            len: block.len as u8,
            is_target: as_target,
            offset,
            size: (space.out.offset() - offset) as u16,
        };
        space.insert(pc, copied, part);
        self.copied += block.instructions.len().max(1);
        Some(sequel)
    }
}
