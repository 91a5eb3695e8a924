// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A source, for tests that need no host.

use crate::device::{Program, Source, Topdown};
use crate::sample::CounterId;

/// A source that counts when told to, and holds the device to its contract.
#[derive(Clone, Default)]
pub(crate) struct FakeSource {
    pub(crate) programs: [Option<Program>; CounterId::COUNT],
    pub(crate) totals: [u64; CounterId::COUNT],
    pub(crate) overflows: [Option<u64>; CounterId::COUNT],
    pub(crate) topdown: Topdown,
    pub(crate) calls: u32,
    pub(crate) configurations: u32,
}

impl FakeSource {
    /// Lets every total advance, as a source's do whether the guest's counters run or not.
    pub(crate) fn run(&mut self, events: u64) {
        for total in &mut self.totals {
            *total = total.saturating_add(events);
        }
    }

    /// The events until the source would wake the vCPU for `counter`.
    pub(crate) fn distance(&self, counter: CounterId) -> Option<u64> {
        let total = self.totals[counter.index()];
        self.overflows[counter.index()].map(|at| at.saturating_sub(total))
    }
}

impl Source for FakeSource {
    fn configure(&mut self, counter: CounterId, program: Option<&Program>) {
        let index = counter.index();
        assert_ne!(self.programs[index].as_ref(), program);
        assert_eq!(self.overflows[index], None, "configured while running");
        self.programs[index] = program.copied();
        self.calls += 1;
        self.configurations += 1;
        // A new program may start from any total.
        self.totals[index] = u64::from(self.calls % 7) * 1000;
    }

    fn total(&mut self, counter: CounterId) -> u64 {
        assert!(self.programs[counter.index()].is_some());
        self.calls += 1;
        self.totals[counter.index()]
    }

    fn overflow_at(&mut self, counter: CounterId, total: Option<u64>) {
        assert!(self.programs[counter.index()].is_some());
        self.calls += 1;
        self.overflows[counter.index()] = total;
    }

    fn topdown(&mut self) -> Option<Topdown> {
        assert!(self.programs[CounterId::fixed(3).unwrap().index()].is_some());
        self.calls += 1;
        Some(self.topdown)
    }
}
