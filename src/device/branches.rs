// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Recording the branches that a source reports.

use std::ops::Range;

use super::counters::Counter;
use super::features::Feature;
use super::lbr;
use super::pmu::Device;
use super::source::Source;
use crate::sample::{Branch, BranchFilter, BranchStack, Recorded};
use crate::spec::intel::GLOBAL_LBR_FROZEN;
use crate::spec::lbr::LbrFormat;

impl Device {
    /// The branches that are recorded now. `None` while the LBR is disabled or frozen.
    pub(crate) fn branch_filter(&self) -> Option<BranchFilter> {
        self.recording().map(|(_, filter)| filter)
    }

    pub(crate) fn lbr_format(&self) -> Option<LbrFormat> {
        self.profile.lbr()
    }

    fn requested(&self) -> Option<(LbrFormat, BranchFilter)> {
        let format = self.profile.lbr()?;
        let filter = lbr::filter(format, &self.controls, self.branches.depth() as u8)?;
        Some((format, filter))
    }

    /// The legacy LBR cannot hide call-stack mode, and part of a call history would pass for all of
    /// it. So without a source it records nothing.
    pub(super) fn lacks_call_stacks(&self) -> bool {
        !self.profile.has(Feature::LbrCallStack)
            && self
                .requested()
                .is_some_and(|(_, filter)| filter.call_stack)
    }

    fn recording(&self) -> Option<(LbrFormat, BranchFilter)> {
        let stopped = self.flags & GLOBAL_LBR_FROZEN != 0 || self.lacks_call_stacks();
        self.requested().filter(|_| !stopped)
    }

    /// Records a branch that the guest has just taken, if it passes the filter.
    pub(crate) fn record_branch(&mut self, branch: &Branch, source: &mut dyn Source) {
        let Some((format, filter)) = self.recording() else {
            return;
        };
        match filter.records(branch) {
            None => {}
            Some(Recorded::Popped) => self.branches.pop(),
            Some(Recorded::Pushed) => {
                let counts = self.logged_counts(branch, |counter| {
                    counter.sync(source);
                    u8::try_from(counter.take_since_branch()).unwrap_or(u8::MAX)
                });
                self.branches.push(lbr::encode(format, branch, counts));
            }
        }
    }

    /// Removes all entries but those of these `ages`, of which the youngest becomes the top.
    pub(crate) fn keep_branches(&mut self, ages: Range<usize>) {
        if self.recording().is_some() {
            (0..ages.start).for_each(|_| self.branches.pop());
            for age in ages.len()..self.branches.depth() {
                (self.branches.aged(age).into_iter()).for_each(|entry| *entry = Default::default());
            }
        }
    }

    /// Whether each entry also holds the events since the one before.
    pub(crate) fn logs_counts(&self) -> bool {
        self.recording().is_some() && !self.counters.matching(|c| c.setting().logged).is_empty()
    }

    /// For each counter that the guest logs, the count that came with `branch`, or else
    /// `measure`'s.
    fn logged_counts(
        &mut self,
        branch: &Branch,
        mut measure: impl FnMut(&mut Counter) -> u8,
    ) -> [u8; 4] {
        let mut counts = [0; 4];
        for (number, (count, counter)) in
            counts.iter_mut().zip(self.counters.iter_mut()).enumerate()
        {
            if counter.setting().logged {
                *count = branch
                    .counts
                    .map_or_else(|| measure(counter), |given| given[number]);
            }
        }
        counts
    }

    /// Empties the stack because the guest ran unseen, so that no stack spans a gap.
    pub(crate) fn break_branches(&mut self) {
        if self.recording().is_some() {
            self.branches.clear();
            self.restart_branch_counts();
        }
    }

    /// Puts `stack`, which its source has filtered, in place of what was recorded.
    pub(super) fn replace_branches(&mut self, stack: &BranchStack) {
        let Some((format, _)) = self.recording() else {
            return;
        };
        self.branches.clear();
        for branch in stack.youngest_first().iter().rev() {
            let counts = self.logged_counts(branch, |_| 0);
            self.branches.push(lbr::encode(format, branch, counts));
        }
    }

    pub(super) fn restart_branch_counts(&mut self) {
        for counter in self.counters.iter_mut() {
            counter.take_since_branch();
        }
    }
}
