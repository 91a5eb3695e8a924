// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The events that a guest may count on the host's counters.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::device::Feature;
use crate::spec::event::{BranchClass, EventKind, RawEvent, Selector};
use crate::spec::generation::Generation;
use crate::spec::identity::Vendor;

/// The name of the loads, stores and IBS operations that memory sampling uses.
const MEMORY: &str = "memory";
/// The name of the events for which [`is_retired`] holds.
const RETIRED: &str = "retired";

/// The features that are events, each with the kind that it counts.
pub(super) const EVENTS: [(Feature, EventKind); 8] = [
    (Feature::Cycles, EventKind::Cycles),
    (Feature::RefCycles, EventKind::RefCycles),
    (Feature::Instructions, EventKind::Instructions),
    (Feature::Branches, EventKind::Branches(BranchClass::All)),
    (Feature::BranchMisses, EventKind::BranchMisses),
    (Feature::CacheReferences, EventKind::CacheReferences),
    (Feature::CacheMisses, EventKind::CacheMisses),
    (Feature::Topdown, EventKind::Slots),
];

/// The events that a guest may count on the host's counters. Any other reads zero.
///
/// It is parsed from a list with commas, of:
///
/// - `cycles`, `ref-cycles`, `instructions`, `branches`, `branch-misses`, `cache-references`,
///   `cache-misses`, `topdown`, `memory` or `retired`;
/// - `default`, for all of those;
/// - an event of the guest's model as perf writes it, such as `r01d1`: unit mask, then code;
/// - `all`, for every event of the core. Some show what a sibling thread or the whole chip does.
///
/// ```
/// let mut config = vm_pmu::Config::default();
/// config.events = "default,r01d1".parse()?;
/// # Ok::<(), vm_pmu::EventPolicyError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventPolicy {
    all: bool,
    names: BTreeSet<&'static str>,
    raw: BTreeSet<RawEvent>,
}

/// A word that an [`EventPolicy`] cannot hold.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "unknown event `{0}`: choose from default, all, {names}, or a unit mask and event code such as \
     r01d1",
    names = Vec::from_iter(names()).join(", ")
)]
pub struct EventPolicyError(String);

fn names() -> impl Iterator<Item = &'static str> {
    EVENTS
        .iter()
        .map(|event| event.0.name())
        .chain([MEMORY, RETIRED])
}

/// Whether `selector` counts the guest's own retired instructions or operations by their kind.
/// Unlike hits, stalls and interrupts, those show nothing of what else runs on the host.
fn is_retired(vendor: Vendor, selector: Selector) -> bool {
    match (vendor, selector.code) {
        // Instructions, operations, branches, mispredicted ones, and kinds of arithmetic.
        (Vendor::Intel, 0xc0 | 0xc2 | 0xc4 | 0xc5 | 0xc7 | 0xc8 | 0xcf | 0xe5 | 0xe7) => true,
        // Accesses that are locked, that span two cache lines, or of any kind.
        (Vendor::Intel, 0xd0) => matches!(selector.umask, 0x21 | 0x41..=0x43 | 0x81..=0x83),
        // Floating-point operations, and locked instructions.
        (Vendor::Amd, 0x02 | 0x03 | 0x08 | 0x0a..=0x0d | 0x25) => true,
        // Instructions, operations, and branches of each kind.
        (Vendor::Amd, 0xc0..=0xc6 | 0xc8..=0xcc | 0xd1 | 0xd2) => true,
        (Vendor::Amd, 0x1c1 | 0x1c2 | 0x1c7..=0x1c9 | 0x1d0) => true,
        _ => false,
    }
}

impl EventPolicy {
    pub(crate) fn allows_kind(&self, kind: EventKind) -> bool {
        use EventKind::{IbsOp, LoadLatency, LoadLatencyAux, Loads, StoreSampling, Stores};
        let name = match kind {
            Loads | Stores | LoadLatency | StoreSampling | LoadLatencyAux | IbsOp { .. } => {
                Some(MEMORY)
            }
            EventKind::Branches(_) => Some(Feature::Branches.name()),
            _ => EVENTS.iter().find(|e| e.1 == kind).map(|e| e.0.name()),
        };
        self.all || name.is_some_and(|name| self.names.contains(name))
    }

    /// Whether any of these raw encodings, which have no neutral meaning, is allowed.
    pub(crate) fn allows_any(&self, events: &[u16]) -> bool {
        self.all
            || events
                .iter()
                .any(|event| self.raw.contains(&RawEvent((*event).into())))
    }

    /// Whether a guest of `generation` may count `selector`, which without its counter mask and
    /// edge flag would count `kind`.
    pub(super) fn allows(
        &self,
        generation: &Generation,
        selector: Selector,
        kind: EventKind,
    ) -> bool {
        let raw = RawEvent::of(selector);
        self.allows_kind(kind)
            || self.raw.contains(&raw)
            || self.names.contains(RETIRED) && is_retired(generation.vendor, selector)
            || self.allows_kind(EventKind::Slots) && generation.topdown_events.contains(&raw.0)
    }
}

impl Default for EventPolicy {
    fn default() -> Self {
        Self {
            all: false,
            names: names().collect(),
            raw: BTreeSet::new(),
        }
    }
}

impl FromStr for EventPolicy {
    type Err = EventPolicyError;

    fn from_str(list: &str) -> Result<Self, EventPolicyError> {
        let mut policy = Self::default();
        policy.names.clear();
        let list = list.trim();
        for given in list.strip_suffix(',').unwrap_or(list).split(',') {
            let word = given.trim().to_ascii_lowercase();
            match (word.as_str(), names().find(|name| *name == word)) {
                ("all", _) => policy.all = true,
                ("default", _) => policy.names.extend(names()),
                (_, Some(name)) => policy.names.extend([name]),
                (_, None) => {
                    let unknown = || EventPolicyError(given.trim().to_owned());
                    policy
                        .raw
                        .insert(RawEvent::parse(&word).ok_or_else(unknown)?);
                }
            }
        }
        Ok(policy)
    }
}

impl fmt::Display for EventPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = Vec::from_iter(self.all.then(|| "all".to_owned()));
        if self.names.len() == names().count() {
            words.push("default".to_owned());
        } else {
            words.extend(self.names.iter().map(|name| (*name).to_owned()));
        }
        words.extend(self.raw.iter().map(RawEvent::to_string));
        f.pad(&words.join(","))
    }
}
