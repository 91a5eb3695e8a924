// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the device needs of whatever counts for it.

use crate::sample::{CounterId, Rings};
use crate::spec::event::Event;

/// What a counter is set to count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Program {
    pub(crate) event: Event,
    /// Never empty.
    pub(crate) rings: Rings,
    /// Its overflows produce PEBS records or IBS samples.
    pub(crate) precise: bool,
}

/// Free-running totals of pipeline slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Topdown {
    pub(crate) slots: u64,
    /// The slots in each category, in the order of the bytes of PERF_METRICS.
    pub(crate) metrics: [u64; 8],
}

/// Where counts come from.
///
/// A source's counters run free. The guest's global enable only moves the device's offsets, and
/// tells the source whether to wake the vCPU.
pub(crate) trait Source {
    /// Says what `counter` counts from now on. Called when its own selector changes.
    ///
    /// An event that the source cannot back never advances.
    fn configure(&mut self, counter: CounterId, program: Option<&Program>);

    /// The events that `counter` has seen. Between two calls of `configure` it never decreases.
    fn total(&mut self, counter: CounterId) -> u64;

    /// Says that `counter` runs, and overflows once its total reaches `total`. `None` says that it
    /// has stopped. Called around every guest interrupt and context switch, so it must be cheap.
    fn overflow_at(&mut self, counter: CounterId, total: Option<u64>);

    /// Says how many events are expected between two samples of `counter`, which runs.
    fn expect_spacing(&mut self, _counter: CounterId, _events: u64) {}

    /// Whether an overflow that is due will get a kick of its own, at one of its events.
    fn kicks_at_events(&self) -> bool {
        false
    }

    /// The top-down totals behind fixed counter 3, if the source measures them.
    fn topdown(&mut self) -> Option<Topdown> {
        None
    }
}
