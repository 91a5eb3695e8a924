// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! IBS's register map, and the encoding of a sample in those registers.

use super::counters::Setting;
use super::memory::{Place, short_latency};
use super::registers::{Control, Register, flag};
use super::unmeasured::Unmeasured;
use crate::sample::{BranchKind, Level, MemoryAccess, MemoryOp, Rings, Sample, Snoop, Tlb};
use crate::spec::event::{Event, EventKind, Selector};
use crate::spec::ibs::*;

const OP_CTL_WRITABLE: IbsOpCtl = IbsOpCtl::new()
    .with_max_count(u16::MAX)
    .with_en(true)
    .with_valid(true)
    .with_count_ops(true)
    .with_max_count_extended(0x7f)
    .with_current(IbsOpCtl::MAX_CURRENT);

/// EAX of the IBS leaf of CPUID.
pub(super) fn capabilities(format: IbsFormat) -> u32 {
    CAPS_VALID
        | CAPS_OP_SAMPLING
        | CAPS_READ_WRITE_OP_COUNT
        | CAPS_OP_COUNT
        | CAPS_BRANCH_TARGET
        | CAPS_OP_COUNT_EXTENDED
        | CAPS_RIP_INVALID_CHECK
        | flag(format == IbsFormat::Zen4, CAPS_ZEN4)
}

pub(super) fn register(format: IbsFormat, index: u32) -> Option<Register> {
    Some(match index {
        // Linux offers fetch sampling wherever there is IBS, whatever CPUID says of it.
        IBS_FETCH_CTL..=IBS_FETCH_PHYS_AD => Register::Idle(Unmeasured::InstructionFetches),
        IBS_OP_CTL => {
            let writable = OP_CTL_WRITABLE.with_l3_miss_only(format == IbsFormat::Zen4);
            Register::Control(Control::IbsOp, writable.into())
        }
        IBS_CTL => Register::Constant(CTL_LVT_OFFSET_VALID),
        X2APIC_EXTENDED_LVT0 => Register::Control(Control::IbsLvt, LVT_WRITABLE),
        _ => {
            let place = DATA_REGISTERS.iter().position(|&data| data == index)?;
            Register::Control(Control::IbsData(place), u64::MAX)
        }
    })
}

pub(super) fn setting(ctl: IbsOpCtl) -> Setting {
    let counts_cycles = !ctl.count_ops();
    Setting {
        event: Some(Event {
            kind: EventKind::IbsOp { counts_cycles },
            selector: Selector::default(),
        }),
        rings: Rings::ALL,
        enabled: ctl.en(),
        // Counting waits until the guest has taken the last sample.
        released: !ctl.valid(),
        precise: true,
        ..Setting::default()
    }
}

pub(super) fn encode(format: IbsFormat, sample: &Sample) -> [u64; DATA_REGISTERS.len()] {
    let branch = sample.branch.map_or(0, |branch| {
        let mispredicted = branch.mispredicted == Some(true);
        DATA_BRANCH_RETIRED
            | DATA_BRANCH_TAKEN
            | flag(branch.kind == Some(BranchKind::Return), DATA_RETURN)
            | flag(mispredicted, DATA_BRANCH_MISPREDICTED)
    });
    let access = sample.memory.as_ref();
    let latency = short_latency(access.and_then(|access| access.instruction_latency));
    [
        sample.ip,
        branch | latency << DATA_TAG_TO_RETIRE_SHIFT,
        access.map_or(0, |access| data2(format, access)),
        access.map_or(0, data3),
        access.and_then(|access| access.address).unwrap_or(0),
        // A physical address would be the host's.
        0,
        sample.branch.map_or(0, |branch| branch.to),
    ]
}

/// Where a load that missed the L2 cache was served. It means nothing for a store.
fn data2(format: IbsFormat, access: &MemoryAccess) -> u64 {
    let source = match (access.level, format) {
        _ if access.op == MemoryOp::Store => return 0,
        (Some(Level::L3 | Level::PeerCache), _) => match (Place::of(access), format) {
            (Place::Own, IbsFormat::Zen4) => SOURCE_ZEN4_LOCAL_CACHE,
            (Place::Near, IbsFormat::Zen4) => SOURCE_ZEN4_NEAR_CCX_CACHE,
            (Place::Far, IbsFormat::Zen4) => SOURCE_ZEN4_FAR_CCX_CACHE,
            (Place::Own | Place::Near, IbsFormat::Original) => SOURCE_LOCAL_CACHE,
            (Place::Far, IbsFormat::Original) => SOURCE_REMOTE_CACHE,
        },
        (Some(Level::PersistentMemory), IbsFormat::Zen4) => SOURCE_ZEN4_PERSISTENT_MEMORY,
        (Some(Level::Cxl), IbsFormat::Zen4) => SOURCE_ZEN4_EXTENSION_MEMORY,
        (Some(Level::Dram | Level::PersistentMemory | Level::Cxl), _) => SOURCE_DRAM,
        (Some(Level::Io), _) => SOURCE_IO,
        _ => return 0,
    };
    source_bits(source)
        | flag(Place::of(access) == Place::Far, DATA2_REMOTE_NODE)
        | flag(
            access.snoop != Some(Snoop::HitModified),
            DATA2_CACHE_HIT_STATE,
        )
}

fn data3(access: &MemoryAccess) -> u64 {
    const BEYOND_L2: u64 = DATA3_DC_MISS | DATA3_L2_MISS;
    let op = match access.op {
        MemoryOp::Load => DATA3_LOAD,
        MemoryOp::Store => DATA3_STORE,
    };
    let level = match access.level {
        Some(Level::L1) => 0,
        Some(Level::L2) => DATA3_DC_MISS,
        Some(Level::FillBuffer) => BEYOND_L2 | DATA3_NO_MAB_ALLOCATED,
        Some(Level::Uncached) => BEYOND_L2 | DATA3_UNCACHED,
        // Clear bits would claim an L1 hit. Linux reports a miss that has no source as "N/A".
        Some(_) | None => BEYOND_L2,
    };
    let tlb = match access.tlb {
        Some(Tlb::L2Hit) => DATA3_L1_TLB_MISS,
        Some(Tlb::Miss) => DATA3_L1_TLB_MISS | DATA3_L2_TLB_MISS,
        Some(Tlb::L1Hit | Tlb::Hit) | None => 0,
    };
    op | level
        | tlb
        | flag(access.locked == Some(true), DATA3_LOCKED)
        | flag(access.address.is_some(), DATA3_LINEAR_ADDRESS_VALID)
        | short_latency(access.cache_latency) << DATA3_MISS_LATENCY_SHIFT
}
