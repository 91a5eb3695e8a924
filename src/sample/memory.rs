// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A sampled load or store.

/// The direction of a memory access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum MemoryOp {
    #[default]
    Load,
    Store,
}

/// What served an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    L1,
    /// Something beyond the L1 cache, where nothing tells what.
    BeyondL1,
    /// The access joined a miss that was already under way.
    FillBuffer,
    L2,
    L3,
    /// Another core's or core complex's cache.
    PeerCache,
    Dram,
    PersistentMemory,
    Cxl,
    Io,
    Uncached,
}

/// What other caches answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Snoop {
    NotNeeded,
    Miss,
    Hit,
    Forwarded,
    HitModified,
}

/// Where the translation was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tlb {
    L1Hit,
    L2Hit,
    /// In one of the two levels.
    Hit,
    Miss,
}

/// A load or store, and what was measured of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct MemoryAccess {
    pub(crate) op: MemoryOp,
    /// The guest's linear address.
    pub(crate) address: Option<u64>,
    pub(crate) level: Option<Level>,
    /// Whether `level` is outside this core complex or node.
    pub(crate) remote: bool,
    /// 0 within the node, 1 to another node of the socket, and so on.
    pub(crate) hops: Option<u8>,
    pub(crate) snoop: Option<Snoop>,
    pub(crate) tlb: Option<Tlb>,
    pub(crate) locked: Option<bool>,
    /// An earlier store's data, or its address, held this load up.
    pub(crate) data_blocked: bool,
    pub(crate) address_blocked: bool,
    /// Cycles spent in the memory hierarchy.
    pub(crate) cache_latency: Option<u32>,
    /// Cycles from dispatch to retirement.
    pub(crate) instruction_latency: Option<u32>,
}
