// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The least time that the guest runs between samples.

use std::time::{Duration, Instant};

/// Bounds the rate of samples, and so of interrupts, at 10,000 a second for each vCPU.
const SHORTEST: Duration = Duration::from_micros(100);
/// Keeps one stalled sample from silencing a profile.
const LONGEST: Duration = Duration::from_millis(100);

/// Gives the guest as much time of its own as the last sample took, handler included.
#[derive(Debug, Default)]
pub(super) struct Floor {
    /// The start of a sample whose interrupt the guest may still be handling.
    started: Option<Instant>,
    /// Whether that handler has stopped the counters.
    handling: bool,
    until: Option<Instant>,
}

impl Floor {
    /// How much longer the guest is to be left alone.
    pub(super) fn left(&self, now: Instant) -> Duration {
        self.until.map_or(Duration::ZERO, |until| until - now)
    }

    /// A sample that began at `started` has been served, or given up.
    pub(super) fn served(&mut self, started: Instant, now: Instant) {
        (self.started, self.handling) = (Some(started), false);
        self.until = Some(now + (now - started).clamp(SHORTEST, LONGEST));
    }

    /// The guest has accessed the PMU. Returns whether that ended its interrupt handler.
    pub(super) fn accessed(&mut self, now: Instant, counting: bool) -> bool {
        let Some(started) = self.started else {
            return false;
        };
        let ended = self.handling && counting;
        if ended {
            self.served(started, now);
        }
        // An access long after the sample is no part of it: large PEBS interrupts rarely.
        let unrelated = !self.handling && self.left(now - SLACK).is_zero();
        if ended || unrelated {
            self.started = None;
        }
        self.handling = !counting;
        ended
    }
}

/// The time that an interrupt may take to reach its handler's first access.
const SLACK: Duration = Duration::from_millis(1);

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn the_floor_covers_the_handler() {
        let start = Instant::now();
        let mut floor = Floor::default();
        floor.served(start, start + 2 * MS);
        assert_eq!(floor.left(start + 2 * MS), 2 * MS);
        assert!(!floor.accessed(start + 3 * MS, false));
        assert!(floor.accessed(start + 7 * MS, true));
        assert_eq!(floor.left(start + 7 * MS), 7 * MS);
    }

    #[test]
    fn a_later_context_switch_is_not_a_handler() {
        let start = Instant::now();
        let mut floor = Floor::default();
        floor.served(start, start);
        assert_eq!(floor.left(start), SHORTEST);
        assert!(!floor.accessed(start + 9 * MS, false));
        assert!(!floor.accessed(start + 10 * MS, true));
        assert_eq!(floor.left(start + 10 * MS), Duration::ZERO);
    }
}
