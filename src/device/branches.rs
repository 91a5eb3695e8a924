// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Recording the branches that a source reports.

use super::{Device, Source, lbr};
use crate::sample::{Branch, BranchFilter, BranchStack};
use crate::spec::intel::GLOBAL_LBR_FROZEN;
use crate::spec::lbr::LbrFormat;

impl Device {
    /// The branches that are recorded now. `None` while the LBR is disabled or frozen.
    pub(crate) fn branch_filter(&self) -> Option<BranchFilter> {
        self.recording().map(|(_, filter)| filter)
    }

    fn recording(&self) -> Option<(LbrFormat, BranchFilter)> {
        let format = self.profile.lbr()?;
        let filter = lbr::filter(format, &self.controls, self.branches.depth() as u8)?;
        (self.flags & GLOBAL_LBR_FROZEN == 0).then_some((format, filter))
    }

    /// Records a branch that the guest has just taken, if it passes the filter.
    pub(crate) fn record_branch(&mut self, branch: &Branch, _source: &mut dyn Source) {
        if let Some((format, _)) = self.recording().filter(|(_, f)| f.accepts(branch)) {
            self.branches.push(lbr::encode(format, branch));
        }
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
            self.branches.push(lbr::encode(format, branch));
        }
    }

    pub(super) fn restart_branch_counts(&mut self) {
        for counter in self.counters.iter_mut() {
            counter.take_since_branch();
        }
    }
}
