// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Keeps a guest that samples at a frequency moving under the `exact` source.
//!
//! Where a sample takes longer than the frequency allows, Linux shortens the period without end,
//! and the program hardly advances. A counter that the guest reloads with the shortest period that
//! Linux uses is taken for such a one. Any other period is kept, and so is one that PEBS reloads.

use crate::sample::{CounterId, CounterSet};

/// The least events between two samples of a braked counter. A prime, so that few loops divide it.
const SPACING: u64 = 2039;
/// A counter that is further than this from its overflow has wrapped, and awaits a period.
const LONGEST: u64 = 1 << 47;

/// Spaces out the overflows of counters whose period has collapsed.
#[derive(Clone, Debug, Default)]
pub(super) struct Brake {
    /// Those whose next period is the guest's answer to an overflow.
    reloading: CounterSet,
    braked: CounterSet,
    /// The total before which each may not overflow.
    until: [u64; CounterId::COUNT],
}

impl Brake {
    /// An overflow was served at `total`, and left the counter to overflow at `target`.
    pub(super) fn served(&mut self, counter: CounterId, total: u64, target: u64) {
        if period(total, target).is_none() {
            self.reloading.insert(counter);
        }
    }

    /// The total at which to serve an overflow that the guest has set for `target`.
    pub(super) fn delay(
        &mut self,
        counter: CounterId,
        precise: bool,
        total: u64,
        target: u64,
    ) -> u64 {
        if let Some(period) = period(total, target).filter(|_| self.reloading.contains(counter)) {
            self.reloading.remove(counter);
            if is_shortest(counter, precise, period) {
                warn_once!(
                    "the guest asks the exact source for more samples than it can give, so they \
                     are spaced out and their periods are too low: give perf a longer period with -c"
                );
                self.braked.insert(counter);
            }
            // Linux's estimate wavers, so the brake stays on once the period is a little longer.
            if self.braked.contains(counter) {
                self.until[counter.index()] = total + SPACING;
            }
        }
        target.max(self.until[counter.index()])
    }

    /// Whether an overflow at `total` has to wait.
    pub(super) fn holds(&self, counter: CounterId, total: u64) -> bool {
        total < self.until[counter.index()]
    }

    /// `counter` counts another event from now on.
    pub(super) fn release(&mut self, counter: CounterId) {
        self.reloading.remove(counter);
        self.braked.remove(counter);
        self.until[counter.index()] = 0;
    }
}

/// Whether `period` is one to which Linux raises all shorter ones.
fn is_shortest(counter: CounterId, precise: bool, period: u64) -> bool {
    match period {
        ..=2 => true,
        // The limit for IBS depends on the kernel's version.
        16 | 144 => counter == CounterId::IBS_OP,
        // The limit for the most precise PEBS.
        128 => precise && counter != CounterId::IBS_OP,
        _ => false,
    }
}

fn period(total: u64, target: u64) -> Option<u64> {
    Some(target.saturating_sub(total)).filter(|period| (1..=LONGEST).contains(period))
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNTER: CounterId = CounterId::IBS_OP;
    const WRAP: u64 = 1 << 48;

    /// The events until each overflow, if the guest's handler sets `periods` in turn.
    fn spacings<const N: usize>(brake: &mut Brake, precise: bool, periods: [u64; N]) -> [u64; N] {
        let mut total = 1_000_000;
        periods.map(|period| {
            brake.served(COUNTER, total, total + WRAP);
            let target = brake.delay(COUNTER, precise, total, total + period);
            target - std::mem::replace(&mut total, target)
        })
    }

    #[test]
    fn only_a_collapsed_period_is_spaced_out() {
        let mut brake = Brake::default();
        let plain = spacings(&mut brake, false, [100, 3, 2, 40, 9000]);
        assert_eq!(plain, [100, 3, SPACING, SPACING, 9000]);
        brake.release(COUNTER);
        assert_eq!(spacings(&mut brake, true, [211, 144]), [211, SPACING]);
    }

    #[test]
    fn short_fixed_periods_are_kept() {
        let braked = |counter, precise| -> Vec<u64> {
            let periods = 1..1000;
            (periods.filter(|period| is_shortest(counter, precise, *period))).collect()
        };
        let general = CounterId::general(0).unwrap();
        assert_eq!(braked(general, false), [1, 2]);
        assert_eq!(braked(general, true), [1, 2, 128]);
        assert_eq!(braked(CounterId::IBS_OP, true), [1, 2, 16, 144]);
    }

    #[test]
    fn auto_reload_and_the_rest_of_a_period_are_left_alone() {
        let mut brake = Brake::default();
        brake.served(COUNTER, 10, 11);
        assert_eq!(brake.delay(COUNTER, true, 10, 11), 11);
        assert_eq!(spacings(&mut brake, false, [100]), [100]);
        // A context switch restores a counter one event short of its overflow.
        assert_eq!(brake.delay(COUNTER, false, 1_000_099, 1_000_100), 1_000_100);
    }

    #[test]
    fn a_timer_tick_does_not_prolong_the_wait() {
        let mut brake = Brake::default();
        spacings(&mut brake, false, [2]);
        let until = brake.delay(COUNTER, false, 1_000_500, 1_000_502);
        assert_eq!(until, 1_000_000 + SPACING);
        assert!(brake.holds(COUNTER, until - 1) && !brake.holds(COUNTER, until));
    }
}
