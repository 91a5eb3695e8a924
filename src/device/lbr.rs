// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The branch stack, and its encodings.

use super::registers::{Controls, flag};
use crate::sample::{Branch, BranchFilter, BranchKind, MAX_BRANCHES, Rings};
use crate::spec::amd::{
    BRANCH_FROM_MISPREDICTED, BRANCH_TO_ADDRESS, BRANCH_TO_VALID, DEBUG_EXTN_CTL_LBR_EN,
};
use crate::spec::intel::DEBUGCTL_LBR;
use crate::spec::lbr::*;

/// A branch record as the guest reads it, indexed by `Part`.
pub(super) type Entry = [u64; 3];

/// Each kind's bit in IA32_LBR_CTL and in MSR_LBR_SELECT, and its number in IA32_LBR_x_INFO.
#[rustfmt::skip]
pub(super) const KINDS: [(BranchKind, u64, u64, u8); 7] = [
    (BranchKind::Conditional,  LBR_CTL_COND,          LBR_SELECT_JCC,           0),
    (BranchKind::IndirectJump, LBR_CTL_NEAR_IND_JMP,  LBR_SELECT_NEAR_IND_JMP,  1),
    (BranchKind::DirectJump,   LBR_CTL_NEAR_REL_JMP,  LBR_SELECT_NEAR_REL_JMP,  2),
    (BranchKind::IndirectCall, LBR_CTL_NEAR_IND_CALL, LBR_SELECT_NEAR_IND_CALL, 3),
    (BranchKind::DirectCall,   LBR_CTL_NEAR_REL_CALL, LBR_SELECT_NEAR_REL_CALL, 4),
    (BranchKind::Return,       LBR_CTL_NEAR_RET,      LBR_SELECT_NEAR_RET,      5),
    (BranchKind::Far,          LBR_CTL_OTHER_BRANCH,  LBR_SELECT_FAR_BRANCH,    OTHER_BRANCH),
];

/// Linux decodes the instruction of such an entry itself, so this also serves for "unknown".
const OTHER_BRANCH: u8 = 8;

/// A ring of branch records.
#[derive(Clone, Debug)]
pub(super) struct Stack {
    entries: [Entry; MAX_BRANCHES],
    /// From 1 to [`MAX_BRANCHES`].
    depth: usize,
    /// The place of the youngest entry.
    top: usize,
}

impl Stack {
    pub(super) fn new(depth: usize) -> Self {
        Self {
            entries: Default::default(),
            depth: depth.clamp(1, MAX_BRANCHES),
            top: 0,
        }
    }

    pub(super) fn depth(&self) -> usize {
        self.depth
    }

    pub(super) fn top(&self) -> usize {
        self.top
    }

    pub(super) fn set_top(&mut self, top: usize) {
        self.top = top % self.depth;
    }

    /// The entries by their place in the ring.
    pub(super) fn ring(&mut self) -> &mut [Entry] {
        &mut self.entries[..self.depth]
    }

    fn place(&self, age: usize) -> Option<usize> {
        (age < self.depth).then(|| (self.top + self.depth - age) % self.depth)
    }

    /// The entry that has `age` younger ones.
    pub(super) fn aged(&mut self, age: usize) -> Option<&mut Entry> {
        self.place(age).map(|place| &mut self.entries[place])
    }

    /// All entries, and then empty ones for ever.
    pub(super) fn youngest_first(&self) -> impl Iterator<Item = Entry> {
        (0..).map(|age| self.place(age).map_or([0; 3], |place| self.entries[place]))
    }

    pub(super) fn push(&mut self, entry: Entry) {
        self.set_top(self.top + 1);
        self.entries[self.top] = entry;
    }

    pub(super) fn pop(&mut self) {
        self.entries[self.top] = [0; 3];
        self.set_top(self.top + self.depth - 1);
    }

    pub(super) fn clear(&mut self) {
        self.entries = Default::default();
    }
}

/// The branches that `controls` ask for, if they enable recording.
pub(super) fn filter(format: LbrFormat, controls: &Controls, depth: u8) -> Option<BranchFilter> {
    let (ctl, select) = (controls.lbr_ctl, controls.lbr_select);
    let enabled = match format {
        LbrFormat::Legacy => controls.debug & DEBUGCTL_LBR,
        LbrFormat::Architectural => ctl & LBR_CTL_EN,
        LbrFormat::AmdV2 => ctl & DEBUG_EXTN_CTL_LBR_EN,
    };
    let records = |ctl_bit, select_bit| match format {
        LbrFormat::Architectural => ctl & ctl_bit != 0,
        LbrFormat::Legacy | LbrFormat::AmdV2 => select & select_bit == 0,
    };
    (enabled != 0).then(|| BranchFilter {
        rings: Rings {
            kernel: records(LBR_CTL_OS, LBR_SELECT_CPL_EQ_0),
            user: records(LBR_CTL_USR, LBR_SELECT_CPL_NEQ_0),
        },
        kinds: KINDS
            .iter()
            .map(|&(kind, ctl_bit, select_bit, _)| flag(records(ctl_bit, select_bit), kind.bit()))
            .sum(),
        call_stack: ctl & LBR_CTL_CALL_STACK != 0 || select & LBR_SELECT_EN_CALLSTACK != 0,
        depth,
    })
}

/// `counts` are those of the counters that the guest logs, and zero for the others.
pub(super) fn encode(format: LbrFormat, branch: &Branch, counts: [u8; 4]) -> Entry {
    let mispredicted = branch.mispredicted == Some(true);
    let info = LbrInfo::new()
        .with_mispredicted(mispredicted)
        .with_in_tsx(branch.in_transaction)
        .with_tsx_abort(branch.aborted)
        .with_cycles(branch.cycles.unwrap_or(0));
    match format {
        LbrFormat::Legacy => [branch.from, branch.to, info.into()],
        LbrFormat::Architectural => {
            let kind = KINDS.iter().find(|row| Some(row.0) == branch.kind);
            let counts = counts.iter().rfold(0, |packed, &count| {
                packed << 2 | count.min(LBR_INFO_MAX_COUNT)
            });
            let info = info
                .with_cycles_valid(branch.cycles.is_some())
                .with_branch_type(kind.map_or(OTHER_BRANCH, |row| row.3))
                .with_counts(counts);
            [branch.from, branch.to, info.into()]
        }
        LbrFormat::AmdV2 => [
            branch.from & !BRANCH_FROM_MISPREDICTED | flag(mispredicted, BRANCH_FROM_MISPREDICTED),
            branch.to & BRANCH_TO_ADDRESS | BRANCH_TO_VALID,
            0,
        ],
    }
}
