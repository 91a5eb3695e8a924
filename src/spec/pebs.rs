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

// The data source's codes.
pub(crate) const SOURCE_UNKNOWN: u64 = 0x0;
pub(crate) const SOURCE_L1: u64 = 0x1;
pub(crate) const SOURCE_FILL_BUFFER: u64 = 0x2;
pub(crate) const SOURCE_L2: u64 = 0x3;
pub(crate) const SOURCE_L3: u64 = 0x4;
pub(crate) const SOURCE_L3_SNOOP_MISS: u64 = 0x5;
pub(crate) const SOURCE_L3_SNOOP_HIT: u64 = 0x6;
pub(crate) const SOURCE_L3_HITM: u64 = 0x7;
pub(crate) const SOURCE_PMEM: u64 = 0x8;
pub(crate) const SOURCE_REMOTE_PMEM: u64 = 0x9;
pub(crate) const SOURCE_DRAM: u64 = 0xa;
pub(crate) const SOURCE_REMOTE_DRAM: u64 = 0xb;
pub(crate) const SOURCE_REMOTE_CACHE_FORWARDED: u64 = 0xc;
pub(crate) const SOURCE_REMOTE_CACHE_HITM: u64 = 0xd;
pub(crate) const SOURCE_IO: u64 = 0xe;
pub(crate) const SOURCE_UNCACHED: u64 = 0xf;
pub(crate) const SOURCE_CRESTMONT_L3_FORWARDED: u64 = 0x7;
pub(crate) const SOURCE_CRESTMONT_L3_HITM: u64 = 0x8;
pub(crate) const SOURCE_CRESTMONT_REMOTE_L3_HITM: u64 = 0x9;
pub(crate) const SOURCE_CRESTMONT_REMOTE_DRAM_FORWARDED: u64 = 0xc;
pub(crate) const SOURCE_CRESTMONT_REMOTE_DRAM_HITM: u64 = 0xd;

// The data source's flags.
pub(crate) const SOURCE_STORE_L1_HIT: u64 = 1 << 0;
pub(crate) const SOURCE_STLB_MISS: u64 = 1 << 4;
pub(crate) const SOURCE_LOCKED: u64 = 1 << 5;
pub(crate) const SOURCE_DATA_BLOCKED: u64 = 1 << 6;
pub(crate) const SOURCE_ADDRESS_BLOCKED: u64 = 1 << 7;
pub(crate) const SOURCE_CRESTMONT_STLB_MISS: u64 = 1 << 6;
pub(crate) const SOURCE_CRESTMONT_BLOCKED: u64 = 1 << 7;

/// The place of the cache latency, where the instruction's has the lowest 16 bits.
pub(crate) const LATENCY_CACHE_SHIFT: u32 = 32;

/// The general registers of [`PebsFormat::Skylake`], by their number in instruction encodings.
pub(crate) const SKYLAKE_REGISTERS: [usize; 16] =
    [0, 3, 1, 2, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15];

/// One generation's PEBS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pebs {
    pub(crate) format: PebsFormat,
    pub(crate) memory: MemoryFormat,
}

/// A record format, by its number in IA32_PERF_CAPABILITIES.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PebsFormat {
    /// One fixed layout, on general counters only.
    Skylake = 3,
    Adaptive4 = 4,
    /// As format 4, with room in the DS area for 32 general counters.
    Adaptive5 = 5,
}

impl PebsFormat {
    /// The offset in the DS area of fixed counter 0's reset value.
    pub(crate) fn fixed_reset(self) -> u64 {
        let general_slots = if self == Self::Adaptive5 { 32 } else { 8 };
        DS_GENERAL_RESET + 8 * general_slots
    }

    pub(crate) fn is_adaptive(self) -> bool {
        self != Self::Skylake
    }
}

/// A layout of the data source and latency fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MemoryFormat {
    /// One latency. Ice Lake's too.
    Skylake,
    /// Two latencies, blocking flags, and a data source for sampled stores.
    GoldenCove,
    /// Two latencies, with codes and flags of its own.
    Crestmont,
}
