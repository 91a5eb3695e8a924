// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One executed instruction.

use crate::sample::{Branch, BranchKind, MemoryAccess, MemoryOp, Ring};
use crate::spec::event::{BranchClass, EventKind};

/// An instruction's load, or its store. The first, if it makes several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Touch {
    #[default]
    None,
    At(u64),
    /// At an address that the general registers do not give, as in a gather.
    Somewhere,
}

/// One instruction, and where it leads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Step {
    pub(crate) pc: u64,
    pub(crate) next: u64,
    pub(crate) len: u8,
    pub(crate) ring: Ring,
    pub(crate) next_ring: Ring,
    /// Set for a branch, taken or not.
    pub(crate) kind: Option<BranchKind>,
    pub(crate) taken: bool,
    pub(crate) load: Touch,
    pub(crate) store: Touch,
}

impl Step {
    /// The branch that this step takes.
    pub(crate) fn branch(&self) -> Option<Branch> {
        self.taken.then(|| Branch {
            from: self.pc,
            to: self.next,
            ring: self.next_ring,
            kind: self.kind,
            ..Branch::default()
        })
    }

    /// Whether this step is an event of `kind`. `None` if watching execution cannot tell.
    pub(crate) fn causes(&self, kind: EventKind) -> Option<bool> {
        Some(match kind {
            EventKind::Cycles
            | EventKind::RefCycles
            | EventKind::Instructions
            | EventKind::IbsOp { .. } => true,
            EventKind::Loads | EventKind::LoadLatency => self.load != Touch::None,
            EventKind::Stores | EventKind::StoreSampling => self.store != Touch::None,
            EventKind::Branches(class) => self.kind.is_some_and(|kind| self.is_in(kind, class)),
            _ => return None,
        })
    }

    fn is_in(&self, kind: BranchKind, class: BranchClass) -> bool {
        match class {
            BranchClass::All => true,
            BranchClass::Conditional => kind == BranchKind::Conditional,
            BranchClass::ConditionalTaken => kind == BranchKind::Conditional && self.taken,
            BranchClass::ConditionalNotTaken => !self.taken,
            BranchClass::Unconditional => {
                !matches!(kind, BranchKind::Conditional | BranchKind::Far)
            }
            BranchClass::Taken => self.taken && kind != BranchKind::Far,
            BranchClass::Calls => matches!(kind, BranchKind::DirectCall | BranchKind::IndirectCall),
            BranchClass::Returns => kind == BranchKind::Return,
            BranchClass::Far => kind == BranchKind::Far,
        }
    }

    /// The access that a sample for an event of `kind` reports.
    pub(crate) fn access(&self, kind: EventKind) -> Option<MemoryAccess> {
        self.causes(kind)?;
        let stores = matches!(kind, EventKind::Stores | EventKind::StoreSampling);
        let (op, touch) = match self.load {
            load if !stores && load != Touch::None => (MemoryOp::Load, load),
            _ => (MemoryOp::Store, self.store),
        };
        let address = match touch {
            Touch::None => return None,
            Touch::At(address) => Some(address),
            Touch::Somewhere => None,
        };
        Some(MemoryAccess {
            op,
            address,
            ..MemoryAccess::default()
        })
    }
}
