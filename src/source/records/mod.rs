// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Samples that a processor recorded: the host's, as the guest runs, or those of a file.
//!
//! A sample comes whole from one record, or whole from the tracer.

#![forbid(unsafe_code)]

mod channel;
mod feed;
mod filter;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod ibs;
mod live;
mod replay;
mod samplers;

pub(crate) use channel::{Channel, Order};
pub(crate) use feed::{Feed, Outcome};
pub(crate) use live::{Live, Trust};
pub(crate) use replay::Replay;
pub(crate) use samplers::{Sampler, Samplers};

use crate::device::{Feature, Features, Overflow};
use crate::guest::Vcpu;
use crate::sample::{BranchFilter, BranchStack, Sample};
use crate::stats::Stats;

/// What records have for an overflow.
#[derive(Debug)]
pub(crate) enum Answer {
    Sample(Box<Sample>),
    /// The guest has to run on. A kick comes with the next record.
    Later,
    /// The overflow gets no sample.
    Nothing,
    /// The tracer has to find this one.
    Trace,
}

/// One vCPU's supply of records.
pub(crate) trait Records: Send {
    /// Whether overflows like this one are to be offered to [`ask`](Self::ask).
    fn serves(&self, overflow: &Overflow) -> bool;

    /// After [`Answer::Later`], the next call is this one again, or [`cancel`](Self::cancel).
    fn ask(&mut self, overflow: &Overflow, vcpu: &dyn Vcpu) -> Answer;

    fn cancel(&mut self) {}

    /// What has been tallied since the last call.
    fn take_stats(&mut self) -> Stats {
        Stats::default()
    }
}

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
fn recorded(stack: &BranchStack, filter: BranchFilter) -> BranchStack {
    let branches = stack.youngest_first().iter().copied();
    (branches.filter(|branch| filter.accepts(branch)))
        .take(filter.depth.into())
        .collect()
}

#[cfg(test)]
mod tests;
