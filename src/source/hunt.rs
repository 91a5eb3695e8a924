// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Chooses the instruction that answers an overflow.

use crate::device::{Device, Overflow};
use crate::sample::{BranchFilter, CounterId, CounterSet, Ring};
use crate::trace::Step;

/// The most instructions traced to fill a branch stack.
const LONGEST_LEAD: u32 = 2048;
/// The most further instructions traced to find a load, a store or a branch.
const SEARCH: u32 = 1024;

/// How many instructions after an overflow a sample with branches falls.
///
/// It follows from earlier samples alone, so where a sample falls does not depend on the branches
/// that lead to it.
#[derive(Debug)]
pub(super) struct Lead {
    /// The instructions that it took to fill each of the last stacks.
    needed: [u32; 16],
    next: usize,
}

impl Lead {
    pub(super) fn new() -> Self {
        let mut needed = [0; 16];
        needed[8] = 384;
        Self { needed, next: 0 }
    }

    fn instructions(&self) -> u32 {
        let longest = self.needed.into_iter().max().unwrap_or(0);
        // The changing addend keeps samples out of step with the program's loops.
        (longest + longest / 8 + self.next as u32).min(LONGEST_LEAD)
    }

    pub(super) fn learn(&mut self, hunt: &Hunt) {
        if let Some(filter) = hunt.filter {
            let needed = hunt
                .filled_after
                .unwrap_or_else(|| hunt.seen * u32::from(filter.depth) / hunt.branches.max(1));
            self.needed[self.next] = needed.min(LONGEST_LEAD);
            self.next = (self.next + 1) % self.needed.len();
        }
    }
}

/// A trace that ends once each of some overflows has its instruction.
#[derive(Clone, Debug)]
pub(super) struct Hunt {
    pub(super) counters: CounterSet,
    overflows: [Option<Overflow>; CounterId::COUNT],
    pub(super) filter: Option<BranchFilter>,
    /// Whether ring 0 is traced.
    pub(super) kernel: bool,
    /// Whether the trace ends rather than change rings.
    one_ring: bool,
    lead: u32,
    seen: u32,
    branches: u32,
    filled_after: Option<u32>,
}

impl Hunt {
    /// `hurried` ends the trace at the first system call.
    pub(super) fn new(counters: CounterSet, device: &Device, lead: &Lead, hurried: bool) -> Self {
        let mut overflows = [None; CounterId::COUNT];
        for counter in counters.iter() {
            overflows[counter.index()] = device.describe(counter);
        }
        let all = || overflows.iter().flatten();
        let filter = all().find_map(|overflow| overflow.request.branches);
        Self {
            counters,
            filter,
            kernel: all().any(|overflow| overflow.program.rings.kernel)
                || filter.is_some_and(|filter| filter.rings.kernel),
            one_ring: hurried || all().any(|overflow| !overflow.program.rings.user),
            lead: filter.map_or(0, |_| lead.instructions()),
            seen: 0,
            branches: 0,
            filled_after: None,
            overflows,
        }
    }

    /// Whether the guest can tell where the trace ends, or what led there.
    pub(super) fn needs_trace(&self) -> bool {
        self.filter.is_some() || self.overflows.iter().flatten().any(|o| o.request.precise)
    }

    /// Whether the trace has to end before an instruction that leaves `ring` for `next`.
    pub(super) fn ends_before(&self, ring: Ring, next: Ring) -> bool {
        self.one_ring && ring != next
    }

    pub(super) fn is_spent(&self) -> bool {
        self.seen >= self.lead + SEARCH
    }

    /// Takes note of `step`, and returns the counters that it answers.
    pub(super) fn retire(&mut self, step: &Step) -> CounterSet {
        self.seen += 1;
        if let (Some(filter), Some(branch)) = (self.filter, step.branch())
            && filter.accepts(&branch)
        {
            self.branches += 1;
            if self.branches == u32::from(filter.depth) {
                self.filled_after = Some(self.seen);
            }
        }
        if self.seen > self.lead {
            self.answered_by(step)
        } else {
            CounterSet::default()
        }
    }

    /// The counters for which `step` could be the sample.
    pub(super) fn answered_by(&self, step: &Step) -> CounterSet {
        let answers = |overflow: &Overflow| {
            let program = overflow.program;
            if overflow.request.precise {
                program.rings.contains(step.ring) && step.causes(program.event.kind) != Some(false)
            } else {
                program.rings.contains(step.next_ring)
            }
        };
        let answered = |id: &CounterId| self.overflows[id.index()].as_ref().is_some_and(answers);
        self.counters.iter().filter(answered).collect()
    }
}
