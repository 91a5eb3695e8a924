// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The events that a copy can count, and what it does about each.

use super::outcome::Needs;
use crate::sample::BranchFilter;
use crate::spec::event::BranchClass::{self, *};
use crate::spec::event::EventKind;
use crate::trace::Step;

/// The most instructions in a block.
pub(super) const LONGEST: usize = 48;
/// No stay in the copy counts this many events. It lasts milliseconds.
const MOST_EVENTS: u64 = 1 << 32;

const fn branches(class: BranchClass) -> EventKind {
    EventKind::Branches(class)
}

/// The event of each total. A copy has no far branches.
pub(super) const KINDS: [EventKind; 11] = [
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
    branches(Unconditional),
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
    pub(super) const INSTRUCTIONS: Self = Self(1);
    const ACCESSES: Self = Self(0b110);

    pub(super) fn has(self, number: usize) -> bool {
        self.0 >> number & 1 != 0
    }

    pub(super) fn has_accesses(self) -> bool {
        self.0 & Self::ACCESSES.0 != 0
    }

    pub(super) fn iter(self) -> impl Iterator<Item = usize> {
        (0..16 - self.0.leading_zeros() as usize).filter(move |number| self.has(*number))
    }

    /// Those among these to which `step` adds one.
    pub(super) fn caused_by(self, step: &Step) -> Self {
        let caused = self
            .iter()
            .filter(|number| step.causes(KINDS[*number]) == Some(true));
        Self(caused.map(|number| 1 << number).sum())
    }
}

/// What a copy adds to the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Style {
    pub(super) tallies: Tallies,
    /// Those for which it stops once the budget is spent.
    pub(super) limited: Tallies,
    /// The branches that it logs.
    pub(super) branches: Option<BranchFilter>,
    /// A watchpoint may stop it after any store, so each has to complete the program's instruction.
    pub(super) watched: bool,
}

impl Style {
    /// One that does all that both do, but logs the branches of `self` if they differ in that.
    pub(super) fn with(self, other: Self) -> Self {
        Self {
            tallies: Tallies(self.tallies.0 | other.tallies.0),
            limited: Tallies(self.limited.0 | other.limited.0),
            branches: self.branches.or(other.branches),
            watched: self.watched || other.watched,
        }
    }
}

/// The events of each kind that a stay may have, short of an overflow.
#[derive(Clone, Copy, Debug)]
pub(super) struct Allowance([u64; KINDS.len()]);

impl Allowance {
    /// With the style that it takes. `None` if an overflow is so near that the tracer has to go on.
    pub(super) fn of(needs: &Needs) -> Option<(Self, Style)> {
        let mut this = Self([MOST_EVENTS; KINDS.len()]);
        let mut style = Style {
            tallies: Tallies::INSTRUCTIONS,
            limited: Tallies::default(),
            branches: needs.branches.filter(|filter| filter.rings.user),
            watched: false,
        };
        for (kind, to_overflow) in needs.counters.iter().flatten() {
            let Some(number) = number_of(*kind) else {
                continue;
            };
            // A spent budget stops the copy at most two blocks short, so it does not start again there.
            if *to_overflow <= 2 * most_in_block(number) {
                return None;
            }
            this.0[number] = this.0[number].min(to_overflow - 1);
            style.tallies.0 |= 1 << number;
            style.limited.0 |= u16::from(*to_overflow <= MOST_EVENTS) << number;
        }
        Some((this, style))
    }

    /// What the copy starts with. It stops at the block that makes one negative.
    pub(super) fn budgets(&self) -> [u64; KINDS.len()] {
        std::array::from_fn(|number| self.0[number] - most_in_block(number))
    }

    /// The events, from what is `left` of the budgets and what the copy still `owed` them.
    pub(super) fn spent(
        &self,
        left: [u64; KINDS.len()],
        owed: [i8; KINDS.len()],
    ) -> [u64; KINDS.len()] {
        let budgets = self.budgets();
        std::array::from_fn(|number| {
            let spent = budgets[number].wrapping_sub(left[number]);
            (spent.wrapping_add_signed(owed[number].into()) % MOST_EVENTS).min(self.0[number])
        })
    }
}

fn most_in_block(number: usize) -> u64 {
    match KINDS[number] {
        EventKind::Branches(_) => 1,
        _ => LONGEST as u64,
    }
}
