// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! PEBS records, and the guest's buffer for them.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::lbr::Stack;
use super::memory;
use super::registers::global_bits;
use crate::guest::{Fault, Linear};
use crate::sample::{CounterId, CounterSet, MemoryAccess, Ring, Sample};
use crate::spec::pebs::*;

/// The most bytes of records in one write to the guest's memory.
const BATCH_SIZE: usize = 2 * MAX_RECORD_SIZE;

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
    bytes: [u8; MAX_RECORD_SIZE],
    len: usize,
}

impl Record {
    fn new(start: impl IntoBytes + Immutable) -> Self {
        let mut record = Self {
            bytes: [0; MAX_RECORD_SIZE],
            len: 0,
        };
        record.push(start);
        record
    }

    fn push(&mut self, part: impl IntoBytes + Immutable) {
        if part.write_to_prefix(&mut self.bytes[self.len..]).is_ok() {
            self.len += size_of_val(&part);
        }
    }

    fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl Contents<'_> {
    pub(super) fn encode(&self) -> Record {
        if self.pebs.format.is_adaptive() {
            self.encode_adaptive()
        } else {
            self.encode_skylake()
        }
    }

    fn encode_skylake(&self) -> Record {
        let mut registers = self.registers();
        registers.general = SKYLAKE_REGISTERS.map(|number| registers.general[number]);
        Record::new(SkylakeRecord {
            registers,
            applicable_counters: global_bits(self.counters),
            memory: self.memory(),
            eventing_ip: self.sample.ip,
            tsx_abort: 0,
            tsc: self.tsc.unwrap_or_default(),
        })
    }

    fn encode_adaptive(&self) -> Record {
        let mut record = Record::new(BasicGroup::default());
        if self.groups & DATA_CFG_MEMORY != 0 {
            record.push(MemoryGroup {
                access: self.memory(),
                // Nothing describes transactions.
                tsx_abort: 0,
            });
        }
        if self.groups & DATA_CFG_REGISTERS != 0 {
            record.push(self.registers());
        }
        if self.groups & DATA_CFG_XMM != 0 {
            let xmm: XmmGroup = self.sample.xmm.unwrap_or_default();
            record.push(xmm);
        }
        if self.groups & DATA_CFG_LBR != 0 {
            let entries = usize::from((self.groups >> DATA_CFG_LBR_ENTRIES_SHIFT) as u8) + 1;
            for entry in self.branches.youngest_first().take(entries) {
                record.push(entry);
            }
        }
        let basic = BasicGroup {
            format: RecordFormat::new()
                .with_groups(self.groups)
                .with_size(record.len as u16),
            eventing_ip: self.sample.ip,
            applicable_counters: global_bits(self.counters),
            tsc: self.tsc.unwrap_or_default(),
        };
        record.bytes[..size_of_val(&basic)].copy_from_slice(basic.as_bytes());
        record
    }

    fn registers(&self) -> RegisterGroup {
        let registers = self.sample.registers.unwrap_or_default();
        RegisterGroup {
            rflags: registers.rflags,
            // Linux reports this as the address of a sample that may skid, so it is never zero.
            rip: self.sample.next_ip.unwrap_or(self.sample.ip),
            general: registers.general,
        }
    }

    fn memory(&self) -> MemoryInfo {
        let format = self.pebs.memory;
        let describe = |access: &MemoryAccess| MemoryInfo {
            address: access.address.unwrap_or_default(),
            source: memory::data_source(format, access, self.samples_stores),
            latency: memory::latency(format, access),
        };
        self.sample
            .memory
            .as_ref()
            .map(describe)
            .unwrap_or_default()
    }
}

/// What became of a record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Appended {
    /// The copies that fitted.
    pub(super) written: u64,
    /// The records of this size that the whole buffer holds.
    pub(super) capacity: u64,
    /// The buffer has reached its interrupt threshold.
    pub(super) interrupt: bool,
}

/// A DS area. The guest changes it with plain stores, so nothing of it is cached.
pub(super) struct DebugStore<'a> {
    pub(super) memory: Linear<'a>,
    pub(super) address: u64,
}

impl DebugStore<'_> {
    fn read<T: FromBytes + IntoBytes>(&self, offset: u64) -> Result<T, Fault> {
        if self.address == 0 {
            return Err(Fault::NotPresent);
        }
        let (address, mut value) = (self.address.wrapping_add(offset), T::new_zeroed());
        self.memory
            .read(address, value.as_mut_bytes(), Ring::Kernel)?;
        Ok(value)
    }

    /// Appends `copies` of `record`, or as many as fit.
    pub(super) fn append(&self, record: &Record, copies: u64) -> Result<Appended, Fault> {
        let DsBuffer {
            base,
            index,
            maximum,
            threshold,
        } = self.read(DS_PEBS_BUFFER)?;
        let (bytes, len) = (record.bytes(), record.bytes().len() as u64);
        let capacity = maximum.saturating_sub(base) / len;
        let room = maximum.saturating_sub(index) / len;
        if index < base || room == 0 {
            // A guest that missed the interrupt would otherwise never drain its buffer.
            return Ok(Appended {
                written: 0,
                capacity,
                interrupt: base < index && threshold <= index,
            });
        }
        let written = copies.min(room);
        let end = index + written * len;
        // Each write walks the page tables, so it takes many copies at once.
        let mut batch = [0; BATCH_SIZE];
        let per_batch = (BATCH_SIZE / bytes.len()).min(written as usize).max(1);
        let batch = &mut batch[..per_batch * bytes.len()];
        for copy in batch.chunks_exact_mut(bytes.len()) {
            copy.copy_from_slice(bytes);
        }
        for start in (index..end).step_by(batch.len()) {
            let size = batch.len().min((end - start) as usize);
            self.memory.write(start, &batch[..size])?;
        }
        self.memory
            .write(self.address.wrapping_add(DS_PEBS_INDEX), &end.to_le_bytes())?;
        Ok(Appended {
            written,
            capacity,
            interrupt: threshold <= end,
        })
    }

    /// The value from which `counter` restarts after a record.
    pub(super) fn reset_value(&self, format: PebsFormat, counter: CounterId) -> Option<u64> {
        let offset = match counter.general_number() {
            Some(number) => DS_GENERAL_RESET + 8 * u64::from(number),
            None => format.fixed_reset() + 8 * u64::from(counter.fixed_number()?),
        };
        self.read(offset).ok()
    }
}
