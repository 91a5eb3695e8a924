// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One vCPU's copies, one for each address space that it has run lately.

use super::batch::{Copier, Job};
use super::marks::Reason;
use super::memory::{Area, Part, SPACES};
use super::pages::Guest;
use super::space::Space;
use super::tally::Style;
use crate::spec::x86::{MAX_INSTRUCTION_LEN, PAGE_SIZE, PTE_ADDRESS};

/// The bytes of the host's memory that all copies may take. The least recently used go first.
const MOST_MEMORY: usize = 52 << 20;

/// How much may have happened to a program's code since the vCPU left its copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Doubt {
    /// The kernel has run.
    Mappings,
    /// Another task has run, a file was written, or the program has run a serializing instruction.
    Contents,
}

pub(super) struct Spaces {
    area: Area,
    copier: Copier,
    spaces: [Option<Box<Space>>; SPACES],
    /// The one that was last selected, and the bytes that the others take.
    current: usize,
    others: usize,
    selections: u64,
}

impl Spaces {
    pub(super) fn new(area: Area) -> Self {
        Self {
            area,
            copier: Copier::new(),
            spaces: [const { None }; SPACES],
            current: 0,
            others: 0,
            selections: 0,
        }
    }

    pub(super) fn current(&self) -> Option<(&Space, Part<'_>)> {
        Some((
            self.spaces[self.current].as_ref()?,
            self.area.part(self.current),
        ))
    }

    /// Selects the copy for the guest's address space, and sees that it is up to date, has room, and
    /// does what `style` asks.
    pub(super) fn select(&mut self, mut style: Style, mut doubt: Doubt, guest: Guest) {
        let root = guest.paging.cr3 & PTE_ADDRESS;
        let is_own =
            |space: &Option<Box<Space>>| space.as_ref().is_some_and(|space| space.root == root);
        if !is_own(&self.spaces[self.current]) {
            let age = |number: &usize| self.spaces[*number].as_ref().map(|space| space.used);
            let oldest = || (0..SPACES).min_by_key(age).unwrap_or(0);
            self.current = self.spaces.iter().position(is_own).unwrap_or_else(oldest);
            let others = self
                .others()
                .filter_map(|other| self.spaces[other].as_ref());
            (self.others, doubt) = (others.map(|space| space.size()).sum(), Doubt::Contents);
        }
        let (slot, part) = (&mut self.spaces[self.current], self.area.part(self.current));
        let kept = slot
            .take()
            .filter(|space| space.root == root)
            .and_then(|mut space| {
                let known = space.pages.len();
                space.pages.review(doubt == Doubt::Contents, guest);
                // With most of the pages gone, another program has taken over the page tables.
                (2 * space.pages.len() >= known).then_some(())?;
                // Counters may take turns, so the copy goes on counting what it did.
                style = style.with(space.out.style);
                (style == space.out.style && !space.is_full() && space.size() < MOST_MEMORY)
                    .then_some(space)
            });
        let space = slot.insert(kept.unwrap_or_else(|| {
            part.wipe();
            Box::new(Space::new(root, style, part))
        }));
        space.drop_outdated(part);
        self.selections += 1;
        space.used = self.selections;
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let current = self.current;
        (0..SPACES).filter(move |number| *number != current)
    }

    /// Evicts other copies until the selected one can grow. `None` if it has to start afresh.
    fn make_room(&mut self) -> Option<()> {
        let size = self.spaces[self.current]
            .as_ref()
            .filter(|space| !space.is_full())?
            .size();
        while size + self.others >= MOST_MEMORY {
            let ages = self
                .others()
                .filter_map(|other| Some((self.spaces[other].as_ref()?.used, other)));
            let (_, oldest) = ages.min()?;
            self.others -= self.spaces[oldest].take()?.size();
            self.area.part(oldest).wipe();
        }
        Some(())
    }

    /// The offset of the selected copy's block for `pc`, which is made if need be. The vCPU has come there
    /// `by` a stop of the copy's, and `as_target` of an indirect branch.
    pub(super) fn entry(
        &mut self,
        pc: u64,
        by: Option<Reason>,
        as_target: bool,
        guest: Guest,
    ) -> Option<u32> {
        let known = self.spaces[self.current].as_mut()?.pages.block(pc);
        if let Some(block) = known.filter(|_| !as_target && by != Some(Reason::Changed)) {
            return Some(block.offset);
        }
        self.make_room()?;
        let (space, part) = (
            self.spaces[self.current].as_mut()?,
            self.area.part(self.current),
        );
        space.pages.add(pc, guest).then_some(())?;
        // The block may end in the next page.
        let end = pc + MAX_INSTRUCTION_LEN as u64;
        if end / PAGE_SIZE != pc / PAGE_SIZE {
            space.pages.add(end, guest);
        }
        space.drop_outdated(part);
        // A block that is as it was has failed to read itself, so it cannot run.
        (by != Some(Reason::Changed) || space.pages.block(pc).is_none()).then_some(())?;
        let memory = guest.memory;
        self.copier.extend(
            &mut Job {
                space,
                part,
                memory,
            },
            pc,
            as_target,
        );
        Some(space.pages.block(pc)?.offset)
    }
}
