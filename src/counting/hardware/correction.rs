// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What running in a VM adds to the counts of instructions and branches, and takes from them.
//!
//! An instruction that traps never retires, so no counter sees it. The trap may count in its place:
//! an exception as a far branch, and on AMD the VMRUN that resumes the guest as an instruction and
//! a branch. The probe measures both, and the source corrects its totals.

use super::encode::HostEvent;
use crate::counting::kicked::Emulated;
use crate::sample::{Ring, Rings};
use crate::spec::event::{BranchClass, EventKind};

/// The events that a trap can add to.
pub(super) const AFFECTED: [EventKind; 4] = [
    EventKind::Instructions,
    EventKind::Branches(BranchClass::All),
    EventKind::Branches(BranchClass::Taken),
    EventKind::Branches(BranchClass::Far),
];

/// The events that the host counts, and the guest has not caused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Excess {
    /// For each entry to the guest.
    pub(super) entry: u64,
    /// For each RDPMC in ring 3, besides its entries.
    pub(super) rdpmc: u64,
}

/// The excess that the probe found for each kind of event in each set of rings.
#[derive(Clone, Debug, Default)]
pub(super) struct Corrections(pub(super) Vec<(EventKind, Rings, Excess)>);

impl Corrections {
    fn excess(&self, kind: EventKind, rings: Rings) -> Excess {
        let found = self.0.iter().find(|row| (row.0, row.1) == (kind, rings));
        found.map_or_else(Excess::default, |row| row.2)
    }

    /// The kinds of event that an entry to the guest adds to.
    pub(super) fn raised_by_entries(&self) -> impl Iterator<Item = EventKind> {
        (AFFECTED.into_iter()).filter(|kind| self.excess(*kind, Rings::ALL).entry != 0)
    }

    /// What each entry to the guest adds to `event`.
    pub(super) fn per_entry(&self, event: &HostEvent) -> u64 {
        self.excess(event.counts(), event.rings).entry
    }

    /// What `event` lacks after `instruction`. It is negative if the trap counts for more.
    pub(super) fn credit(&self, event: &HostEvent, instruction: Emulated) -> i64 {
        let (kind, rings) = (event.counts(), event.rings);
        let (ring, excess) = match instruction {
            Emulated::Msr => (Ring::Kernel, 0),
            Emulated::Rdpmc(Ring::User) => (Ring::User, self.excess(kind, rings).rdpmc),
            // This trap never leaves ring 0.
            Emulated::Rdpmc(Ring::Kernel) => {
                let excess = self.excess(kind, Rings::ALL).rdpmc;
                (Ring::Kernel, excess * u64::from(rings.kernel))
            }
        };
        i64::from(kind == EventKind::Instructions && rings.contains(ring)) - excess.cast_signed()
    }
}

/// The excess of each of `traps`, if they added `surplus` events in all. It is zero unless the
/// surplus is close to a small multiple.
pub(super) fn per_trap(surplus: u64, traps: u64) -> u64 {
    const MOST: u64 = 4;
    let each = surplus.saturating_add(traps / 2).checked_div(traps);
    each.filter(|each| *each <= MOST && surplus.abs_diff(each * traps) <= traps / 4)
        .unwrap_or(0)
}
