// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The neutral meaning of each generation's event encodings.

use super::event::BranchClass::{
    All, Calls, Conditional, ConditionalNotTaken, ConditionalTaken, Far, Returns, Taken,
};
use super::event::EventKind::{self, *};
use super::event::{Event, Selector};
use super::generation::Generation;
use super::pebs::PebsFormat;

/// An event code, a unit mask, and what they count.
pub(crate) type Encoding = (u16, u8, EventKind);

/// The architectural events (Intel SDM, volume 3B, "Pre-defined Architectural Performance
/// Events"), and the pseudo-encodings of the fixed counters.
pub(super) const INTEL: &[Encoding] = &[
    (0x00, 0x01, Instructions),
    (0x00, 0x02, Cycles),
    (0x00, 0x03, RefCycles),
    (0x00, 0x04, Slots),
    (0x3c, 0x00, Cycles),
    (0xc0, 0x00, Instructions),
    (0xc4, 0x00, Branches(All)),
    (0xc5, 0x00, BranchMisses),
    (0x2e, 0x4f, CacheReferences),
    (0x2e, 0x41, CacheMisses),
];

/// Up to Ice Lake this encoding counts the crystal clock instead.
pub(super) const REF_TSC: &[Encoding] = &[(0x3c, 0x01, RefCycles)];

/// Every performance core from Skylake on.
pub(super) const CORE: &[Encoding] = &[
    (0xc4, 0x02, Branches(Calls)),
    (0xc4, 0x08, Branches(Returns)),
    (0xc4, 0x10, Branches(ConditionalNotTaken)),
    (0xc4, 0x20, Branches(Taken)),
    (0xc4, 0x40, Branches(Far)),
    (0xcd, 0x01, LoadLatency),
    (0xd0, 0x81, Loads),
    (0xd0, 0x82, Stores),
    // INST_RETIRED.PREC_DIST, as it was before it moved to the fixed counter.
    (0xc0, 0x01, Instructions),
];

pub(super) const SKYLAKE: &[Encoding] = &[
    (0xc4, 0x01, Branches(Conditional)),
    (0xc4, 0x04, Branches(All)),
];

/// Ice Lake and later.
pub(super) const SUNNY_COVE: &[Encoding] = &[
    (0xa4, 0x01, Slots),
    (0xc4, 0x01, Branches(ConditionalTaken)),
    (0xc4, 0x11, Branches(Conditional)),
];

/// Sapphire Rapids and later.
pub(super) const GOLDEN_COVE: &[Encoding] = &[(0xcd, 0x02, StoreSampling)];

/// It is also LD_BLOCKS.STORE_FORWARD, which has no neutral meaning of its own.
pub(super) const LOAD_LATENCY_AUX: &[Encoding] = &[(0x03, 0x82, LoadLatencyAux)];

pub(super) const CRESTMONT: &[Encoding] = &[
    (0xc4, 0x7e, Branches(Conditional)),
    (0xc4, 0xbf, Branches(Far)),
    (0xc4, 0xc0, Branches(Taken)),
    (0xc4, 0xf7, Branches(Returns)),
    (0xc4, 0xf9, Branches(Calls)),
    (0xc4, 0xfe, Branches(ConditionalTaken)),
    (0xd0, 0x05, LoadLatency),
    (0xd0, 0x06, StoreSampling),
    (0xd0, 0x81, Loads),
    (0xd0, 0x82, Stores),
];

pub(super) const AMD: &[Encoding] = &[
    (0x76, 0x00, Cycles),
    (0xc0, 0x00, Instructions),
    (0xc2, 0x00, Branches(All)),
    (0xc3, 0x00, BranchMisses),
    // Silicon counts far branches too.
    (0xc4, 0x00, Branches(Taken)),
    (0xc6, 0x00, Branches(Far)),
    (0xc8, 0x00, Branches(Returns)),
];

pub(super) const ZEN: &[Encoding] = &[
    (0xd1, 0x00, Branches(Conditional)),
    // What Linux takes for its generic cache events, although they describe the L2 cache.
    (0x60, 0xff, CacheReferences),
    (0x64, 0x09, CacheMisses),
];

pub(super) const ZEN_4: &[Encoding] = &[(0x120, 0x01, RefCycles)];

impl Generation {
    fn encodings(&self) -> impl Iterator<Item = Encoding> {
        self.events.iter().copied().flatten().copied()
    }

    /// Whether any encoding counts `kind`.
    pub(crate) fn counts(&self, kind: EventKind) -> bool {
        self.encodings().any(|encoding| encoding.2 == kind)
    }

    /// Before adaptive PEBS only retirement events are precise, so Linux asks for precise cycles as
    /// the cycles whose retirements stay below a number that no cycle reaches.
    fn is_cycles_alias(&self, selector: Selector) -> bool {
        self.pebs
            .is_some_and(|pebs| pebs.format == PebsFormat::Skylake)
            && matches!((selector.code, selector.umask), (0xc0, 0 | 1) | (0xc2, 1))
            && selector.cmask >= 10
            && selector.invert
            && !selector.edge
    }

    /// What `selector` counts on this generation.
    pub(crate) fn classify(&self, selector: Selector) -> Event {
        // Without a counter mask, the invert flag has no effect.
        let kind = if selector.cmask == 0 && !selector.edge {
            self.encodings()
                .find(|&(code, umask, _)| (code, umask) == (selector.code, selector.umask))
                .map_or(Other, |(.., kind)| kind)
        } else if self.is_cycles_alias(selector) {
            Cycles
        } else {
            Other
        };
        Event { kind, selector }
    }
}

#[cfg(test)]
mod tests;
