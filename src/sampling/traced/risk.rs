// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Bounds how many samples the tracer may lose by running on without seeing the way.
//!
//! A forecast ends at a system call, an atomic instruction or a value that it cannot work out. If it
//! has not reached the sample by then, running on may fill the branch stack. It may also leave the
//! fair instruction behind for good, which would slight code that seldom runs.

/// One sample in this many may be lost that way.
const SAMPLES_PER_LOSS: i32 = 32;
const LEAST_CREDIT: i32 = -4 * SAMPLES_PER_LOSS;

const REMEMBERED: usize = 1024;

/// What became of the last traces for an address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    CameBack,
    /// None has run on yet, for want of credit.
    Refused,
    /// The last was lost, and the one before it came back.
    LostOnce,
    Lost,
}

/// Decides whether a trace runs on.
pub(super) struct Risk {
    /// Each sample adds one, and each loss takes [`SAMPLES_PER_LOSS`].
    credit: i32,
    /// Addresses by their hash.
    outcomes: Box<[(u64, Outcome)]>,
}

impl Risk {
    pub(super) fn new() -> Self {
        Self {
            credit: SAMPLES_PER_LOSS,
            outcomes: vec![(0, Outcome::Lost); REMEMBERED].into(),
        }
    }

    fn slot(pc: u64) -> usize {
        (pc ^ pc >> 10) as usize % REMEMBERED
    }

    fn outcome(&self, pc: u64) -> Option<Outcome> {
        let (known, outcome) = self.outcomes[Self::slot(pc)];
        (known == pc).then_some(outcome)
    }

    /// Whether the trace for a kick at `pc` may run on. Code that runs with interrupts `closed` is often
    /// an interrupt's handler, which never comes back during a trace.
    pub(super) fn allows(&mut self, pc: u64, closed: bool) -> bool {
        let needed = match self.outcome(pc) {
            Some(Outcome::CameBack) => return true,
            // A second kick at one address suggests a hot loop, which others' losses must not hold up.
            Some(Outcome::Refused) => LEAST_CREDIT + SAMPLES_PER_LOSS,
            // An address that is likely to fail must leave credit for the others.
            Some(Outcome::Lost) => SAMPLES_PER_LOSS,
            _ if closed => SAMPLES_PER_LOSS,
            Some(Outcome::LostOnce) => 0,
            None => {
                if self.credit < 0 {
                    self.outcomes[Self::slot(pc)] = (pc, Outcome::Refused);
                }
                0
            }
        };
        self.credit >= needed
    }

    /// The trace for a kick at `pc` has found its sample, after it `ran_on` or not.
    pub(super) fn found(&mut self, pc: u64, ran_on: bool) {
        self.credit = (self.credit + 1).min(SAMPLES_PER_LOSS);
        if ran_on {
            self.outcomes[Self::slot(pc)] = (pc, Outcome::CameBack);
        }
    }

    pub(super) fn lost(&mut self, pc: u64) {
        self.credit = (self.credit - SAMPLES_PER_LOSS).max(LEAST_CREDIT);
        let outcome = match self.outcome(pc) {
            Some(Outcome::CameBack) => Outcome::LostOnce,
            _ => Outcome::Lost,
        };
        self.outcomes[Self::slot(pc)] = (pc, outcome);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOT: u64 = 0x40_0000;

    /// Takes a sample at `pc`, and returns whether its trace ran on.
    fn sample(risk: &mut Risk, pc: u64, closed: bool, comes_back: bool) -> bool {
        let ran_on = risk.allows(pc, closed);
        match ran_on && !comes_back {
            true => risk.lost(pc),
            false => risk.found(pc, ran_on),
        }
        ran_on
    }

    #[test]
    fn samples_in_interrupt_handlers_cost_no_other_its_branch_stack() {
        let (mut risk, mut losses) = (Risk::new(), 0);
        for handler in 0x1000..0x1000 + 64 {
            losses += u32::from(sample(&mut risk, handler, true, false));
            assert!(risk.allows(HOT, false));
        }
        assert_eq!(losses, 2);
    }

    /// Of 200 samples at [`HOT`], those that do not run on. Before each come two at four addresses
    /// that never come back.
    fn short_stacks(hot_comes_back: impl Fn(u64) -> bool) -> usize {
        let mut risk = Risk::new();
        let is_short = |&round: &u64| {
            for other in 2 * round..2 * round + 2 {
                sample(&mut risk, 0x1000 + other % 4, false, false);
            }
            !sample(&mut risk, HOT, false, hot_comes_back(round))
        };
        (0..200).filter(is_short).count()
    }

    #[test]
    fn a_hot_loop_does_not_wait_for_addresses_that_failed_before_it() {
        assert_eq!(short_stacks(|_| true), 1);
    }

    #[test]
    fn nor_after_one_loss_of_its_own() {
        let short = short_stacks(|round| round != 100);
        assert!(short <= 1 + SAMPLES_PER_LOSS as usize / 3 + 1, "{short}");
    }

    #[test]
    fn losses_stay_within_the_bound_however_often_addresses_recur() {
        const SAMPLES: i32 = 32_000;
        let mut rng = fastrand::Rng::with_seed(1);
        for addresses in [1, 10, 1000, 100_000] {
            let mut risk = Risk::new();
            let losses = (0..SAMPLES)
                .filter(|_| sample(&mut risk, HOT + rng.u64(..addresses), false, false))
                .count() as i32;
            assert!(losses <= SAMPLES / SAMPLES_PER_LOSS + 5, "{losses}");
        }
    }
}
