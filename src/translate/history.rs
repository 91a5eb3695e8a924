// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The log of taken branches that a copy keeps while the LBR records.
//!
//! It is a ring as deep as the LBR, which a call stack also pops. A slot holds the number of a branch,
//! and beside it the target of an indirect one. Slots start with the ages of the LBR's own entries, so
//! the ring also shows which of those are left.

use zerocopy::IntoBytes;

use super::layout::{LOG, LOG_HEAD, LOG_TARGETS};
use super::memory::Part;
use super::outcome::History;
use crate::sample::{Branch, BranchFilter, BranchKind, MAX_BRANCHES, Recorded, Ring};

/// Added to an age. No branch has such a number.
const EARLIER: u64 = 1 << 31;

/// A branch instruction that the copy logs. The first has the number 1.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub(super) from: u64,
    /// The distance to its target, if it is a direct one.
    pub(super) reach: Option<i64>,
    pub(super) kind: BranchKind,
}

impl Site {
    /// `target` is that of an indirect branch.
    pub(super) fn taken(&self, target: u64) -> Branch {
        Branch {
            from: self.from,
            to: (self.reach).map_or(target, |reach| self.from.wrapping_add_signed(reach)),
            ring: Ring::User,
            kind: Some(self.kind),
            ..Branch::default()
        }
    }
}

/// The bytes from one slot to the next. The head is a byte, so it wraps by itself.
pub(super) fn stride(filter: &BranchFilter) -> usize {
    256 / usize::from(filter.depth)
}

/// The quadword of the slot that is `age` behind `head`.
fn slot(filter: &BranchFilter, head: u8, age: usize) -> usize {
    usize::from(head.wrapping_sub(((age + 1) * stride(filter)) as u8)) / 8
}

pub(super) fn reset(filter: &BranchFilter, part: Part) {
    let mut slots = [0; MAX_BRANCHES];
    (0..filter.depth.into()).for_each(|age| slots[slot(filter, 0, age)] = EARLIER + age as u64);
    part.write(LOG, slots.as_bytes());
    part.write(LOG_HEAD, &[0]);
}

/// What the stay has logged. It has ended before the branch `unlogged`, to `target`, was.
pub(super) fn read(
    filter: &BranchFilter,
    sites: &[Site],
    (unlogged, target): (u32, u64),
    part: Part,
) -> History {
    let site = |number: u64| sites.get((number as usize).wrapping_sub(1));
    let mut slots: [u64; MAX_BRANCHES] = part.read(LOG);
    let mut targets: [u64; MAX_BRANCHES] = part.read(LOG_TARGETS);
    let mut head = part.read::<1>(LOG_HEAD)[0] as u8;
    match site(unlogged.into()).and_then(|site| filter.records(&site.taken(target))) {
        Some(Recorded::Pushed) => {
            head = head.wrapping_add(stride(filter) as u8);
            let top = slot(filter, head, 0);
            (slots[top], targets[top]) = (unlogged.into(), target);
        }
        Some(Recorded::Popped) => {
            slots[slot(filter, head, 0)] = 0;
            head = head.wrapping_sub(stride(filter) as u8);
        }
        None => {}
    }

    let places = (0..filter.depth.into()).map(|age| slot(filter, head, age));
    let taken = |place: usize| Some(site(slots[place])?.taken(targets[place]));
    let mut added = Vec::from_iter(places.clone().map_while(taken));
    added.reverse();
    let mut ages = (places.skip(added.len()))
        .map_while(|place| slots[place].checked_sub(EARLIER))
        .map(|age| age as usize % MAX_BRANCHES);
    let kept = (ages.next()).map_or(0..0, |youngest| youngest..youngest + 1 + ages.count());
    History { kept, added }
}
