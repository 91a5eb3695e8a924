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
    /// Addresses that came back the last time that a trace ran on for them, by their hash.
    returning: Box<[u64]>,
}

impl Risk {
    pub(super) fn new() -> Self {
        Self {
            credit: 0,
            returning: vec![0; REMEMBERED].into(),
        }
    }

    fn slot(pc: u64) -> usize {
        (pc ^ pc >> 10) as usize % REMEMBERED
    }

    /// Whether the trace for a kick at `pc` may run on.
    pub(super) fn allows(&self, pc: u64) -> bool {
        self.credit >= 0 || self.returning[Self::slot(pc)] == pc
    }

    /// The trace for a kick at `pc` has found its sample, after it `ran_on` or not.
    pub(super) fn found(&mut self, pc: u64, ran_on: bool) {
        self.credit = (self.credit + 1).min(SAMPLES_PER_LOSS);
        if ran_on {
            self.returning[Self::slot(pc)] = pc;
        }
    }

    pub(super) fn lost(&mut self, pc: u64) {
        self.credit = (self.credit - SAMPLES_PER_LOSS).max(-4 * SAMPLES_PER_LOSS);
        self.returning[Self::slot(pc)] = 0;
    }
}
