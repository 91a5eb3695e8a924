// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The pages that a copy was made from, and whether it still stands for them.
//!
//! Their mappings are checked each time that the kernel has run. Their bytes are another matter. Code
//! that was made at run time is *volatile*: anyone may write to it, through any mapping and on any
//! vCPU, so each of its blocks compares its own bytes whenever it runs. That would be too slow for all
//! code. But a program's and a library's files do not change while they are mapped, so their pages are
//! compared only when another file may have taken their place.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashSet;

use super::code::PageNumber;
use super::decode::{Text, is_cut_short};
use super::images::{Image, Witnesses};
use super::tables::{Tables, Walk};
use crate::guest::{Access, Paging, Physical};
use crate::spec::x86::{MAX_INSTRUCTION_LEN, PAGE_SIZE};

const SIZE: usize = PAGE_SIZE as usize;
/// The most pages in one copy, and the most page tables for them.
const MOST_PAGES: usize = 8192;
const MOST_TABLES: usize = 512;
/// With this many pages of a program mapped as they were, it is still the same program.
const ENOUGH_TO_TELL: usize = 64;

/// The most bytes of code that are read for one block.
pub(super) const LONGEST_TEXT: usize = 192;

/// A block that has been copied.
#[derive(Clone, Copy)]
pub(super) struct Copied {
    /// Where it starts in its page, and the bytes that it has there and in the next.
    pub(super) start: u16,
    pub(super) len: u8,
    /// An indirect branch finds it.
    pub(super) is_target: bool,
    /// The place and the bytes of its copy.
    pub(super) offset: u32,
    pub(super) size: u16,
}

/// What a page held when it was last read.
enum Content {
    Volatile(Box<[u8; SIZE]>),
    /// With a hash of its bytes.
    File(Image, u64),
}

struct Page {
    frame: u64,
    content: Content,
    /// In the order of their addresses.
    blocks: Vec<Copied>,
    /// Where its next block goes.
    copy: Option<PageNumber>,
}

impl Page {
    fn image(&self) -> Option<Image> {
        match self.content {
            Content::Volatile(_) => None,
            Content::File(image, _) => Some(image),
        }
    }

    fn read(&self, offset: usize, bytes: &mut [u8], memory: &dyn Physical) -> Option<()> {
        match &self.content {
            Content::Volatile(known) => bytes.copy_from_slice(&known[offset..][..bytes.len()]),
            Content::File(..) => memory.read(self.frame + offset as u64, bytes).ok()?,
        }
        Some(())
    }

    fn position(&self, pc: u64) -> Result<usize, usize> {
        (self.blocks).binary_search_by_key(&((pc % PAGE_SIZE) as u16), |block| block.start)
    }
}

fn page_of(address: u64) -> u64 {
    address & !(PAGE_SIZE - 1)
}

/// How to reach the guest's code.
#[derive(Clone, Copy)]
pub(super) struct Guest<'a> {
    pub(super) memory: &'a dyn Physical,
    pub(super) paging: Paging,
    pub(super) witnesses: &'a Witnesses,
}

#[derive(Default)]
pub(super) struct Pages {
    /// By linear address.
    pages: BTreeMap<u64, Page>,
    tables: Tables,
    /// The addresses of a file's pages that have changed after all.
    rewritten: HashSet<u64>,
    /// The blocks whose copies are wrong, and have yet to be dropped, with their addresses.
    pub(super) outdated: Vec<(u64, Copied)>,
    blocks: usize,
    volatile: usize,
}

impl Pages {
    pub(super) fn len(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn blocks(&self) -> usize {
        self.blocks
    }

    /// About the bytes that they take.
    pub(super) fn size(&self) -> usize {
        let lists =
            2 * size_of::<Page>() * self.pages.len() + 3 * size_of::<Copied>() * self.blocks / 2;
        lists + (self.volatile + self.tables.len()) * SIZE
    }

    pub(super) fn is_full(&self) -> bool {
        self.pages.len().max(self.rewritten.len()) + 2 > MOST_PAGES
            || self.tables.len() > MOST_TABLES
    }

    /// Code from `pc` on, if all of the first instruction is in known pages. Only that one may reach
    /// into the next page.
    pub(super) fn text<'a>(
        &self,
        pc: u64,
        buffer: &'a mut [u8; LONGEST_TEXT],
        memory: &dyn Physical,
    ) -> Option<Text<'a>> {
        let (page, offset) = (self.pages.get(&page_of(pc))?, pc as usize % SIZE);
        let (mut len, mut is_volatile) = (LONGEST_TEXT.min(SIZE - offset), page.image().is_none());
        page.read(offset, &mut buffer[..len], memory)?;
        if is_cut_short(&buffer[..len]) {
            let next = self.pages.get(&(page_of(pc) + PAGE_SIZE))?;
            next.read(0, &mut buffer[len..MAX_INSTRUCTION_LEN], memory)?;
            (len, is_volatile) = (MAX_INSTRUCTION_LEN, is_volatile || next.image().is_none());
        }
        Some(Text {
            pc,
            bytes: &buffer[..len],
            is_volatile,
        })
    }

    pub(super) fn block(&mut self, pc: u64) -> Option<&mut Copied> {
        let page = self.pages.get_mut(&page_of(pc))?;
        page.position(pc).ok().map(|index| &mut page.blocks[index])
    }

    /// The page of the copy in which the blocks near `pc` go, if `pc` is in a known page.
    pub(super) fn copy_of(&mut self, pc: u64) -> Option<&mut Option<PageNumber>> {
        Some(&mut self.pages.get_mut(&page_of(pc))?.copy)
    }

    pub(super) fn add_block(&mut self, pc: u64, block: Copied) {
        if let Some(page) = self.pages.get_mut(&page_of(pc))
            && let Err(index) = page.position(pc)
        {
            page.blocks.insert(index, block);
            self.blocks += 1;
        }
    }

    /// Takes in the page at `address` as it is now. Returns whether ring 3 can run it.
    pub(super) fn add(&mut self, address: u64, guest: Guest) -> bool {
        let address = page_of(address);
        match self.pages.contains_key(&address) {
            true => self.refresh(address, guest.memory).is_some(),
            false => self.insert(address, guest).is_some(),
        }
    }

    fn insert(&mut self, address: u64, guest: Guest) -> Option<()> {
        let walk = Walk::new(address, Access::Execute, guest.paging, guest.memory);
        let (frame, mut bytes) = (walk.frame.filter(|_| address >> 63 == 0)?, [0; SIZE]);
        guest.memory.read(frame, &mut bytes).ok()?;
        self.tables.add(&walk, guest.memory).then_some(())?;
        let find = || {
            let near = [
                self.pages.range(..address).next_back(),
                self.pages.range(address..).next(),
            ];
            let mut known = near.into_iter().filter_map(|page| page?.1.image());
            (known.find(|image| image.contains(address)))
                .or_else(|| Image::find(address, guest.paging, guest.memory))
        };
        let hash = guest.witnesses.hash(&bytes);
        let image = (walk.is_clean() && !self.rewritten.contains(&address))
            .then(|| guest.witnesses.image_of([address, frame, hash], find));
        let content = image.flatten().map_or_else(
            || Content::Volatile(bytes.into()),
            |image| Content::File(image, hash),
        );
        self.volatile += usize::from(matches!(content, Content::Volatile(_)));
        let page = Page {
            frame,
            content,
            blocks: Vec::new(),
            copy: None,
        };
        self.pages.insert(address, page);
        Some(())
    }

    /// Reads a page again, if it is volatile.
    fn refresh(&mut self, address: u64, memory: &dyn Physical) -> Option<()> {
        let page = self.pages.get_mut(&address)?;
        let Content::Volatile(known) = &mut page.content else {
            return Some(());
        };
        let mut new = [0; SIZE];
        memory.read(page.frame, &mut new).ok()?;
        if new != **known {
            let old = std::mem::replace(&mut **known, new);
            self.outdate(address, |part| old[part.clone()] != new[part]);
        }
        Some(())
    }

    /// Drops the blocks whose part of the page at `address` `has_changed`.
    fn outdate(&mut self, address: u64, has_changed: impl Fn(Range<usize>) -> bool) {
        for (start, below) in [(address, 0), (address.wrapping_sub(PAGE_SIZE), SIZE)] {
            let Some(page) = self.pages.get_mut(&start) else {
                continue;
            };
            let outdated = page.blocks.extract_if(.., |block| {
                let [first, end] = [block.start, block.start + u16::from(block.len)]
                    .map(|offset| usize::from(offset).saturating_sub(below).min(SIZE));
                first < end && has_changed(first..end)
            });
            for block in outdated {
                self.outdated.push((start + u64::from(block.start), block));
                self.blocks -= 1;
            }
        }
    }

    fn forget(&mut self, address: u64) {
        self.outdate(address, |_| true);
        let page = self.pages.remove(&address);
        self.volatile -= usize::from(page.is_some_and(|page| page.image().is_none()));
    }

    /// Forgets the pages that are no longer mapped as they were. If `thorough`, it also forgets those of
    /// files whose bytes have changed.
    pub(super) fn review(&mut self, thorough: bool, guest: Guest) {
        let known = self.pages.len();
        for change in self.tables.review(guest.memory) {
            let pages = self.pages.range(change.addresses);
            let lost = pages.filter(|(_, page)| page.image().is_some() || !change.only_for_writes);
            (Vec::from_iter(lost.map(|(address, _)| *address)).into_iter())
                .for_each(|address| self.forget(address));
        }
        if thorough {
            self.compare(known == self.pages.len(), guest);
        }
    }

    /// A new file can get the address and the frame of one that is gone.
    fn compare(&mut self, all_mapped: bool, guest: Guest) {
        let (mut bytes, mut changed) = ([0; SIZE], Vec::new());
        let (mut current, mut compared) = (None, 0);
        for (address, page) in &self.pages {
            let Content::File(image, hash) = page.content else {
                continue;
            };
            compared = if current.replace(image) == Some(image) {
                compared + 1
            } else {
                0
            };
            let is_settled =
                image.is_program && all_mapped && changed.is_empty() && compared >= ENOUGH_TO_TELL;
            if !is_settled
                && (guest.memory.read(page.frame, &mut bytes).is_err()
                    || guest.witnesses.hash(&bytes) != hash)
            {
                changed.push(*address);
            }
        }
        for address in changed {
            self.forget(address);
            self.rewritten.insert(address);
        }
    }
}
