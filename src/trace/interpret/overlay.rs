// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The interpreter's private copy of the memory that it has touched.
//!
//! Lines are copied from the guest on first use and keyed by physical address, so that a store is
//! seen through every alias. Nothing is ever written back.

use std::ops::Range;

use super::op::Stop;
use super::uses::Uses;
use crate::guest::{Access, Cpu, Linear};
use crate::sample::Ring;
use crate::spec::x86::{CR4_SMAP, CR4_SMEP, PAGE_SIZE, RFLAGS_AC};

/// The size of a line, and of the largest access.
pub(super) const LINE: usize = 64;
const LINES: usize = 3072;
const SLOT_BITS: u32 = 13;
const SLOTS: usize = 1 << SLOT_BITS;
/// Bounds the search, whatever addresses the guest picks.
const MAX_PROBES: usize = 32;
const TLB_ENTRIES: usize = 64;

#[derive(Clone, Copy)]
struct Line {
    bytes: [u8; LINE],
    /// A bit for each byte.
    unknown: u64,
    address: u64,
    /// The slot that points here. Any other is left from an earlier forecast, and so is free.
    slot: u16,
    /// `Write` and `Execute` exclude each other, which stops short of self-modifying code.
    used: Access,
    uses: Uses,
}

#[derive(Clone, Copy, Default)]
struct Translation {
    epoch: u64,
    page: u64,
    frame: u64,
}

/// Where the bytes of one access lie.
struct Span {
    line: usize,
    offset: usize,
    /// The line that has the rest, if they do not fit.
    next: Option<usize>,
}

pub(super) struct Overlay {
    lines: Vec<Line>,
    /// An open-addressed table of indices into `lines`.
    slots: Box<[u16; SLOTS]>,
    /// By kind of access.
    tlb: Box<[[Translation; TLB_ENTRIES]; 3]>,
    epoch: u64,
    /// The number of the step under way, from 1.
    step: u32,
    ring: Ring,
    /// By kind of access, whether SMAP or SMEP keeps the kernel from user pages.
    shuns_user: [bool; 3],
}

/// A bit for each of `len` bytes, from 1 to 64.
#[inline]
fn ones(len: usize) -> u64 {
    u64::MAX.wrapping_shr(64u32.wrapping_sub(len as u32))
}

impl Overlay {
    pub(super) fn new() -> Self {
        Self {
            lines: Vec::with_capacity(LINES),
            slots: Box::new([0; SLOTS]),
            tlb: Box::new([[Translation::default(); TLB_ENTRIES]; 3]),
            epoch: 1,
            step: 0,
            ring: Ring::User,
            shuns_user: [false; 3],
        }
    }

    pub(super) fn start(&mut self, cpu: &Cpu) {
        self.lines.clear();
        self.epoch += 1;
        (self.step, self.ring) = (0, cpu.ring);
        let enabled = |bit| cpu.ring == Ring::Kernel && cpu.paging.cr4 & bit != 0;
        self.shuns_user = [enabled(CR4_SMAP) && cpu.registers.rflags & RFLAGS_AC == 0; 3];
        self.shuns_user[Access::Execute as usize] = enabled(CR4_SMEP);
    }

    pub(super) fn next_step(&mut self) {
        self.step += 1;
    }

    /// Whether `memory`, after `steps.end` steps, differs in a byte that those after the first
    /// `steps.start` may have read.
    pub(super) fn is_outdated(&self, memory: &Linear, steps: Range<u32>) -> bool {
        self.lines.iter().any(|line| {
            let (relied_on, mut now) = (line.uses.relied_on(&steps) & !line.unknown, [0; LINE]);
            let differs =
                |now: &[u8; LINE], at| now[at] != line.bytes[at] && relied_on >> at & 1 != 0;
            relied_on != 0
                && (memory.physical().read(line.address, &mut now).is_err()
                    || now != line.bytes && (0..LINE).any(|at| differs(&now, at)))
        })
    }

    /// Tells forecasts apart. Never 0.
    #[inline]
    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    #[inline]
    fn translate(&mut self, memory: &Linear, address: u64, access: Access) -> Result<u64, Stop> {
        let page = address / PAGE_SIZE;
        let entry = &mut self.tlb[access as usize][(page ^ page >> 6) as usize % TLB_ENTRIES];
        if entry.page != page || entry.epoch != self.epoch {
            let shuns_user = self.shuns_user[access as usize];
            *entry = Translation {
                epoch: self.epoch,
                page,
                frame: walk(memory, page * PAGE_SIZE, access, self.ring, shuns_user)?,
            };
        }
        Ok(entry.frame | (address % PAGE_SIZE))
    }

    /// The index of the line that holds `address`.
    #[inline]
    fn line(&mut self, memory: &Linear, address: u64, access: Access) -> Result<usize, Stop> {
        let address = self.translate(memory, address, access)? & !(LINE as u64 - 1);
        let home = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15 >> 6) >> (64 - SLOT_BITS)) as usize;
        for probe in 0..MAX_PROBES {
            let slot = (home + probe) % SLOTS;
            let index = usize::from(self.slots[slot]);
            match self.lines.get_mut(index) {
                Some(line) if line.address == address => {
                    if access != Access::Read && line.used != access {
                        if line.used != Access::Read {
                            return Err(Stop);
                        }
                        line.used = access;
                    }
                    return Ok(index);
                }
                Some(line) if usize::from(line.slot) == slot => {}
                _ => return self.copy_in(memory, address, slot, access),
            }
        }
        Err(Stop)
    }

    #[inline(never)]
    fn copy_in(
        &mut self,
        memory: &Linear,
        address: u64,
        slot: usize,
        used: Access,
    ) -> Result<usize, Stop> {
        let (index, mut bytes) = (self.lines.len(), [0; LINE]);
        if index == LINES || memory.physical().read(address, &mut bytes).is_err() {
            return Err(Stop);
        }
        self.slots[slot] = index as u16;
        self.lines.push(Line {
            bytes,
            unknown: 0,
            address,
            slot: slot as u16,
            used,
            uses: Uses::default(),
        });
        Ok(index)
    }

    #[inline]
    fn span(
        &mut self,
        memory: &Linear,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Span, Stop> {
        let offset = address as usize % LINE;
        let line = self.line(memory, address, access)?;
        let next = match offset + len {
            ..=LINE => None,
            _ => Some(self.line(
                memory,
                address.checked_add(len as u64 - 1).ok_or(Stop)?,
                access,
            )?),
        };
        Ok(Span { line, offset, next })
    }

    /// Fills `bytes`, which are at most a line, and returns a bit for each that is unknown.
    pub(super) fn read(
        &mut self,
        memory: &Linear,
        address: u64,
        bytes: &mut [u8],
        access: Access,
    ) -> Result<u64, Stop> {
        let len = bytes.len();
        let Span { line, offset, next } = self.span(memory, address, len, access)?;
        let (head, tail) = bytes.split_at_mut(len.min(LINE - offset));
        let line = &mut self.lines[line];
        line.uses.read(ones(head.len()) << offset, self.step);
        head.copy_from_slice(&line.bytes[offset..][..head.len()]);
        let mut unknown = line.unknown >> offset;
        if let Some(next) = next {
            let next = &mut self.lines[next];
            next.uses.read(ones(tail.len()), self.step);
            tail.copy_from_slice(&next.bytes[..tail.len()]);
            unknown |= next.unknown << head.len();
        }
        Ok(unknown & ones(len))
    }

    /// Writes all of `bytes`, which are at most a line, or none.
    pub(super) fn write(
        &mut self,
        memory: &Linear,
        address: u64,
        bytes: &[u8],
        unknown: u64,
    ) -> Result<(), Stop> {
        let Span { line, offset, next } = self.span(memory, address, bytes.len(), Access::Write)?;
        let (head, tail) = bytes.split_at(bytes.len().min(LINE - offset));
        let mut put = |line: usize, offset: usize, bytes: &[u8], unknown: u64| {
            let line = &mut self.lines[line];
            line.uses.write(ones(bytes.len()) << offset, self.step);
            line.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
            line.unknown ^= (line.unknown ^ unknown << offset) & ones(bytes.len()) << offset;
        };
        put(line, offset, head, unknown);
        if let Some(next) = next {
            put(next, 0, tail, unknown >> head.len());
        }
        Ok(())
    }

    /// Reads an integer of 1 to 8 bytes.
    pub(super) fn load(
        &mut self,
        memory: &Linear,
        address: u64,
        size: u8,
    ) -> Result<Option<u64>, Stop> {
        let (offset, len) = (address as usize % LINE, usize::from(size));
        let mut word = [0; 8];
        let unknown = if offset + len <= LINE {
            // A whole word at a time needs no call to memcpy.
            let (index, start) = (
                self.line(memory, address, Access::Read)?,
                offset.min(LINE - 8),
            );
            let line = &mut self.lines[index];
            line.uses.read(ones(len) << offset, self.step);
            word.copy_from_slice(&line.bytes[start..start + 8]);
            word = (u64::from_le_bytes(word) >> ((offset - start) * 8)).to_le_bytes();
            line.unknown >> offset & ones(len)
        } else {
            self.read(memory, address, &mut word[..len], Access::Read)?
        };
        Ok((unknown == 0).then_some(u64::from_le_bytes(word) & ones(len * 8)))
    }

    /// Writes an integer of 1 to 8 bytes.
    pub(super) fn store(
        &mut self,
        memory: &Linear,
        address: u64,
        size: u8,
        value: Option<u64>,
    ) -> Result<(), Stop> {
        let (offset, len) = (address as usize % LINE, usize::from(size));
        let (Some(value), ..=LINE) = (value, offset + len) else {
            let unknown = if value.is_some() { 0 } else { u64::MAX };
            let bytes = value.unwrap_or(0).to_le_bytes();
            return self.write(memory, address, &bytes[..len], unknown);
        };
        let (index, start) = (
            self.line(memory, address, Access::Write)?,
            offset.min(LINE - 8),
        );
        let (line, shift) = (&mut self.lines[index], (offset - start) * 8);
        let mut word = [0; 8];
        word.copy_from_slice(&line.bytes[start..start + 8]);
        let old = u64::from_le_bytes(word);
        let new = old ^ (old ^ value << shift) & ones(len * 8) << shift;
        line.bytes[start..start + 8].copy_from_slice(&new.to_le_bytes());
        line.unknown &= !(ones(len) << offset);
        line.uses.write(ones(len) << offset, self.step);
        Ok(())
    }

    /// Makes sure that no later `access` to these addresses stops, for as long as the guest keeps
    /// its page tables.
    pub(super) fn reserve(
        &mut self,
        memory: &Linear,
        range: &Range<u64>,
        access: Access,
    ) -> Result<(), Stop> {
        (range.start & !(LINE as u64 - 1)..range.end)
            .step_by(LINE)
            .try_for_each(|address| self.line(memory, address, access).map(drop))
    }
}

#[inline(never)]
fn walk(
    memory: &Linear,
    page: u64,
    access: Access,
    ring: Ring,
    shuns_user: bool,
) -> Result<u64, Stop> {
    if shuns_user && memory.translate(page, Access::Read, Ring::User).is_ok() {
        return Err(Stop);
    }
    memory.translate(page, access, ring).map_err(|_| Stop)
}
