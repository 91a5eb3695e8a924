// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Chooses the instruction that answers an overflow.

use crate::device::{Device, Overflow};
use crate::sample::{BranchFilter, CounterId, CounterSet, Ring};
use crate::trace::Step;

/// The most instructions traced to fill a branch stack.
const LONGEST_LEAD: u32 = 2048;
/// The most further instructions traced to find a load, a store or a branch.
const SEARCH: u32 = 1024;
/// A precise sample falls on any of this many instructions. An emulated CPU can be kicked only
/// between its translated blocks, and a real one favours slow instructions.
const SCATTER: u32 = 16;

/// How many instructions after an overflow a sample falls.
///
/// It follows from earlier samples alone, so where a sample falls does not depend on the branches
/// that lead to it.
#[derive(Debug)]
pub(super) struct Lead {
    /// The instructions that it took to fill each of the last stacks.
    needed: [u32; 16],
    next: usize,
    /// A pseudo-random number, which keeps samples out of step with the program's loops.
    noise: u32,
}

impl Lead {
    pub(super) fn new() -> Self {
        let mut needed = [0; 16];
        needed[8] = 384;
        Self {
            needed,
            next: 0,
            noise: 0,
        }
    }

    fn scatter(&self) -> u32 {
        (self.noise >> 16) % SCATTER
    }

    fn with_branches(&self) -> u32 {
        let longest = self.needed.into_iter().max().unwrap_or(0);
        (longest + longest / 8).min(LONGEST_LEAD) + self.scatter()
    }

    pub(super) fn learn(&mut self, hunt: &Hunt) {
        self.noise = self
            .noise
            .wrapping_mul(1_664_525)
            .wrapping_add(1_013_904_223);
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
        Self::of(counters, overflows, lead, hurried)
    }

    fn of(
        counters: CounterSet,
        overflows: [Option<Overflow>; CounterId::COUNT],
        lead: &Lead,
        hurried: bool,
    ) -> Self {
        let all = || overflows.iter().flatten();
        let filter = all().find_map(|overflow| overflow.request.branches);
        Self {
            counters,
            filter,
            kernel: all().any(|overflow| overflow.program.rings.kernel)
                || filter.is_some_and(|filter| filter.rings.kernel),
            one_ring: hurried || all().any(|overflow| !overflow.program.rings.user),
            lead: filter.map_or(lead.scatter(), |_| lead.with_branches()),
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Program;
    use crate::sample::{BranchKind, Request, Rings};
    use crate::spec::event::{Event, EventKind, Selector};

    /// The share of samples at each `pc` below 3, for overflows at `starts` in an endless `path`.
    fn shares(path: &[Step], starts: &[usize], branches: Option<BranchFilter>) -> [f64; 3] {
        let counter = CounterId::general(0).unwrap();
        let event = Event {
            kind: EventKind::Cycles,
            selector: Selector::default(),
        };
        let mut overflows = [None; CounterId::COUNT];
        overflows[counter.index()] = Some(Overflow {
            program: Program {
                event,
                rings: Rings::ALL,
                precise: true,
            },
            request: Request {
                precise: true,
                branches,
                ..Request::default()
            },
        });
        let (mut lead, mut shares) = (Lead::new(), [0.0; 3]);
        for start in starts {
            let mut hunt = Hunt::of(CounterSet::of(counter), overflows, &lead, false);
            let mut steps = path.iter().cycle().skip(*start);
            let sampled = steps.find(|step| !hunt.retire(step).is_empty()).unwrap();
            shares[sampled.pc as usize] += 100.0 / starts.len() as f64;
            lead.learn(&hunt);
        }
        shares
    }

    /// `len` steps at `pc`, with a taken branch in each `stride`.
    fn function(pc: u64, len: usize, stride: usize) -> impl Iterator<Item = Step> {
        (1..=len).map(move |index| Step {
            pc,
            kind: Some(BranchKind::Conditional),
            taken: index % stride == 0,
            ..Step::default()
        })
    }

    fn assert_close(shares: [f64; 3], expected: [f64; 3]) {
        let close = |index: usize| (shares[index] - expected[index]).abs() < 3.0;
        assert!((0..3).all(close), "{shares:?}");
    }

    #[test]
    fn samples_with_branches_favour_no_function() {
        let (tight, straight, branchy) = (
            function(0, 100, 2),
            function(1, 250, 250),
            function(2, 150, 7),
        );
        let path: Vec<_> = tight.chain(straight).chain(branchy).collect();
        let mut rng = fastrand::Rng::with_seed(1);
        let starts: Vec<_> = (0..10_000).map(|_| rng.usize(..path.len())).collect();
        let filter = BranchFilter {
            rings: Rings::ALL,
            kinds: BranchFilter::ALL_KINDS,
            call_stack: false,
            depth: 32,
        };
        assert_close(shares(&path, &starts, Some(filter)), [20.0, 50.0, 30.0]);
    }

    #[test]
    fn kicks_at_the_top_of_a_loop_sample_all_of_it() {
        let path = [0, 1, 1, 2].map(|pc| Step {
            pc,
            ..Step::default()
        });
        assert_close(shares(&path, &[0; 4000], None), [25.0, 50.0, 25.0]);
    }
}
