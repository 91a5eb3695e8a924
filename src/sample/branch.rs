// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Taken branches.

use super::ring::{Ring, Rings};

/// The deepest branch stack of any model.
pub(crate) const MAX_BRANCHES: usize = 32;

/// The kinds of branch that a filter tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BranchKind {
    Conditional,
    IndirectJump,
    DirectJump,
    IndirectCall,
    DirectCall,
    Return,
    /// System calls, interrupts, exceptions and their returns.
    Far,
}

impl BranchKind {
    /// This kind's bit in [`BranchFilter::kinds`].
    pub(crate) const fn bit(self) -> u8 {
        1 << self as u8
    }
}

/// One taken branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Branch {
    pub(crate) from: u64,
    pub(crate) to: u64,
    /// The ring in which the branch ends.
    pub(crate) ring: Ring,
    pub(crate) kind: Option<BranchKind>,
    pub(crate) mispredicted: Option<bool>,
    pub(crate) in_transaction: bool,
    pub(crate) aborted: bool,
    /// Core cycles since the previous entry.
    pub(crate) cycles: Option<u16>,
    /// Events of general counters 0 to 3 since the previous entry.
    pub(crate) counts: Option<[u8; 4]>,
}

/// The branches that the guest records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BranchFilter {
    pub(crate) rings: Rings,
    /// A set of [`BranchKind::bit`].
    pub(crate) kinds: u8,
    /// Calls push and returns pop.
    pub(crate) call_stack: bool,
    /// At most [`MAX_BRANCHES`].
    pub(crate) depth: u8,
}

/// What a branch does to the stack of records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recorded {
    Pushed,
    Popped,
}

impl BranchFilter {
    pub(crate) const ALL_KINDS: u8 = 0x7f;

    /// Whether `branch` passes. One of unknown kind passes only a filter that takes every kind.
    pub(crate) fn accepts(&self, branch: &Branch) -> bool {
        let needed = branch.kind.map_or(Self::ALL_KINDS, BranchKind::bit);
        self.rings.contains(branch.ring) && self.kinds & needed == needed
    }

    /// What `branch` does to the stack, if anything.
    pub(crate) fn records(&self, branch: &Branch) -> Option<Recorded> {
        const CALL_LEN: u64 = 5;
        match branch.kind {
            _ if !self.accepts(branch) => None,
            Some(BranchKind::Return) if self.call_stack => Some(Recorded::Popped),
            // A call to the next instruction only fetches its address, and never returns.
            Some(BranchKind::DirectCall)
                if self.call_stack && branch.to == branch.from.wrapping_add(CALL_LEN) =>
            {
                None
            }
            _ => Some(Recorded::Pushed),
        }
    }
}

/// Consecutive branches, youngest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct BranchStack {
    entries: [Branch; MAX_BRANCHES],
    len: usize,
}

impl BranchStack {
    pub(crate) fn youngest_first(&self) -> &[Branch] {
        &self.entries[..self.len]
    }
}

impl FromIterator<Branch> for BranchStack {
    /// Keeps the first [`MAX_BRANCHES`] of `branches`, which come youngest first.
    fn from_iter<I: IntoIterator<Item = Branch>>(branches: I) -> Self {
        let mut stack = Self::default();
        for (entry, branch) in stack.entries.iter_mut().zip(branches) {
            *entry = branch;
            stack.len += 1;
        }
        stack
    }
}
