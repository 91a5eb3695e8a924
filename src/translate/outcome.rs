// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the translator and its caller tell each other.

use std::ops::Range;

use crate::guest::{Context, Detour};
use crate::sample::{Branch, BranchFilter, CounterId};
use crate::spec::event::EventKind;
use crate::trace::Step;

/// What a stay in the copy has to observe.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Needs {
    /// For each running counter, its event and the number of those up to its overflow.
    pub(crate) counters: [Option<(EventKind, u64)>; CounterId::COUNT],
    pub(crate) branches: Option<BranchFilter>,
}

/// How a program is to go on.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Start {
    Copy(Detour),
    /// It has to run one instruction itself.
    AfterOneStep,
    /// It has to run this code itself.
    Never,
}

/// Where a stay has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// At one of the program's instructions.
    Program,
    /// In the kernel, at a page fault's handler or still before the return to the program.
    Kernel,
    /// At the kernel's entry point, after this SYSCALL, which is yet to be counted.
    SystemCall(Step),
    /// Outside the copy, where the vCPU may have run uncounted.
    Strayed,
}

/// What a stay has done to the branch stack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct History {
    /// The ages of the earlier entries that are left.
    pub(crate) kept: Range<usize>,
    /// The entries on top of those, oldest first.
    pub(crate) added: Vec<Branch>,
}

/// The guest's own state, after a stay in the copy.
#[derive(Clone, Debug)]
pub(crate) struct Left {
    pub(crate) context: Context,
    pub(crate) ending: Ending,
    /// The program's next instruction.
    pub(crate) pc: u64,
    pub(crate) history: Option<History>,
}
