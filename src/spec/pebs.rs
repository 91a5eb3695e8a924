// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The debug store and PEBS records (Intel SDM, volume 3B, "Processor Event Based Sampling").

/// The offset in the DS area of four quadwords: the buffer's base, index, maximum and threshold.
pub(crate) const DS_PEBS_BASE: u64 = 0x20;
pub(crate) const DS_PEBS_INDEX: u64 = 0x28;
pub(crate) const DS_GENERAL_RESET: u64 = 0x40;

pub(crate) const DATA_CFG_MEMORY: u64 = 1 << 0;
pub(crate) const DATA_CFG_REGISTERS: u64 = 1 << 1;
pub(crate) const DATA_CFG_XMM: u64 = 1 << 2;
pub(crate) const DATA_CFG_LBR: u64 = 1 << 3;
/// The place of a byte that holds the number of LBR entries, less one.
pub(crate) const DATA_CFG_LBR_ENTRIES_SHIFT: u32 = 24;
pub(crate) const DATA_CFG_WRITABLE: u64 = 0xff00_000f;

/// The place of the record's size in its first quadword.
pub(crate) const RECORD_SIZE_SHIFT: u32 = 48;
/// The basic, memory, register and XMM groups, and 256 LBR entries.
pub(crate) const MAX_RECORD_WORDS: usize = 4 + 4 + 18 + 32 + 256 * 3;

/// One generation's PEBS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pebs {
    pub(crate) format: PebsFormat,
    pub(crate) memory: MemoryFormat,
}

/// A record format, by its number in IA32_PERF_CAPABILITIES.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PebsFormat {
    Adaptive4 = 4,
}

impl PebsFormat {
    /// The offset in the DS area of fixed counter 0's reset value.
    pub(crate) fn fixed_reset(self) -> u64 {
        DS_GENERAL_RESET + 8 * 8
    }

    pub(crate) fn is_adaptive(self) -> bool {
        self as u8 >= Self::Adaptive4 as u8
    }
}

/// A layout of the data source and latency fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryFormat {
    /// Two latencies, blocking flags, and a data source for sampled stores.
    GoldenCove,
}
