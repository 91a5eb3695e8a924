// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The data source and latency fields of a PEBS record.

use super::registers::flag;
use crate::sample::{Level, MemoryAccess, MemoryOp, Snoop, Tlb};
use crate::spec::pebs::*;

/// How far away an access was served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// Within the core complex.
    Own,
    /// In another core complex of the node.
    Near,
    /// In another node.
    Far,
}

impl Place {
    pub(super) fn of(access: &MemoryAccess) -> Self {
        match (access.remote, access.hops) {
            (false, _) => Self::Own,
            (true, Some(0)) => Self::Near,
            (true, _) => Self::Far,
        }
    }
}

/// A latency in a 16-bit field.
pub(super) fn short_latency(latency: Option<u32>) -> u64 {
    latency.unwrap_or(0).min(u16::MAX.into()).into()
}

/// The data source field. Only the event that samples stores gives them a level.
pub(super) fn data_source(
    format: MemoryFormat,
    access: &MemoryAccess,
    samples_stores: bool,
) -> u64 {
    let level = match access.level {
        None => SOURCE_UNKNOWN,
        Some(level) if access.op == MemoryOp::Store && !samples_stores => {
            flag(level == Level::L1, SOURCE_STORE_L1_HIT)
        }
        Some(level) if format == MemoryFormat::Crestmont => crestmont_code(level, access),
        Some(level) => code(level, access),
    };
    let tlb_miss = access.tlb == Some(Tlb::Miss);
    let flags = match format {
        MemoryFormat::Skylake => flag(tlb_miss, SOURCE_STLB_MISS),
        MemoryFormat::GoldenCove => {
            flag(tlb_miss, SOURCE_STLB_MISS)
                | flag(access.data_blocked, SOURCE_DATA_BLOCKED)
                | flag(access.address_blocked, SOURCE_ADDRESS_BLOCKED)
        }
        MemoryFormat::Crestmont => {
            flag(tlb_miss, SOURCE_CRESTMONT_STLB_MISS)
                | flag(access.data_blocked, SOURCE_CRESTMONT_BLOCKED)
        }
    };
    level | flags | flag(access.locked == Some(true), SOURCE_LOCKED)
}

/// The nearest code of a performance core.
fn code(level: Level, access: &MemoryAccess) -> u64 {
    let place = Place::of(access);
    let far = place == Place::Far;
    match level {
        Level::BeyondL1 => SOURCE_UNKNOWN,
        Level::L1 => SOURCE_L1,
        Level::FillBuffer => SOURCE_FILL_BUFFER,
        Level::L2 => SOURCE_L2,
        Level::L3 | Level::PeerCache => match access.snoop {
            Some(Snoop::HitModified) if far => SOURCE_REMOTE_CACHE_HITM,
            _ if far => SOURCE_REMOTE_CACHE_FORWARDED,
            Some(Snoop::HitModified) => SOURCE_L3_HITM,
            Some(Snoop::Hit | Snoop::Forwarded) => SOURCE_L3_SNOOP_HIT,
            _ if level == Level::PeerCache || place == Place::Near => SOURCE_L3_SNOOP_HIT,
            Some(Snoop::Miss) => SOURCE_L3_SNOOP_MISS,
            Some(Snoop::NotNeeded) | None => SOURCE_L3,
        },
        Level::Dram if far => SOURCE_REMOTE_DRAM,
        Level::Dram => SOURCE_DRAM,
        Level::PersistentMemory | Level::Cxl if far => SOURCE_REMOTE_PMEM,
        Level::PersistentMemory | Level::Cxl => SOURCE_PMEM,
        Level::Io => SOURCE_IO,
        Level::Uncached => SOURCE_UNCACHED,
    }
}

/// Crestmont has no persistent memory, and gives five codes other meanings.
fn crestmont_code(level: Level, access: &MemoryAccess) -> u64 {
    match (code(level, access), access.snoop) {
        (SOURCE_L3_SNOOP_HIT, snoop) if access.remote || snoop == Some(Snoop::Forwarded) => {
            SOURCE_CRESTMONT_L3_FORWARDED
        }
        (SOURCE_L3_HITM, _) => SOURCE_CRESTMONT_L3_HITM,
        (SOURCE_REMOTE_CACHE_HITM, _) => SOURCE_CRESTMONT_REMOTE_L3_HITM,
        (SOURCE_PMEM, _) => SOURCE_DRAM,
        (SOURCE_REMOTE_PMEM, _) => SOURCE_REMOTE_DRAM,
        (SOURCE_REMOTE_DRAM, Some(Snoop::Forwarded)) => SOURCE_CRESTMONT_REMOTE_DRAM_FORWARDED,
        (SOURCE_REMOTE_DRAM, Some(Snoop::HitModified)) => SOURCE_CRESTMONT_REMOTE_DRAM_HITM,
        (SOURCE_REMOTE_CACHE_FORWARDED, _) => SOURCE_CRESTMONT_REMOTE_DRAM_FORWARDED,
        (code, _) => code,
    }
}

/// The latency field.
pub(super) fn latency(format: MemoryFormat, access: &MemoryAccess) -> u64 {
    match format {
        MemoryFormat::Skylake => access.cache_latency.unwrap_or(0).into(),
        MemoryFormat::GoldenCove | MemoryFormat::Crestmont => {
            short_latency(access.cache_latency) << LATENCY_CACHE_SHIFT
                | short_latency(access.instruction_latency)
        }
    }
}
