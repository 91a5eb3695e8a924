// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Decides which of the traced instructions is the sample.
//!
//! A sample of time belongs to the instruction at which the kick found the guest. Any later one
//! would be picked by counting instructions, which slights the slow ones. A branch stack needs the
//! instructions *before* the sample, so the search then waits for that same instruction to run again.
//!
//! A sample of loads, branches or instructions is not tied to the kick, which favours slow
//! instructions. It falls a number of events later that does not depend on the program.

use crate::device::Overflow;
use crate::sample::Ring;
use crate::spec::event::EventKind;
use crate::trace::Step;

/// The most instructions that are traced for one sample.
pub(super) const LONGEST: u32 = 8192;

/// A short stack will do after this many entries to a kernel that is not traced. At each one, the
/// kernel may switch tasks, and the sample is then lost.
const ENOUGH_KERNEL_ENTRIES: u32 = 2;
/// The search ends after this many, as each costs several exits.
const MOST_KERNEL_ENTRIES: u32 = 16;

/// A sample of events falls on any of this many.
pub(super) const SPREAD: u32 = 16;

/// The instructions that typical code runs for each taken branch, with some to spare.
const INSTRUCTIONS_PER_BRANCH: u32 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Goal {
    /// The instruction at this address, once the branch stack is full.
    Instruction(u64),
    /// The event after this many more.
    Event(u32),
}

/// The state of one search. A clone can be tried on a forecast.
#[derive(Clone, Debug)]
pub(super) struct Search {
    pub(super) overflow: Overflow,
    pub(super) goal: Goal,
    /// The instructions that have retired, and the branches among them that the guest records.
    pub(super) seen: u32,
    branches: u32,
    kernel_entries: u32,
    /// Where the last instruction led.
    next: u64,
    /// The last value of `seen` at which a sample would have been fair, if with a short stack.
    pub(super) candidate: Option<u32>,
    /// From this value of `seen` on, a short stack will do.
    pub(super) settle_at: u32,
}

impl Search {
    /// A search from the instruction at `pc`. `spread` is below [`SPREAD`].
    pub(super) fn new(overflow: Overflow, pc: u64, spread: u32) -> Self {
        let (kind, request) = (overflow.program.event.kind, overflow.request);
        let depth = request.branches.map_or(0, |filter| u32::from(filter.depth));
        let goal = match kind {
            EventKind::IbsOp { .. } => Goal::Event(spread),
            _ if kind.is_time() || Step::default().causes(kind).is_none() => Goal::Instruction(pc),
            EventKind::Branches(_) => Goal::Event(spread + 2 * depth),
            _ if kind.is_access() => Goal::Event(spread + INSTRUCTIONS_PER_BRANCH / 3 * depth),
            _ => Goal::Event(spread + INSTRUCTIONS_PER_BRANCH * depth),
        };
        Self {
            overflow,
            goal,
            seen: 0,
            branches: 0,
            kernel_entries: 0,
            next: pc,
            // An interrupt reports the instruction that has yet to run.
            candidate: (!request.precise).then_some(0),
            settle_at: LONGEST / 2,
        }
    }

    /// Whether ring 0 has to be traced.
    pub(super) fn follows_kernel(&self) -> bool {
        let Overflow { program, request } = self.overflow;
        program.rings.kernel || request.branches.is_some_and(|filter| filter.rings.kernel)
    }

    pub(super) fn is_spent(&self) -> bool {
        self.seen >= LONGEST || self.kernel_entries > MOST_KERNEL_ENTRIES
    }

    /// The address and ring that a sample would report if it were taken after `step`.
    fn reported(&self, step: &Step) -> (u64, Ring) {
        match self.overflow.request.precise {
            true => (step.pc, step.ring),
            false => (step.next, step.next_ring),
        }
    }

    /// Whether a sample after `step` would be one of the event, fair or not.
    pub(super) fn allows(&self, step: &Step) -> bool {
        let program = self.overflow.program;
        program.rings.contains(self.reported(step).1)
            && step.causes(program.event.kind) != Some(false)
    }

    /// Takes note of `step`, and returns whether the sample is to be taken after it.
    pub(super) fn retire(&mut self, step: &Step) -> bool {
        self.seen += 1;
        let filter = self.overflow.request.branches;
        let recorded = filter
            .zip(step.branch())
            .is_some_and(|(f, b)| f.accepts(&b));
        self.branches += u32::from(recorded);
        self.kernel_entries += u32::from(step.next_ring == Ring::Kernel && !self.follows_kernel());
        // No traced step leads to where the kernel returns, so an interrupt skids by one from there.
        let resumes = std::mem::replace(&mut self.next, step.next) != step.pc && !step.taken;
        let is_at = |pc| self.reported(step).0 == pc || resumes && step.pc == pc;
        let ready = match self.goal {
            _ if !self.allows(step) => return false,
            Goal::Instruction(pc) if !is_at(pc) => return false,
            Goal::Instruction(_) => {
                filter.is_none_or(|f| self.branches >= f.depth.into())
                    || self.kernel_entries >= ENOUGH_KERNEL_ENTRIES
            }
            Goal::Event(left) => {
                self.goal = Goal::Event(left.saturating_sub(1));
                left == 0
            }
        };
        self.candidate = Some(self.seen);
        ready || self.seen >= self.settle_at
    }
}
