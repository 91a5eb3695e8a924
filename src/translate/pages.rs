// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The pages that a copy was made from, and whether it still stands for them.
//!
//! Only a page to which the program cannot write is copied, through whichever address. So its code
//! changes only with the kernel's help, or by another process, and both are looked for each time that
//! the kernel has run.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use crate::guest::{Access, Fault, Linear, Paging, Physical};
use crate::sample::Ring;
use crate::spec::x86::{
    CR4_LA57, PAGE_SIZE, PTE_ACCESSED, PTE_ADDRESS, PTE_DIRTY, PTE_LARGE, PTE_PRESENT, PTE_USER,
    PTE_WRITABLE,
};

const SIZE: usize = PAGE_SIZE as usize;
/// The most pages in one copy.
const MOST_PAGES: usize = 4096;
/// The most page tables that are searched for a writable mapping. They map 4 GiB in small pages.
const MOST_TABLES: usize = 2048;
/// A page is no longer copied once it has changed this often.
const MOST_CHANGES: u8 = 3;

struct Page {
    frame: u64,
    bytes: Box<[u8; SIZE]>,
}

#[derive(Default)]
pub(super) struct Pages {
    /// By linear address.
    pages: BTreeMap<u64, Page>,
    /// The addresses of those that have been written to, as a debugger's breakpoints are.
    dirty: Vec<u64>,
    /// By page table, the offsets and values of the entries that lead to those pages.
    entries: BTreeMap<u64, Vec<(usize, u64)>>,
    /// By linear address, how often a page has changed. It outlasts the copy.
    changes: HashMap<u64, u8>,
}

impl Pages {
    pub(super) fn len(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn is_full(&self) -> bool {
        self.pages.len() + 2 > MOST_PAGES
    }

    pub(super) fn clear(&mut self) {
        let changes = std::mem::take(&mut self.changes);
        *self = Self::default();
        if changes.len() < MOST_PAGES {
            self.changes = changes;
        }
    }

    /// Fills the start of `buffer` with the code at `pc`, as far as that is in known pages.
    pub(super) fn code<'a>(&self, pc: u64, buffer: &'a mut [u8]) -> &'a [u8] {
        let mut len = 0;
        while len < buffer.len() {
            let address = pc.wrapping_add(len as u64);
            let offset = address as usize % SIZE;
            let Some(page) = self.pages.get(&(address - offset as u64)) else {
                break;
            };
            let part = (SIZE - offset).min(buffer.len() - len);
            buffer[len..][..part].copy_from_slice(&page.bytes[offset..][..part]);
            len += part;
        }
        &buffer[..len]
    }

    /// Takes in the page at `address`, if it may be copied. Returns whether it is known now.
    pub(super) fn add(&mut self, address: u64, paging: Paging, guest: &dyn Physical) -> bool {
        let address = address & !(PAGE_SIZE - 1);
        if self.pages.contains_key(&address) {
            return true;
        }
        let walk = Walk(guest, RefCell::default());
        let Some(frame) = read_only_frame(address, paging, &walk) else {
            return false;
        };
        let mut bytes = Box::new([0; SIZE]);
        if self.changes.get(&address) >= Some(&MOST_CHANGES)
            || guest.read(frame, &mut *bytes).is_err()
        {
            return false;
        }
        if may_be_written(frame, paging, guest) {
            if self.changes.len() < MOST_PAGES {
                self.changes.insert(address, MOST_CHANGES);
            }
            return false;
        }
        let mut dirty = false;
        for (place, entry) in walk.1.into_inner() {
            let known = self.entries.entry(place & !(PAGE_SIZE - 1)).or_default();
            let entry = (place as usize % SIZE, entry);
            if !known
                .iter()
                .any(|known| known.0 == entry.0 && are_alike(known.1, entry.1))
            {
                known.push(entry);
            }
            dirty = entry.1 & PTE_DIRTY != 0;
        }
        self.dirty.extend(dirty.then_some(address));
        self.pages.insert(address, Page { frame, bytes });
        true
    }

    /// Whether all pages are mapped as they were. If `thorough`, all of their bytes are compared
    /// too, and otherwise only those of the dirty ones.
    pub(super) fn are_current(
        &mut self,
        thorough: bool,
        paging: Paging,
        guest: &dyn Physical,
    ) -> bool {
        let buffer = RefCell::new([0; SIZE]);
        let holds = |frame: u64, test: &dyn Fn(&[u8; SIZE]) -> bool| {
            let bytes = &mut *buffer.borrow_mut();
            guest.read(frame, bytes).is_ok() && test(bytes)
        };
        let is_same = |page: &Page| holds(page.frame, &|bytes| *bytes == *page.bytes);
        let maps_alike = |(table, entries): (&u64, &Vec<(usize, u64)>)| {
            holds(*table, &|bytes| {
                let now = |offset: usize| {
                    bytes[offset..]
                        .first_chunk()
                        .map(|b| u64::from_le_bytes(*b))
                };
                (entries.iter())
                    .all(|(offset, old)| now(*offset).is_some_and(|now| are_alike(now, *old)))
            })
        };
        let are_same = match thorough {
            true => self.pages.values().all(is_same),
            false => {
                (self.dirty.iter()).all(|address| self.pages.get(address).is_some_and(is_same))
            }
        };
        if are_same && self.entries.iter().all(maps_alike) {
            return true;
        }
        let changed = self.pages.iter().filter(|(address, page)| {
            read_only_frame(**address, paging, guest) != Some(page.frame) || !is_same(page)
        });
        let changed = Vec::from_iter(changed.map(|(address, _)| *address));
        if 2 * changed.len() > self.pages.len() {
            // Another program has taken over the page tables.
            self.changes.clear();
        } else {
            for address in changed {
                let changes = self.changes.entry(address).or_default();
                *changes = changes.saturating_add(1);
            }
        }
        false
    }
}

fn are_alike(entry: u64, other: u64) -> bool {
    (entry ^ other) & !PTE_ACCESSED == 0
}

/// The frame of a page in the lower half that ring 3 may execute, and may not write.
fn read_only_frame(address: u64, paging: Paging, guest: &dyn Physical) -> Option<u64> {
    let allows = |access| {
        Linear::new(guest, paging)
            .translate(address, access, Ring::User)
            .ok()
    };
    let is_read_only = address >> 63 == 0 && allows(Access::Write).is_none();
    // The last walk is the whole one.
    is_read_only.then(|| allows(Access::Execute))?
}

/// Whether ring 3 can write to `frame` at any address, or has too many to tell.
fn may_be_written(frame: u64, paging: Paging, guest: &dyn Physical) -> bool {
    const OPEN: u64 = PTE_PRESENT | PTE_WRITABLE | PTE_USER;
    let top = if paging.cr4 & CR4_LA57 == 0 { 39 } else { 48 };
    let (mut tables, mut bytes) = (vec![(paging.cr3 & PTE_ADDRESS, top)], [[0; 8]; SIZE / 8]);
    for _ in 0..MOST_TABLES {
        let Some((table, shift)) = tables.pop() else {
            return false;
        };
        let len = if shift == top { 256 } else { 512 };
        if guest.read(table, bytes[..len].as_flattened_mut()).is_err() {
            continue;
        }
        for entry in bytes[..len].iter().map(|bytes| u64::from_le_bytes(*bytes)) {
            match entry & OPEN == OPEN {
                true if shift > 12 && entry & PTE_LARGE == 0 => {
                    tables.push((entry & PTE_ADDRESS, shift - 9))
                }
                true if (entry & PTE_ADDRESS ^ frame) >> shift == 0 => return true,
                _ => {}
            }
        }
    }
    true
}

/// Memory that notes the place and value of each page-table entry that is read from it.
struct Walk<'a>(&'a dyn Physical, RefCell<Vec<(u64, u64)>>);

impl Physical for Walk<'_> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        self.0.read(address, bytes)
    }

    fn load(&self, address: u64) -> Result<u64, Fault> {
        (self.0.load(address)).inspect(|entry| self.1.borrow_mut().push((address, *entry)))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.0.write(address, bytes)
    }
}
