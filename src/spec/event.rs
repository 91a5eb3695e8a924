// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What an event selector asks a counter to count.

use std::fmt;

/// The branches that a branch event counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BranchClass {
    /// Every branch, taken or not, far ones included.
    All,
    Conditional,
    ConditionalTaken,
    ConditionalNotTaken,
    /// Every near jump, call and return that has no condition.
    Unconditional,
    /// Every near branch that is taken.
    Taken,
    Calls,
    Returns,
    Far,
}

/// An event's meaning, whichever model encodes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum EventKind {
    Cycles,
    RefCycles,
    Instructions,
    Branches(BranchClass),
    BranchMisses,
    CacheReferences,
    CacheMisses,
    Slots,
    /// Instructions that load, however many times.
    Loads,
    /// Instructions that store, however many times.
    Stores,
    /// Loads at least as slow as [`Selector::extra`] says.
    LoadLatency,
    /// Stores picked for their data source.
    StoreSampling,
    /// The companion that load latency needs on Sapphire Rapids.
    LoadLatencyAux,
    /// Operations tagged by AMD's IBS, paced by cycles or by dispatched operations.
    IbsOp {
        counts_cycles: bool,
    },
    /// Anything that only the model's own encoding describes.
    Other,
}

impl EventKind {
    /// perf's name for the event where all processors share one, and otherwise plain words.
    pub(crate) fn name(self) -> Option<&'static str> {
        Some(match self {
            Self::Cycles => "cycles",
            Self::RefCycles => "ref-cycles",
            Self::Instructions => "instructions",
            Self::Branches(BranchClass::All) => "branches",
            Self::Branches(BranchClass::Conditional) => "conditional branches",
            Self::Branches(BranchClass::ConditionalTaken) => "taken conditional branches",
            Self::Branches(BranchClass::ConditionalNotTaken) => "branches not taken",
            Self::Branches(BranchClass::Unconditional) => "unconditional branches",
            Self::Branches(BranchClass::Taken) => "taken branches",
            Self::Branches(BranchClass::Calls) => "calls",
            Self::Branches(BranchClass::Returns) => "returns",
            Self::Branches(BranchClass::Far) => "far branches",
            Self::BranchMisses => "branch-misses",
            Self::CacheReferences => "cache-references",
            Self::CacheMisses => "cache-misses",
            Self::Slots => "slots, and so every top-down metric,",
            Self::Loads => "L1-dcache-loads",
            Self::Stores => "L1-dcache-stores",
            Self::LoadLatency => "mem-loads",
            Self::StoreSampling => "mem-stores",
            Self::LoadLatencyAux => "mem-loads-aux",
            Self::IbsOp { .. } => "ibs_op",
            Self::Other => return None,
        })
    }

    /// Whether the event measures time, as opposed to something that an instruction does.
    pub(crate) fn is_time(self) -> bool {
        matches!(
            self,
            Self::Cycles
                | Self::RefCycles
                | Self::IbsOp {
                    counts_cycles: true
                }
        )
    }

    /// Whether the event is a load or a store.
    pub(crate) fn is_access(self) -> bool {
        matches!(
            self,
            Self::Loads | Self::Stores | Self::LoadLatency | Self::StoreSampling
        )
    }
}

/// An event code, a unit mask, and what they count.
pub(crate) type Encoding = (u16, u8, EventKind);

/// An event in the encoding of the guest's model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Selector {
    /// 8 bits on Intel, 12 on AMD. Zero on a fixed counter, whose number plus one is the `umask`.
    pub(crate) code: u16,
    pub(crate) umask: u8,
    pub(crate) cmask: u8,
    pub(crate) edge: bool,
    pub(crate) invert: bool,
    /// The value of the extra MSR that this event uses, if it uses one.
    pub(crate) extra: Option<u64>,
}

/// An event that a counter can count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Event {
    /// [`EventKind::Other`] whenever `cmask`, `edge` or `invert` changes the meaning.
    pub(crate) kind: EventKind,
    pub(crate) selector: Selector,
}

/// An event code and unit mask, placed as in a selector register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RawEvent(pub(crate) u64);

impl RawEvent {
    const BITS: u64 = 0xf_0000_ffff;

    pub(crate) fn of(selector: Selector) -> Self {
        let code = u64::from(selector.code);
        Self((code & 0xf00) << 24 | u64::from(selector.umask) << 8 | code & 0xff)
    }

    pub(crate) fn parse(word: &str) -> Option<Self> {
        let digits = word.strip_prefix('r').unwrap_or(word);
        let digits = digits.strip_prefix("0x").unwrap_or(digits);
        let bits = u64::from_str_radix(digits, 16).ok()?;
        (digits != word && bits & !Self::BITS == 0).then_some(Self(bits))
    }
}

impl fmt::Display for RawEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{:04x}", self.0)
    }
}
