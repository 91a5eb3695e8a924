// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps decoded instructions from one forecast to the next.

use super::compile::Compiler;
use super::op::{Op, Stop};
use super::overlay::{LINE, Overlay};
use crate::guest::{Access, Linear};
use crate::spec::x86::MAX_INSTRUCTION_LEN;

const ENTRIES: usize = 4096;
const SLOTS: usize = 16384;

#[derive(Clone, Copy, Default)]
struct Entry {
    pc: u64,
    /// The last forecast that found `bytes` at `pc`.
    epoch: u64,
    bytes: [u8; MAX_INSTRUCTION_LEN],
    op: Op,
}

pub(super) struct Cache {
    compiler: Compiler,
    /// In the order of decoding, so that a loop's entries share pages.
    entries: Vec<Entry>,
    /// The entry to replace next, once all are in use.
    oldest: usize,
    /// Indices into `entries`, by address.
    slots: Box<[u16; SLOTS]>,
}

impl Cache {
    pub(super) fn new() -> Self {
        Self {
            compiler: Compiler::new(),
            entries: Vec::with_capacity(ENTRIES),
            oldest: 0,
            slots: Box::new([0; SLOTS]),
        }
    }

    /// The instruction that is at `pc` now.
    #[inline]
    pub(super) fn get(
        &mut self,
        pc: u64,
        overlay: &mut Overlay,
        memory: &Linear,
    ) -> Result<&Op, Stop> {
        let slot = (pc ^ pc >> 14) as usize % SLOTS;
        let mut index = usize::from(self.slots[slot]);
        let is_current = |entry: &Entry| entry.pc == pc && entry.epoch == overlay.epoch();
        if !self.entries.get(index).is_some_and(is_current) {
            index = self.refresh(pc, index, overlay, memory)?;
            self.slots[slot] = index as u16;
        }
        Ok(&self.entries[index].op)
    }

    /// Confirms the entry at `index` against the code, or else decodes another.
    #[inline(never)]
    fn refresh(
        &mut self,
        pc: u64,
        index: usize,
        overlay: &mut Overlay,
        memory: &Linear,
    ) -> Result<usize, Stop> {
        let epoch = overlay.epoch();
        let mut bytes = [0; MAX_INSTRUCTION_LEN];
        let mut fetch = |bytes: &mut [u8]| overlay.read(memory, pc, bytes, Access::Execute);
        if let Some(entry) = self.entries.get_mut(index).filter(|entry| entry.pc == pc) {
            let len = usize::from(entry.op.len);
            if fetch(&mut bytes[..len]).is_ok() && bytes[..len] == entry.bytes[..len] {
                entry.epoch = epoch;
                return Ok(index);
            }
        }
        // The next line is fetched only if needed: it may be data, or on a page that is absent.
        let in_line = MAX_INSTRUCTION_LEN.min(LINE - pc as usize % LINE);
        let mut decode = |len: usize| {
            fetch(&mut bytes[..len])?;
            self.compiler.compile(&bytes[..len], pc).ok_or(Stop)
        };
        let op = decode(in_line).or_else(|_| decode(MAX_INSTRUCTION_LEN))?;
        let entry = Entry {
            pc,
            epoch,
            bytes,
            op,
        };
        if self.entries.len() < ENTRIES {
            self.entries.push(entry);
            return Ok(self.entries.len() - 1);
        }
        let index = self.oldest;
        (self.entries[index], self.oldest) = (entry, (index + 1) % ENTRIES);
        Ok(index)
    }
}
