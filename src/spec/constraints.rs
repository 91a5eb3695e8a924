// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which counters can hold an event, and whether some events fit on a PMU together.
//!
//! A set of counters has the layout of IA32_PERF_GLOBAL_CTRL.

use super::event::Selector;
use super::generation::{ANY, Generation, NONE, Rule};
use super::identity::Vendor;
use super::intel::{MSR_OFFCORE_RSP_0, MSR_OFFCORE_RSP_1, fixed};

/// What an event needs of a PMU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Constraint {
    /// The counters that can count it.
    pub(crate) counters: u64,
    /// The counters on which PEBS names the very instruction that caused it.
    pub(crate) precise: u64,
    /// The MSR that qualifies it, and the value that it needs there.
    pub(crate) extra: Option<(u32, u64)>,
}

impl Generation {
    /// What `selector` needs of this generation's PMU.
    pub(crate) fn constraint(&self, selector: Selector) -> Constraint {
        let Selector { code, umask, .. } = selector;
        let applies = |(codes, umasks, ..): &&Rule| {
            codes.contains(&code) && (umasks.is_empty() || umasks.contains(&umask))
        };
        let rule = self.constraints.iter().find(applies);
        let (general, precise) = rule.map_or((ANY, NONE), |rule| (rule.2, rule.3));
        // A fixed counter has no counter mask and no edge detector.
        let plain = selector.cmask == 0 && !selector.edge && !selector.invert;
        let also = |number| if plain { fixed(number) } else { NONE };
        let (counters, precise) = match (self.vendor, code, umask) {
            (Vendor::Amd, ..) => (ANY, NONE),
            (_, 0x00, 1) => (also(0), also(0)),
            (_, 0x00, 2..=4) => (also(umask - 1), NONE),
            (_, 0x00, _) => (NONE, NONE),
            (_, 0xc0, 0) => (general | also(0), precise),
            (_, 0x3c, 0) => (general | also(1), precise),
            _ => (general, precise),
        };
        let event = u16::from(umask) << 8 | code;
        let mut msrs = self.extra_msrs.iter();
        let msr = msrs.find(|msr| msr.events.contains(&event));
        Constraint {
            counters,
            precise,
            extra: msr.map(|msr| (msr.index, selector.extra.unwrap_or(0))),
        }
    }
}

/// Gives each event a counter of its own among those `available`, and returns their bit numbers.
pub(crate) fn assign(events: &[Constraint], available: u64) -> Option<Vec<u32>> {
    let mut holders = [None; 64];
    let placed = |event| place(event, events, &mut holders, &mut { available });
    if !extra_msrs_suffice(events) || !(0..events.len()).all(placed) {
        return None;
    }
    let counter_of = |event| (0..64).find(|&bit| holders[bit as usize] == Some(event));
    (0..events.len()).map(counter_of).collect()
}

/// Finds `event` one of the `untried` counters, moving others on if need be.
fn place(
    event: usize,
    events: &[Constraint],
    holders: &mut [Option<usize>; 64],
    untried: &mut u64,
) -> bool {
    while let choices @ 1.. = events[event].counters & *untried {
        let bit = choices.trailing_zeros() as usize;
        *untried &= !(1 << bit);
        if holders[bit].is_none_or(|holder| place(holder, events, holders, untried)) {
            holders[bit] = Some(event);
            return true;
        }
    }
    false
}

/// Events share an MSR if they need the same value. Either offcore MSR serves any offcore event.
fn extra_msrs_suffice(events: &[Constraint]) -> bool {
    let interchange = |(msr, value)| match msr {
        MSR_OFFCORE_RSP_1 => (MSR_OFFCORE_RSP_0, value),
        _ => (msr, value),
    };
    let needs = events.iter().filter_map(|event| event.extra);
    let mut needs: Vec<_> = needs.map(interchange).collect();
    needs.sort_unstable();
    needs.dedup();
    needs
        .chunk_by(|a, b| a.0 == b.0)
        .all(|values| values.len() == 1 || values.len() == 2 && values[0].0 == MSR_OFFCORE_RSP_0)
}

#[cfg(test)]
mod tests;
