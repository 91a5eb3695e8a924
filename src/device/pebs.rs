// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! PEBS records, and the guest's buffer for them.

use super::lbr::Stack;
use super::memory;
use super::registers::global_bits;
use crate::guest::{Fault, Linear};
use crate::sample::{CounterId, CounterSet, Sample};
use crate::spec::pebs::*;

/// What goes into a record.
pub(super) struct Contents<'a> {
    pub(super) pebs: Pebs,
    /// The optional groups, as in MSR_PEBS_DATA_CFG.
    pub(super) groups: u64,
    pub(super) counters: CounterSet,
    /// One of them has the event that gives stores a data source.
    pub(super) samples_stores: bool,
    pub(super) sample: &'a Sample,
    pub(super) tsc: Option<u64>,
    pub(super) branches: &'a Stack,
}

/// An encoded record.
pub(super) struct Record {
    words: [[u8; 8]; MAX_RECORD_WORDS],
    len: usize,
}

impl Record {
    fn extend(&mut self, words: impl IntoIterator<Item = u64>) {
        for (slot, word) in self.words[self.len..].iter_mut().zip(words) {
            *slot = word.to_le_bytes();
            self.len += 1;
        }
    }

    fn bytes(&self) -> &[u8] {
        self.words[..self.len].as_flattened()
    }
}

impl Contents<'_> {
    pub(super) fn encode(&self) -> Record {
        let mut record = Record {
            words: [[0; 8]; MAX_RECORD_WORDS],
            len: 0,
        };
        if self.pebs.format.is_adaptive() {
            self.encode_adaptive(&mut record);
        } else {
            self.encode_skylake(&mut record);
        }
        record
    }

    fn encode_skylake(&self, record: &mut Record) {
        let registers = self.sample.registers.unwrap_or_default();
        record.extend([registers.rflags, self.next_ip()]);
        record.extend(SKYLAKE_REGISTERS.map(|number| registers.general[number]));
        record.extend([global_bits(self.counters)]);
        record.extend(self.memory());
        record.extend([self.sample.ip, 0, self.tsc.unwrap_or_default()]);
    }

    fn encode_adaptive(&self, record: &mut Record) {
        let sample = self.sample;
        let tsc = self.tsc.unwrap_or_default();
        record.extend([0, sample.ip, global_bits(self.counters), tsc]);
        if self.groups & DATA_CFG_MEMORY != 0 {
            record.extend(self.memory());
            // Nothing describes transactions.
            record.extend([0]);
        }
        if self.groups & DATA_CFG_REGISTERS != 0 {
            let registers = sample.registers.unwrap_or_default();
            record.extend([registers.rflags, self.next_ip()]);
            record.extend(registers.general);
        }
        if self.groups & DATA_CFG_XMM != 0 {
            for xmm in sample.xmm.unwrap_or_default() {
                record.extend([xmm as u64, (xmm >> 64) as u64]);
            }
        }
        if self.groups & DATA_CFG_LBR != 0 {
            let entries = usize::from((self.groups >> DATA_CFG_LBR_ENTRIES_SHIFT) as u8) + 1;
            record.extend(self.branches.youngest_first().take(entries).flatten());
        }
        let size = record.bytes().len() as u64;
        record.words[0] = (size << RECORD_SIZE_SHIFT | self.groups).to_le_bytes();
    }

    /// Linux reports this as the address of a sample that may skid, so it is never left zero.
    fn next_ip(&self) -> u64 {
        self.sample.next_ip.unwrap_or(self.sample.ip)
    }

    /// The data address, the data source and the latency.
    fn memory(&self) -> [u64; 3] {
        let format = self.pebs.memory;
        let Some(access) = &self.sample.memory else {
            return [0; 3];
        };
        [
            access.address.unwrap_or_default(),
            memory::data_source(format, access, self.samples_stores),
            memory::latency(format, access),
        ]
    }
}

/// What became of a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Appended {
    /// The copies that fitted.
    pub(super) written: u64,
    /// The buffer has reached its interrupt threshold.
    pub(super) interrupt: bool,
}

/// A DS area. The guest changes it with plain stores, so nothing of it is cached.
pub(super) struct DebugStore<'a> {
    pub(super) memory: Linear<'a>,
    pub(super) address: u64,
}

impl DebugStore<'_> {
    fn read<const N: usize>(&self, offset: u64) -> Result<[u64; N], Fault> {
        if self.address == 0 {
            return Err(Fault::NotPresent);
        }
        self.memory.read_words(self.address.wrapping_add(offset))
    }

    /// Appends `copies` of `record`, or as many as fit.
    pub(super) fn append(&self, record: &Record, copies: u64) -> Result<Appended, Fault> {
        let [base, index, maximum, threshold] = self.read(DS_PEBS_BASE)?;
        let (bytes, len) = (record.bytes(), record.bytes().len() as u64);
        let room = maximum.saturating_sub(index) / len;
        if index < base || room == 0 {
            // A guest that missed the interrupt would otherwise never drain its buffer.
            return Ok(Appended {
                written: 0,
                interrupt: base < index && threshold <= index,
            });
        }
        let written = copies.min(room);
        for copy in 0..written {
            self.memory.write(index + copy * len, bytes)?;
        }
        let end = index + written * len;
        self.memory
            .write(self.address.wrapping_add(DS_PEBS_INDEX), &end.to_le_bytes())?;
        Ok(Appended {
            written,
            interrupt: threshold <= end,
        })
    }

    /// The value from which `counter` restarts after a record.
    pub(super) fn reset_value(&self, format: PebsFormat, counter: CounterId) -> Option<u64> {
        let offset = match counter.general_number() {
            Some(number) => DS_GENERAL_RESET + 8 * u64::from(number),
            None => format.fixed_reset() + 8 * u64::from(counter.fixed_number()?),
        };
        self.read(offset).ok().map(|[value]| value)
    }
}
