// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What an event selector asks a counter to count.

/// The branches that a branch event counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BranchClass {
    /// Every branch, taken or not, far ones included.
    All,
    Conditional,
    ConditionalTaken,
    ConditionalNotTaken,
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
