// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The events that a copy can count.

use crate::spec::event::BranchClass::{self, *};
use crate::spec::event::EventKind;
use crate::trace::Step;

const fn branches(class: BranchClass) -> EventKind {
    EventKind::Branches(class)
}

/// The event of each total. A copy has no far branches.
pub(super) const KINDS: [EventKind; 10] = [
    EventKind::Instructions,
    EventKind::Loads,
    EventKind::Stores,
    branches(All),
    branches(Conditional),
    branches(ConditionalTaken),
    branches(ConditionalNotTaken),
    branches(Taken),
    branches(Calls),
    branches(Returns),
];

/// The total that counts `kind`.
pub(super) fn number_of(kind: EventKind) -> Option<usize> {
    let kind = match kind {
        EventKind::LoadLatency => EventKind::Loads,
        EventKind::StoreSampling => EventKind::Stores,
        _ if Step::default().causes(kind) == Some(true) => EventKind::Instructions,
        _ => kind,
    };
    KINDS.iter().position(|listed| *listed == kind)
}

/// A set of totals, with a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tallies(pub(super) u16);

impl Tallies {
    pub(super) const ACCESSES: Self = Self(0b110);

    pub(super) fn iter(self) -> impl Iterator<Item = usize> {
        (0..KINDS.len()).filter(move |number| self.0 >> number & 1 != 0)
    }

    /// Those among these to which `step` adds one.
    pub(super) fn caused_by(self, step: &Step) -> Self {
        let caused = self
            .iter()
            .filter(|number| step.causes(KINDS[*number]) == Some(true));
        Self(caused.map(|number| 1 << number).sum())
    }
}
