// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The debug store and PEBS records (Intel SDM, volume 3B, "Processor Event Based Sampling").

use std::mem::offset_of;

use bitfield_struct::bitfield;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The start of the DS area, through which the guest tells the processor where records go.
#[repr(C)]
pub(crate) struct DsArea {
    pub(crate) bts: DsBuffer,
    pub(crate) pebs: DsBuffer,
    /// The value from which each general counter restarts after a record. The fixed counters'
    /// values follow, at [`PebsFormat::fixed_reset`].
    pub(crate) general_reset: [u64; 8],
}

/// The linear addresses that describe one buffer.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct DsBuffer {
    pub(crate) base: u64,
    /// Where the next record goes.
    pub(crate) index: u64,
    /// The first byte past the buffer.
    pub(crate) maximum: u64,
    /// The index from which the guest is interrupted.
    pub(crate) threshold: u64,
}

pub(crate) const DS_PEBS_BUFFER: u64 = offset_of!(DsArea, pebs) as u64;
pub(crate) const DS_PEBS_INDEX: u64 = offset_of!(DsArea, pebs.index) as u64;
pub(crate) const DS_GENERAL_RESET: u64 = offset_of!(DsArea, general_reset) as u64;

/// A whole record of [`PebsFormat::Skylake`].
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct SkylakeRecord {
    /// In the order of [`SKYLAKE_REGISTERS`].
    pub(crate) registers: RegisterGroup,
    /// The counters that the record is for, as in the global status.
    pub(crate) applicable_counters: u64,
    pub(crate) memory: MemoryInfo,
    pub(crate) eventing_ip: u64,
    pub(crate) tsx_abort: u64,
    pub(crate) tsc: u64,
}

/// The start of every adaptive record. The groups that it lists follow, in the order of their bits.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct BasicGroup {
    pub(crate) format: RecordFormat,
    pub(crate) eventing_ip: u64,
    pub(crate) applicable_counters: u64,
    pub(crate) tsc: u64,
}

/// The first quadword of an adaptive record.
#[bitfield(u64)]
#[derive(Immutable, IntoBytes)]
pub(crate) struct RecordFormat {
    /// As in MSR_PEBS_DATA_CFG.
    #[bits(48)]
    pub(crate) groups: u64,
    /// In bytes.
    pub(crate) size: u16,
}

/// What a record says of a load or a store.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct MemoryInfo {
    pub(crate) address: u64,
    pub(crate) source: u64,
    pub(crate) latency: u64,
}

/// The group for [`DATA_CFG_MEMORY`].
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct MemoryGroup {
    pub(crate) access: MemoryInfo,
    pub(crate) tsx_abort: u64,
}

/// The group for [`DATA_CFG_REGISTERS`], as the eventing instruction left them.
#[derive(Clone, Copy, Debug, Default, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct RegisterGroup {
    pub(crate) rflags: u64,
    pub(crate) rip: u64,
    pub(crate) general: [u64; 16],
}

/// The group for [`DATA_CFG_XMM`].
pub(crate) type XmmGroup = [u128; 16];

/// In bytes: every group, with 256 LBR entries of three quadwords.
pub(crate) const MAX_RECORD_SIZE: usize = size_of::<BasicGroup>()
    + size_of::<MemoryGroup>()
    + size_of::<RegisterGroup>()
    + size_of::<XmmGroup>()
    + 256 * size_of::<[u64; 3]>();

const _: () = {
    assert!(DS_PEBS_BUFFER == 0x20 && DS_PEBS_INDEX == 0x28 && DS_GENERAL_RESET == 0x40);
    assert!(size_of::<SkylakeRecord>() == 0xc8);
    assert!(size_of::<BasicGroup>() == 0x20);
    assert!(size_of::<MemoryGroup>() == 0x20);
    assert!(size_of::<RegisterGroup>() == 0x90);
};

pub(crate) const DATA_CFG_MEMORY: u64 = 1 << 0;
pub(crate) const DATA_CFG_REGISTERS: u64 = 1 << 1;
pub(crate) const DATA_CFG_XMM: u64 = 1 << 2;
pub(crate) const DATA_CFG_LBR: u64 = 1 << 3;
/// The place of a byte that holds the number of LBR entries, less one.
pub(crate) const DATA_CFG_LBR_ENTRIES_SHIFT: u32 = 24;
pub(crate) const DATA_CFG_WRITABLE: u64 = 0xff00_000f;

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
