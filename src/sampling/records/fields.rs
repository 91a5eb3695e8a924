// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which fields the records of a host or a file have.

use crate::device::{Feature, Features};
use crate::sample::{BranchFilter, BranchStack};

/// The fields that records have, besides the instruction's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Fields {
    pub(crate) address: bool,
    /// The data source and the latencies.
    pub(crate) levels: bool,
    pub(crate) registers: bool,
    pub(crate) branches: bool,
    pub(crate) mispredictions: bool,
    pub(crate) cycles: bool,
}

impl Fields {
    /// What these add to the tracer's features.
    pub(crate) fn features(self) -> Features {
        let backed = [
            self.levels.then_some(Feature::MemoryLevels),
            self.mispredictions.then_some(Feature::LbrMispredict),
            self.cycles.then_some(Feature::LbrCycles),
        ];
        backed.into_iter().flatten().collect()
    }

    /// The fields' names, for a message.
    pub(crate) fn names(self) -> String {
        let names = [
            Some("instruction addresses"),
            self.address.then_some("data addresses"),
            self.levels.then_some("levels and latencies"),
            self.registers.then_some("registers"),
            self.branches.then_some("branches"),
            self.mispredictions.then_some("mispredictions"),
            self.cycles.then_some("branch cycles"),
        ];
        names.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

/// What the guest's LBR would have kept of `stack`.
pub(super) fn recorded(stack: &BranchStack, filter: BranchFilter) -> BranchStack {
    let branches = stack.youngest_first().iter().copied();
    (branches.filter(|branch| filter.accepts(branch)))
        .take(filter.depth.into())
        .collect()
}
