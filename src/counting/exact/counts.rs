// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The events that each counter has seen.

use crate::counting::unmeasured::EventWarnings;
use crate::device::{Program, Source};
use crate::sample::{CounterId, CounterSet};
use crate::spec::event::EventKind;
use crate::trace::Step;

/// Each counter's events.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Totals {
    /// `None` for a counter that never advances.
    kinds: [Option<EventKind>; CounterId::COUNT],
    pub(super) totals: [u64; CounterId::COUNT],
    targets: [u64; CounterId::COUNT],
    /// The counters that run and can advance.
    pub(super) running: CounterSet,
}

impl Totals {
    /// Counts `step`, and returns whether it overflows a counter.
    pub(super) fn retire(&mut self, step: &Step) -> bool {
        let mut overflows = false;
        for index in self.running.iter().map(CounterId::index) {
            if self.kinds[index].and_then(|kind| step.causes(kind)) == Some(true) {
                self.totals[index] += 1;
                overflows |= self.totals[index] >= self.targets[index];
            }
        }
        overflows
    }

    /// Whether a counter overflows within this many events.
    pub(super) fn overflows_within(&self, events: u64) -> bool {
        let mut running = self.running.iter().map(CounterId::index);
        running.any(|index| self.until_overflow(index) <= events)
    }

    pub(super) fn until_overflow(&self, index: usize) -> u64 {
        self.targets[index].saturating_sub(self.totals[index])
    }

    pub(super) fn running_kinds(&self) -> impl Iterator<Item = (usize, EventKind)> + use<> {
        let (kinds, running) = (self.kinds, self.running.iter().map(CounterId::index));
        running.filter_map(move |index| Some((index, kinds[index]?)))
    }
}

/// The totals, as the device's source.
pub(super) struct Counts {
    pub(super) totals: Totals,
    pub(super) warnings: EventWarnings,
}

impl Counts {
    /// Whether `program` advances. It warns of whatever its count leaves out.
    fn backs(&self, program: &Program) -> bool {
        let (event, kind) = (program.event, program.event.kind);
        // Which loads are slow is not known, so all of them can only be offered as samples.
        let seen = Step::default().causes(kind).is_some()
            && (kind != EventKind::LoadLatency || program.precise);
        if !seen {
            if kind != EventKind::LoadLatencyAux || !program.precise {
                self.warnings.reads_zero(event, "exact");
            }
            return false;
        }
        if !program.rings.user {
            self.warnings.once(
                event,
                "reads 0 for the kernel (:k), as the exact source counts only user space; \
                 Config::counters = hardware would count it, on a host with a PMU; for a profile of \
                 the kernel, use Config::counters = clock and perf record -e cycles:k -b",
            );
        } else if program.rings.kernel {
            self.warnings.once(
                event,
                "leaves out the kernel, as the exact source counts only user space; add :u to the \
                 event to ask for just that",
            );
        }
        if kind.is_time() && program.rings.user {
            self.warnings.once(
                event,
                "counts instructions under the exact source, so rates and IPC mean nothing; \
                 Config::counters = clock would measure time",
            );
        }
        program.rings.user
    }
}

impl Source for Counts {
    fn configure(&mut self, counter: CounterId, program: Option<&Program>) {
        let backed = program.filter(|program| self.backs(program));
        self.totals.kinds[counter.index()] = backed.map(|program| program.event.kind);
    }

    fn total(&mut self, counter: CounterId) -> u64 {
        self.totals.totals[counter.index()]
    }

    fn overflow_at(&mut self, counter: CounterId, total: Option<u64>) {
        let (totals, index) = (&mut self.totals, counter.index());
        totals.running.remove(counter);
        if let (Some(target), Some(_)) = (total, totals.kinds[index]) {
            totals.targets[index] = target;
            totals.running.insert(counter);
        }
    }
}
