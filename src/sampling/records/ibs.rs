// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Decodes the registers in a raw `ibs_op` sample. The physical address is never read.

use crate::sample::{Branch, Level, MemoryAccess, MemoryOp, Sample, Snoop, Tlb};
use crate::sampling::perf::record::ring_of;
use crate::spec::ibs::*;

/// What a host's IBS gets wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Errata {
    /// Erratum 1293: a prefetch or a joined miss has no valid L2 result and no valid source.
    stale_source: bool,
    /// Zen 3 does not say whether a line was modified.
    no_hit_state: bool,
}

impl Errata {
    pub(super) fn of(family: u32, model: u32) -> Self {
        Self {
            stale_source: family == 0x19 && model <= 0xf,
            no_hit_state: family == 0x19 && matches!(model, 0..=0xf | 0x20..=0x5f),
        }
    }
}

/// The tagged operation, unless the registers do not say which it was.
pub(super) fn decode(raw: &[u8], errata: Errata) -> Option<Sample> {
    let (caps, registers) = raw.split_first_chunk()?;
    let caps = u32::from_le_bytes(*caps);
    let word = |place: u32| registers.as_chunks().0.get(place as usize).copied();
    let register = |msr: u32| word(msr - IBS_OP_CTL).map(u64::from_le_bytes);
    let (ip, data) = (register(IBS_OP_RIP)?, register(IBS_OP_DATA)?);
    if caps & CAPS_RIP_INVALID_CHECK != 0 && data & DATA_RIP_INVALID != 0 {
        return None;
    }
    let operation = Operation {
        format: match caps & CAPS_ZEN4 {
            0 => IbsFormat::Original,
            _ => IbsFormat::Zen4,
        },
        errata,
        data,
        data2: register(IBS_OP_DATA2)?,
        data3: register(IBS_OP_DATA3)?,
    };
    let taken = DATA_BRANCH_RETIRED | DATA_BRANCH_TAKEN;
    let target = word(IBS_DC_PHYS_AD + 1 - IBS_OP_CTL)
        .filter(|_| caps & CAPS_BRANCH_TARGET != 0 && data & taken == taken)
        .map(u64::from_le_bytes);
    Some(Sample {
        ring: ring_of(ip),
        ip,
        exact: true,
        memory: operation.access(register(IBS_DC_LIN_AD)?),
        branch: target.map(|to| Branch {
            from: ip,
            to,
            ring: ring_of(to),
            mispredicted: Some(data & DATA_BRANCH_MISPREDICTED != 0),
            ..Branch::default()
        }),
        ..Sample::default()
    })
}

struct Operation {
    format: IbsFormat,
    errata: Errata,
    data: u64,
    data2: u64,
    data3: u64,
}

impl Operation {
    fn has(&self, bits: u64) -> bool {
        self.data3 & bits != 0
    }

    fn is_stale(&self) -> bool {
        self.errata.stale_source && self.has(DATA3_SOFTWARE_PREFETCH | DATA3_NO_MAB_ALLOCATED)
    }

    fn source(&self) -> u8 {
        let low = self.data2 & DATA2_SOURCE_LOW;
        match self.format {
            _ if self.is_stale() => 0,
            IbsFormat::Original => low as u8,
            IbsFormat::Zen4 => (low | (self.data2 & DATA2_SOURCE_HIGH) >> 3) as u8,
        }
    }

    /// What served a load that missed the L2 cache, and its hops if it is outside the complex.
    fn origin(&self) -> Option<(Level, Option<u8>)> {
        use IbsFormat::{Original, Zen4};
        // IBS does not tell another socket from another node.
        let node = (self.data2 & DATA2_REMOTE_NODE != 0).then_some(1);
        Some(match (self.format, self.source()) {
            _ if !self.has(DATA3_LOAD) => return None,
            (_, SOURCE_DRAM) => (Level::Dram, node),
            (_, SOURCE_IO) => (Level::Io, None),
            (Original, SOURCE_LOCAL_CACHE) => (Level::PeerCache, None),
            (Zen4, SOURCE_ZEN4_LOCAL_CACHE) => (Level::L3, None),
            (Zen4, SOURCE_ZEN4_NEAR_CCX_CACHE) => (Level::PeerCache, Some(0)),
            (Original, SOURCE_REMOTE_CACHE) | (Zen4, SOURCE_ZEN4_FAR_CCX_CACHE) => {
                (Level::PeerCache, Some(1))
            }
            (Zen4, SOURCE_ZEN4_PERSISTENT_MEMORY) => (Level::PersistentMemory, node),
            (Zen4, SOURCE_ZEN4_EXTENSION_MEMORY) => (Level::Cxl, node),
            _ => return None,
        })
    }

    fn level(&self) -> (Level, Option<u8>) {
        if self.has(DATA3_UNCACHED) {
            // The miss flags mean nothing here.
            let io = self.source() == SOURCE_IO;
            (if io { Level::Io } else { Level::Uncached }, None)
        } else if !self.has(DATA3_DC_MISS) {
            (Level::L1, None)
        } else if !self.has(DATA3_L2_MISS) && !self.is_stale() {
            (Level::L2, None)
        } else if let Some(origin) = self.origin() {
            origin
        } else if self.has(DATA3_NO_MAB_ALLOCATED) {
            (Level::FillBuffer, None)
        } else {
            (Level::BeyondL1, None)
        }
    }

    fn access(&self, address: u64) -> Option<MemoryAccess> {
        let op = (self.has(DATA3_LOAD).then_some(MemoryOp::Load))
            .or(self.has(DATA3_STORE).then_some(MemoryOp::Store))?;
        let (level, hops) = self.level();
        let tells_state = matches!(level, Level::L3 | Level::PeerCache)
            && !self.errata.no_hit_state
            && self.source() != SOURCE_REMOTE_CACHE;
        let modified = tells_state && self.data2 & DATA2_CACHE_HIT_STATE == 0;
        let translated = self.has(DATA3_LINEAR_ADDRESS_VALID);
        let timed = op == MemoryOp::Load && self.has(DATA3_DC_MISS) && !self.has(DATA3_UNCACHED);
        let cycles = |register: u64, shift: u32| u32::from((register >> shift) as u16);
        Some(MemoryAccess {
            op,
            address: translated.then_some(address),
            level: Some(level),
            remote: hops.is_some(),
            hops,
            snoop: modified.then_some(Snoop::HitModified),
            tlb: translated.then(|| {
                match [DATA3_L1_TLB_MISS, DATA3_L2_TLB_MISS].map(|b| self.has(b)) {
                    [false, _] => Tlb::L1Hit,
                    [true, false] => Tlb::L2Hit,
                    [true, true] => Tlb::Miss,
                }
            }),
            locked: Some(self.has(DATA3_LOCKED)),
            cache_latency: timed.then(|| cycles(self.data3, DATA3_MISS_LATENCY_SHIFT)),
            instruction_latency: Some(cycles(self.data, DATA_TAG_TO_RETIRE_SHIFT)),
            ..MemoryAccess::default()
        })
    }
}
