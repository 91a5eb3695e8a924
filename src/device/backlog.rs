// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The periods of a sampling counter that have ended without a sample.
//!
//! A profiler writes minus its period to the counter, and expects a sample when that wraps. If
//! samples cost too much, the device serves only one period in several: the *stride*. perf weighs
//! each sample by its period, so a steady stride leaves a profile's shares as they are.
//!
//! No register holds the period. Linux writes what is left of it, at each overflow, timer tick and
//! context switch, so it is inferred from those writes.

use crate::spec::generation::COUNTER_WIDTH;

/// A write of this many times the period, or more, is taken to start another profile.
const JUMP_UP: u64 = 4;
/// The same for a fraction of it. A context switch may restore any fraction, but seldom this one.
const JUMP_DOWN: u64 = 1024;

/// What is left on a counter that holds zero.
const CLEARED: u64 = 1 << COUNTER_WIDTH;
/// Linux gives an event that does not sample the longest period, which is above this for days.
const ONLY_COUNTS: u64 = CLEARED / 4;

/// The most records that one sample is written as.
pub(super) const MOST_RECORDS: u64 = 1024;

/// One counter's periods. It is not saved: the next writes rebuild it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backlog {
    /// The guest's period, in events. Never zero.
    pub(crate) period: u64,
    /// Whether the guest wrote that period in answer to an overflow.
    pub(crate) reloaded: bool,
    /// Whether an event that does not sample has had the counter since the last sample.
    pub(crate) was_lent: bool,
    /// `None` for a new profile, whose every period is served until a stride is chosen.
    pub(crate) stride: Option<f64>,
    /// The most records that the last sample could have been written as.
    pub(crate) capacity: u64,
    /// The period at the last sample.
    sampled: u64,
    /// The events from the last write to the wrap.
    written: u64,
    /// The events that the guest can see since a wrap that it has yet to answer.
    overrun: Option<u64>,
    /// The events since the last sample, and the fraction of a period that it left over.
    events: u64,
    fraction: u64,
}

impl Backlog {
    pub(super) fn new(period: u64) -> Self {
        Self {
            period,
            reloaded: false,
            was_lent: false,
            stride: None,
            capacity: 0,
            sampled: 0,
            written: period,
            overrun: None,
            events: 0,
            fraction: 0,
        }
    }

    /// Adds `events`, the last `overrun` of which follow a wrap.
    pub(super) fn count(&mut self, events: u64, overrun: Option<u64>) {
        self.events = self.events.saturating_add(events);
        self.overrun = (self.overrun.map(|seen| seen.saturating_add(events))).or(overrun);
    }

    /// The guest has set the counter to wrap after `left` events.
    pub(super) fn write(&mut self, left: u64) {
        let (former, overrun) = (self.period, self.overrun.take());
        let was_lent = self.was_lent || (ONLY_COUNTS..CLEARED).contains(&left);
        match overrun {
            // Before it runs a task that may use RDPMC, such as perf itself, Linux clears the counters
            // of other tasks. Their profiles go on afterwards.
            _ if left == CLEARED && self.stride.is_some() => {}
            Some(overrun) => {
                (self.period, self.reloaded) = (self.period_behind(left, overrun), true);
            }
            None if left < former / JUMP_DOWN => *self = Self::new(left),
            None => (self.period, self.reloaded) = (former.max(left), false),
        }
        self.was_lent = was_lent;
        // `former` may have been only what a tick left of a period.
        if self.period / JUMP_UP >= former.max(self.sampled) {
            self.stride = None;
        }
        self.written = left;
    }

    /// Linux takes an overrun of less than a period off the next one, and forgets a longer one.
    fn period_behind(&self, left: u64, overrun: u64) -> u64 {
        let whole = left.saturating_add(overrun);
        let distance = |period: u64| (period as f64 / self.period as f64).ln().abs();
        let taken_off = left != self.written
            && overrun < self.period.saturating_add(self.period / 4)
            && distance(whole) < distance(left);
        if taken_off { whole } else { left }
    }

    /// The hardware has restarted the counter with `period`. IBS then awaits the guest's answer,
    /// and PEBS does not.
    pub(super) fn restart(&mut self, period: u64, awaits_answer: bool) {
        self.overrun = awaits_answer.then_some(0);
        if !awaits_answer {
            (self.period, self.reloaded) = (period, false);
        }
    }

    /// That restart has left `events` of the next period on the counter.
    pub(super) fn align(&mut self, events: u64) {
        self.fraction = events;
    }

    pub(crate) fn skips_periods(&self) -> bool {
        self.stride.is_some_and(|stride| stride > 1.0)
    }

    /// The events from one sample to the next.
    pub(super) fn spacing(&self) -> u64 {
        match self.written {
            CLEARED => CLEARED,
            _ => (self.period as f64 * self.stride.unwrap_or(1.0)) as u64,
        }
    }

    /// The events that have yet to pass before an overflow is served.
    pub(super) fn wait(&self) -> u64 {
        match self.skips_periods() {
            true => self.spacing().saturating_sub(self.events),
            false => 0,
        }
    }

    /// The periods since the last sample.
    pub(crate) fn periods(&self) -> f64 {
        self.events as f64 / self.period as f64
    }

    /// The most records for one sample. It bounds the harm of a period that was inferred wrongly.
    pub(super) fn most_records(&self) -> u64 {
        ((4.0 * self.stride.unwrap_or(1.0)) as u64).min(MOST_RECORDS)
    }

    /// Ends the backlog with a sample, `overrun` events after the wrap. Returns its periods.
    pub(super) fn settle(&mut self, overrun: u64) -> u64 {
        (self.sampled, self.was_lent) = (self.period, false);
        let events = std::mem::take(&mut self.events).saturating_add(self.fraction);
        if !self.skips_periods() {
            self.fraction = 0;
            return (overrun / self.period).saturating_add(1);
        }
        self.fraction = events % self.period;
        (events / self.period).max(1)
    }

    /// Goes back to serving every period. Returns the periods that were held back, except those of
    /// the last `overrun` events, whose overflow is still due.
    pub(super) fn end_stride(&mut self, overrun: u64) -> u64 {
        (self.stride, self.fraction) = (None, 0);
        std::mem::take(&mut self.events).saturating_sub(overrun) / self.period
    }

    /// The periods that are lost with an overflow that the guest wipes out. Under a stride none
    /// is, as the next sample accounts for them.
    pub(super) fn cancel(&mut self, overrun: u64) -> u64 {
        match self.skips_periods() {
            true => 0,
            false => self.settle(overrun),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remainder_that_was_taken_for_the_period_costs_no_stride() {
        let mut backlog = Backlog::new(1000);
        backlog.stride = Some(100.0);
        backlog.settle(0);
        for left in [100, 1000] {
            backlog.count(5000, Some(4000));
            backlog.write(left);
        }
        assert_eq!((backlog.period, backlog.stride), (1000, Some(100.0)));
        backlog.write(4000);
        assert_eq!(backlog.stride, None);
    }

    #[test]
    fn a_counter_that_is_cleared_between_two_runs_of_its_task_keeps_its_periods() {
        let mut backlog = Backlog::new(1000);
        backlog.stride = Some(100.0);
        backlog.count(50_000, Some(49_000));
        backlog.write(CLEARED);
        assert_eq!(backlog.spacing(), CLEARED);
        backlog.write(700);
        assert_eq!((backlog.spacing(), backlog.settle(0)), (100_000, 50));
    }
}
