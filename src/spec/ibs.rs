// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! AMD's instruction-based sampling (AMD64 APM, volume 2, "Instruction-Based Sampling").

use bitfield_struct::bitfield;

pub(crate) const IBS_FETCH_CTL: u32 = 0xc001_1030;
pub(crate) const IBS_FETCH_PHYS_AD: u32 = 0xc001_1032;
/// A raw perf sample holds this register and the next six, in order, and then the branch target.
pub(crate) const IBS_OP_CTL: u32 = 0xc001_1033;
pub(crate) const IBS_OP_RIP: u32 = 0xc001_1034;
pub(crate) const IBS_OP_DATA: u32 = 0xc001_1035;
pub(crate) const IBS_OP_DATA2: u32 = 0xc001_1036;
pub(crate) const IBS_OP_DATA3: u32 = 0xc001_1037;
pub(crate) const IBS_DC_LIN_AD: u32 = 0xc001_1038;
pub(crate) const IBS_DC_PHYS_AD: u32 = 0xc001_1039;
pub(crate) const IBS_CTL: u32 = 0xc001_103a;
pub(crate) const IBS_BR_TARGET: u32 = 0xc001_103b;

/// The extended LVT entry at offset 0, as an x2APIC register.
pub(crate) const X2APIC_EXTENDED_LVT0: u32 = 0x850;
pub(crate) const LVT_MASKED: u64 = 1 << 16;
/// The vector, the message type and the mask.
pub(crate) const LVT_WRITABLE: u64 = 0x7ff | LVT_MASKED;
/// The bits below hold the offset of the extended LVT entry.
pub(crate) const CTL_LVT_OFFSET_VALID: u64 = 1 << 8;

// EAX of CPUID leaf 0x8000_001B, which also starts a raw perf sample.
pub(crate) const CAPS_VALID: u32 = 1 << 0;
pub(crate) const CAPS_OP_SAMPLING: u32 = 1 << 2;
pub(crate) const CAPS_READ_WRITE_OP_COUNT: u32 = 1 << 3;
pub(crate) const CAPS_OP_COUNT: u32 = 1 << 4;
pub(crate) const CAPS_BRANCH_TARGET: u32 = 1 << 5;
pub(crate) const CAPS_OP_COUNT_EXTENDED: u32 = 1 << 6;
pub(crate) const CAPS_RIP_INVALID_CHECK: u32 = 1 << 7;
pub(crate) const CAPS_ZEN4: u32 = 1 << 11;

/// The registers that describe a sample.
pub(crate) const DATA_REGISTERS: [u32; 7] = [
    IBS_OP_RIP,
    IBS_OP_DATA,
    IBS_OP_DATA2,
    IBS_OP_DATA3,
    IBS_DC_LIN_AD,
    IBS_DC_PHYS_AD,
    IBS_BR_TARGET,
];

/// The value of [`IBS_OP_CTL`].
#[bitfield(u64)]
pub(crate) struct IbsOpCtl {
    /// Bits 19:4 of the period.
    pub(crate) max_count: u16,
    pub(crate) l3_miss_only: bool,
    pub(crate) en: bool,
    /// A sample waits in the data registers.
    pub(crate) valid: bool,
    /// Count dispatched operations rather than cycles.
    pub(crate) count_ops: bool,
    /// Bits 26:20 of the period.
    #[bits(7)]
    pub(crate) max_count_extended: u8,
    #[bits(5)]
    __: u8,
    /// How far the period has come.
    #[bits(27)]
    pub(crate) current: u64,
    #[bits(5)]
    __: u8,
}

impl IbsOpCtl {
    pub(crate) const MAX_CURRENT: u64 = (1 << Self::CURRENT_BITS) - 1;

    pub(crate) fn period(self) -> u64 {
        u64::from(self.max_count_extended()) << 20 | u64::from(self.max_count()) << 4
    }
}

/// The place of 16 bits: the cycles from tagging to retirement.
pub(crate) const DATA_TAG_TO_RETIRE_SHIFT: u32 = 16;
pub(crate) const DATA_RETURN: u64 = 1 << 34;
pub(crate) const DATA_BRANCH_TAKEN: u64 = 1 << 35;
pub(crate) const DATA_BRANCH_MISPREDICTED: u64 = 1 << 36;
pub(crate) const DATA_BRANCH_RETIRED: u64 = 1 << 37;
pub(crate) const DATA_RIP_INVALID: u64 = 1 << 38;

/// Bits 2:0 of the data source.
pub(crate) const DATA2_SOURCE_LOW: u64 = 0b111;
pub(crate) const DATA2_REMOTE_NODE: u64 = 1 << 4;
/// Set if the line was owned, clear if it was modified. Zen 3 leaves it undefined.
pub(crate) const DATA2_CACHE_HIT_STATE: u64 = 1 << 5;
/// Bits 4:3 of the data source, from Zen 4 on.
pub(crate) const DATA2_SOURCE_HIGH: u64 = 0b11 << 6;

// Data sources of every generation.
pub(crate) const SOURCE_DRAM: u8 = 3;
pub(crate) const SOURCE_IO: u8 = 7;
// Before Zen 4.
pub(crate) const SOURCE_LOCAL_CACHE: u8 = 2;
pub(crate) const SOURCE_REMOTE_CACHE: u8 = 4;
// From Zen 4 on.
pub(crate) const SOURCE_ZEN4_LOCAL_CACHE: u8 = 1;
pub(crate) const SOURCE_ZEN4_NEAR_CCX_CACHE: u8 = 2;
pub(crate) const SOURCE_ZEN4_FAR_CCX_CACHE: u8 = 5;
pub(crate) const SOURCE_ZEN4_PERSISTENT_MEMORY: u8 = 6;
pub(crate) const SOURCE_ZEN4_EXTENSION_MEMORY: u8 = 8;

pub(crate) const DATA3_LOAD: u64 = 1 << 0;
pub(crate) const DATA3_STORE: u64 = 1 << 1;
pub(crate) const DATA3_L1_TLB_MISS: u64 = 1 << 2;
pub(crate) const DATA3_L2_TLB_MISS: u64 = 1 << 3;
pub(crate) const DATA3_DC_MISS: u64 = 1 << 7;
pub(crate) const DATA3_UNCACHED: u64 = 1 << 14;
pub(crate) const DATA3_LOCKED: u64 = 1 << 15;
/// The miss joined one that was under way.
pub(crate) const DATA3_NO_MAB_ALLOCATED: u64 = 1 << 16;
pub(crate) const DATA3_LINEAR_ADDRESS_VALID: u64 = 1 << 17;
pub(crate) const DATA3_L2_MISS: u64 = 1 << 20;
pub(crate) const DATA3_SOFTWARE_PREFETCH: u64 = 1 << 21;
/// The place of 16 bits: the cycles that a load's miss of the data cache took.
pub(crate) const DATA3_MISS_LATENCY_SHIFT: u32 = 32;

/// A numbering of data sources.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IbsFormat {
    Original,
    Zen4,
}

/// A data source's bits in [`IBS_OP_DATA2`].
pub(crate) fn source_bits(source: u8) -> u64 {
    u64::from(source) & DATA2_SOURCE_LOW | u64::from(source) << 3 & DATA2_SOURCE_HIGH
}
