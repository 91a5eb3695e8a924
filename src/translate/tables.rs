// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The guest's page-table entries that lead to the pages which were copied.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use zerocopy::IntoBytes;

use crate::guest::{Access, Fault, Linear, Paging, Physical};
use crate::sample::Ring;
use crate::spec::x86::{PAGE_SIZE, PTE_ACCESSED, PTE_DIRTY, PTE_WRITABLE};

const ENTRIES: usize = 512;
const LEVEL_BITS: u32 = 9;
/// A page that is read-only and dirty would be a shadow stack, so since 6.6 Linux notes in this spare bit
/// that a debugger has written to code.
pub(super) const PTE_SAVED_DIRTY: u64 = 1 << 58;
const PTE_WRITTEN: u64 = PTE_WRITABLE | PTE_DIRTY | PTE_SAVED_DIRTY;

/// The entries that one access of ring 3 has passed.
pub(super) struct Walk {
    address: u64,
    /// The place and the value of each, from the top.
    entries: Vec<(u64, u64)>,
    /// The address bits that an entry of the top level covers.
    top: u32,
    pub(super) frame: Option<u64>,
}

impl Walk {
    pub(super) fn new(address: u64, access: Access, paging: Paging, guest: &dyn Physical) -> Self {
        let spy = Spy(guest, RefCell::new(Vec::with_capacity(5)));
        let frame = Linear::new(&spy, paging).translate(address, access, Ring::User);
        Self {
            address,
            entries: spy.1.into_inner(),
            top: paging.top_shift(),
            frame: frame.ok(),
        }
    }

    /// Whether the page is read-only, and has not been written to through this address.
    pub(super) fn is_clean(&self) -> bool {
        (self.entries.last()).is_some_and(|(_, entry)| entry & PTE_WRITTEN == 0)
    }

    /// The first address that the last entry covers.
    pub(super) fn start_of_entry(&self) -> u64 {
        let bits = self.levels().last().map_or(self.top, |(bits, _)| bits);
        self.address >> bits << bits
    }

    fn levels(&self) -> impl Iterator<Item = (u32, (u64, u64))> {
        let bits = (0..).map(|level| self.top - LEVEL_BITS * level);
        self.entries
            .iter()
            .copied()
            .zip(bits)
            .map(|(entry, bits)| (bits, entry))
    }
}

/// Memory that notes each page-table entry that is read from it.
struct Spy<'a>(&'a dyn Physical, RefCell<Vec<(u64, u64)>>);

impl Physical for Spy<'_> {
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

/// Part of a page table, as it was last seen.
struct Table {
    frame: u64,
    entries: Box<[u64; ENTRIES]>,
    /// The entries that are known. Those of interest are among them.
    known: Range<usize>,
}

impl Table {
    /// An entry that is not in RAM reads as zero.
    fn read(&self, part: Range<usize>, into: &mut [u64; ENTRIES], guest: &dyn Physical) {
        let address = self.frame + 8 * part.start as u64;
        if guest
            .read(address, into[part.clone()].as_mut_bytes())
            .is_err()
        {
            into[part].fill(0);
        }
    }
}

/// An entry that is not what it was.
pub(super) struct Remapped {
    pub(super) addresses: Range<u64>,
    /// Only the right to write, or the dirty bit, has changed.
    pub(super) only_for_writes: bool,
}

/// By the first address that each covers, and the address bits of one of its entries.
#[derive(Default)]
pub(super) struct Tables(BTreeMap<(u64, u32), Table>);

impl Tables {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Notes the entries of `walk`. Returns false if one has changed since the last review.
    pub(super) fn add(&mut self, walk: &Walk, guest: &dyn Physical) -> bool {
        walk.levels().all(|(bits, (place, entry))| {
            let start = walk.address >> (bits + LEVEL_BITS) << (bits + LEVEL_BITS);
            let index = (place % PAGE_SIZE / 8) as usize;
            let table = self.0.entry((start, bits)).or_insert_with(|| Table {
                frame: place & !(PAGE_SIZE - 1),
                entries: Box::new([0; ENTRIES]),
                known: index..index,
            });
            let Range { start, end } = table.known;
            for part in [index..start, end..index + 1] {
                if !part.is_empty() {
                    let mut now = [0; ENTRIES];
                    table.read(part.clone(), &mut now, guest);
                    table.entries[part.clone()].copy_from_slice(&now[part]);
                }
            }
            table.known = start.min(index)..end.max(index + 1);
            (table.entries[index] ^ entry) & !PTE_ACCESSED == 0
        })
    }

    /// Reads all entries again, and returns those that have changed.
    pub(super) fn review(&mut self, guest: &dyn Physical) -> Vec<Remapped> {
        let (mut changes, mut now) = (Vec::new(), [0; ENTRIES]);
        let mut gone = Vec::new();
        for ((start, bits), table) in &mut self.0 {
            let known = table.known.clone();
            table.read(known.clone(), &mut now, guest);
            if now[known.clone()] == table.entries[known.clone()] {
                continue;
            }
            for index in known {
                let difference =
                    std::mem::replace(&mut table.entries[index], now[index]) ^ now[index];
                if difference & !PTE_ACCESSED != 0 {
                    let start = start + ((index as u64) << bits);
                    let change = Remapped {
                        addresses: start..start + (1 << bits),
                        only_for_writes: difference & !(PTE_ACCESSED | PTE_WRITTEN) == 0,
                    };
                    gone.extend((!change.only_for_writes && *bits > 12).then_some((start, *bits)));
                    changes.push(change);
                }
            }
        }
        for (start, bits) in gone {
            let below = self.0.range((start, 0)..(start + (1 << bits), 0));
            for key in Vec::from_iter(below.map(|(key, _)| *key).filter(|key| key.1 < bits)) {
                self.0.remove(&key);
            }
        }
        changes
    }
}
