// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Decodes `perf_mem_data_src` (perf_event_open(2), `PERF_SAMPLE_DATA_SRC`).

use perf_event_open_sys::bindings::*;

use crate::sample::{Level, MemoryAccess, MemoryOp, Snoop, Tlb};

const LVL_REMOTE_RAM: u32 = PERF_MEM_LVL_REM_RAM1 | PERF_MEM_LVL_REM_RAM2;
const LVL_REMOTE_CACHE: u32 = PERF_MEM_LVL_REM_CCE1 | PERF_MEM_LVL_REM_CCE2;

/// The older level flags that the level's number does not contradict, or gets wrong.
const MEMORY_FLAGS: [(u32, Level); 4] = [
    // A miss says only where the data was not.
    (PERF_MEM_LVL_MISS, Level::BeyondL1),
    (PERF_MEM_LVL_IO, Level::Io),
    (PERF_MEM_LVL_UNC, Level::Uncached),
    (PERF_MEM_LVL_LOC_RAM | LVL_REMOTE_RAM, Level::Dram),
];
/// Those that serve where the level has no number.
const CACHE_FLAGS: [(u32, Level); 5] = [
    (PERF_MEM_LVL_L1, Level::L1),
    (PERF_MEM_LVL_LFB, Level::FillBuffer),
    (PERF_MEM_LVL_L2, Level::L2),
    (PERF_MEM_LVL_L3, Level::L3),
    (LVL_REMOTE_CACHE, Level::PeerCache),
];

fn field(source: u64, shift: u32, bits: u32) -> u32 {
    (source >> shift & ((1 << bits) - 1)) as u32
}

/// The meaning of the first row whose flags are among `flags`.
fn first<T: Copy>(flags: u32, rows: &[(u32, T)]) -> Option<T> {
    rows.iter().find(|row| row.0 & flags != 0).map(|row| row.1)
}

pub(super) fn op(source: u64) -> Option<MemoryOp> {
    let rows = [
        (PERF_MEM_OP_LOAD, MemoryOp::Load),
        (PERF_MEM_OP_STORE, MemoryOp::Store),
    ];
    first(field(source, PERF_MEM_OP_SHIFT, 5), &rows)
}

fn numbered_level(number: u32) -> Option<Level> {
    Some(match number {
        PERF_MEM_LVLNUM_L1 => Level::L1,
        PERF_MEM_LVLNUM_LFB | PERF_MEM_LVLNUM_L2_MHB => Level::FillBuffer,
        PERF_MEM_LVLNUM_L2 => Level::L2,
        PERF_MEM_LVLNUM_L3 => Level::L3,
        PERF_MEM_LVLNUM_L4 | PERF_MEM_LVLNUM_MSC => Level::BeyondL1,
        PERF_MEM_LVLNUM_ANY_CACHE => Level::PeerCache,
        PERF_MEM_LVLNUM_RAM => Level::Dram,
        PERF_MEM_LVLNUM_PMEM => Level::PersistentMemory,
        PERF_MEM_LVLNUM_CXL => Level::Cxl,
        PERF_MEM_LVLNUM_IO => Level::Io,
        PERF_MEM_LVLNUM_UNC => Level::Uncached,
        _ => return None,
    })
}

fn snoop(source: u64) -> Option<Snoop> {
    const EXTENDED: u32 = 5;
    let rows = [
        (PERF_MEM_SNOOP_HITM, Snoop::HitModified),
        (PERF_MEM_SNOOPX_FWD << EXTENDED, Snoop::Forwarded),
        (PERF_MEM_SNOOPX_PEER << EXTENDED, Snoop::Forwarded),
        (PERF_MEM_SNOOP_HIT, Snoop::Hit),
        (PERF_MEM_SNOOP_MISS, Snoop::Miss),
        (PERF_MEM_SNOOP_NONE, Snoop::NotNeeded),
    ];
    let flags = field(source, PERF_MEM_SNOOP_SHIFT, EXTENDED)
        | field(source, PERF_MEM_SNOOPX_SHIFT, 2) << EXTENDED;
    first(flags, &rows)
}

fn tlb(source: u64) -> Option<Tlb> {
    let has = |flag| field(source, PERF_MEM_TLB_SHIFT, 7) & flag != 0;
    if has(PERF_MEM_TLB_MISS | PERF_MEM_TLB_WK | PERF_MEM_TLB_OS) {
        return Some(Tlb::Miss);
    }
    has(PERF_MEM_TLB_HIT).then(|| match (has(PERF_MEM_TLB_L1), has(PERF_MEM_TLB_L2)) {
        (true, false) => Tlb::L1Hit,
        (false, true) => Tlb::L2Hit,
        _ => Tlb::Hit,
    })
}

/// The access that a sample describes, if any. Zero stands for whatever it lacks.
pub(super) fn access(source: u64, address: u64, latencies: [u32; 2]) -> Option<MemoryAccess> {
    let op = op(source).or((address != 0).then_some(MemoryOp::Load))?;
    let flags = field(source, PERF_MEM_LVL_SHIFT, 14);
    let numbered = numbered_level(field(source, PERF_MEM_LVLNUM_SHIFT, 4));
    let lock = field(source, PERF_MEM_LOCK_SHIFT, 2);
    let blocked = field(source, PERF_MEM_BLK_SHIFT, 3);
    let [cache_latency, instruction_latency] = latencies.map(|n| (n != 0).then_some(n));
    Some(MemoryAccess {
        op,
        address: (address != 0).then_some(address),
        level: (first(flags, &MEMORY_FLAGS).or(numbered)).or(first(flags, &CACHE_FLAGS)),
        remote: field(source, PERF_MEM_REMOTE_SHIFT, 1) != 0
            || numbered.is_none() && flags & (LVL_REMOTE_RAM | LVL_REMOTE_CACHE) != 0,
        hops: (field(source, PERF_MEM_HOPS_SHIFT, 3) as u8).checked_sub(1),
        snoop: snoop(source),
        tlb: tlb(source),
        locked: (source != 0 && lock != PERF_MEM_LOCK_NA).then_some(lock != 0),
        data_blocked: blocked & PERF_MEM_BLK_DATA != 0,
        address_blocked: blocked & PERF_MEM_BLK_ADDR != 0,
        cache_latency,
        instruction_latency,
    })
}
