// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Bounds how many samples the tracer may lose by running on without seeing the way.
//!
//! A forecast ends at a system call, an atomic instruction or a value that it cannot work out. If it
//! has not reached the sample by then, running on may fill the branch stack. It may also leave the
//! fair instruction behind for good, which would slight code that seldom runs.

/// One sample in this many may be lost that way.
const SAMPLES_PER_LOSS: i32 = 32;

const REMEMBERED: usize = 1024;

/// Decides whether a trace runs on.
pub(super) struct Risk {
    /// Each sample adds one, and each loss takes [`SAMPLES_PER_LOSS`].
    credit: i32,
    /// Addresses by their hash, and whether each came back the last time that a trace ran on for it.
    outcomes: Box<[(u64, bool)]>,
}

impl Risk {
    pub(super) fn new() -> Self {
        Self {
            credit: SAMPLES_PER_LOSS,
            outcomes: vec![(0, false); REMEMBERED].into(),
        }
    }

    fn slot(pc: u64) -> usize {
        (pc ^ pc >> 10) as usize % REMEMBERED
    }

    /// Whether the trace for a kick at `pc` may run on.
    pub(super) fn allows(&self, pc: u64) -> bool {
        match self.outcomes[Self::slot(pc)] {
            // An address that has failed must leave credit for those that are yet to be tried.
            (known, came_back) if known == pc => came_back || self.credit == SAMPLES_PER_LOSS,
            _ => self.credit >= 0,
        }
    }

    /// The trace for a kick at `pc` has found its sample, after it `ran_on` or not.
    pub(super) fn found(&mut self, pc: u64, ran_on: bool) {
        self.credit = (self.credit + 1).min(SAMPLES_PER_LOSS);
        if ran_on {
            self.outcomes[Self::slot(pc)] = (pc, true);
        }
    }

    pub(super) fn lost(&mut self, pc: u64) {
        self.credit = (self.credit - SAMPLES_PER_LOSS).max(-4 * SAMPLES_PER_LOSS);
        self.outcomes[Self::slot(pc)] = (pc, false);
    }
}
