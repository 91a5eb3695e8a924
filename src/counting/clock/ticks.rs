// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Foresees the guest's next timer tick, from the moments at which it has restarted its counters.

use std::time::{Duration, Instant};

/// Linux ticks at most 1,000 times a second.
const SHORTEST_TICK: Duration = Duration::from_micros(750);

#[derive(Default)]
pub(super) struct Ticks {
    last: Option<Instant>,
    interval: Duration,
}

impl Ticks {
    /// Takes note of a restart. If the last three were evenly spaced, returns a time by which the
    /// next will have come.
    pub(super) fn note(&mut self, now: Instant) -> Option<Instant> {
        let interval = now - self.last.replace(now)?;
        let earlier = std::mem::replace(&mut self.interval, interval);
        (interval >= SHORTEST_TICK && interval.abs_diff(earlier) < interval / 4)
            .then(|| now + interval + interval / 4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_even_restarts_foretell_another() {
        let (mut ticks, start) = (Ticks::default(), Instant::now());
        let at = |micros| start + Duration::from_micros(micros);
        let foreseen = [0, 4000, 8000, 9000, 9100, 9200].map(|micros| ticks.note(at(micros)));
        assert_eq!(foreseen, [None, None, Some(at(13_000)), None, None, None]);
    }
}
