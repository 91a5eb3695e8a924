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

    /// Whether the trace for a kick at `pc` may run on. Code that runs with interrupts `closed` is often
    /// an interrupt's handler, which never comes back during a trace.
    pub(super) fn allows(&self, pc: u64, closed: bool) -> bool {
        // An address that is likely to fail must leave credit for the others.
        let has_spare = self.credit == SAMPLES_PER_LOSS;
        match self.outcomes[Self::slot(pc)] {
            (known, came_back) if known == pc => came_back || has_spare,
            _ if closed => has_spare,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_in_interrupt_handlers_cost_no_other_its_branch_stack() {
        let (mut risk, mut losses) = (Risk::new(), 0);
        for handler in 0x1000..0x1000 + 64 {
            if risk.allows(handler, true) {
                risk.lost(handler);
                losses += 1;
            } else {
                risk.found(handler, false);
            }
            assert!(risk.allows(0x40_0000, false));
        }
        assert_eq!(losses, 2);
    }
}
