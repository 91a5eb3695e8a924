// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The events that a guest may count on the host's counters.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::device::Feature;
use crate::spec::event::{BranchClass, EventKind, Selector};
use crate::spec::generation::Generation;
use crate::spec::model::{Model, Vendor};

/// The name of the loads, stores and IBS operations that memory sampling uses.
const MEMORY: &str = "memory";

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
///   `cache-misses`, `topdown` or `memory`;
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

/// An event code and unit mask, placed as in a selector register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RawEvent(pub(super) u64);

impl RawEvent {
    const BITS: u64 = 0xf_0000_ffff;

    pub(super) fn of(selector: Selector) -> Self {
        let code = u64::from(selector.code);
        Self((code & 0xf00) << 24 | u64::from(selector.umask) << 8 | code & 0xff)
    }

    fn parse(word: &str) -> Option<Self> {
        let digits = word.strip_prefix('r').unwrap_or(word);
        let digits = digits.strip_prefix("0x").unwrap_or(digits);
        let bits = u64::from_str_radix(digits, 16).ok()?;
        (digits != word && bits & !Self::BITS == 0).then_some(Self(bits))
    }
}

impl fmt::Display for RawEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "r{:04x}", self.0)
    }
}

fn names() -> impl Iterator<Item = &'static str> {
    EVENTS.iter().map(|event| event.0.name()).chain([MEMORY])
}

/// The general events in a model's formulas for the first level of top-down analysis.
fn topdown_events(generation: &Generation) -> &'static [u64] {
    match (generation.vendor, generation.model) {
        (Vendor::Amd, _) => &[
            0x00a9,
            0x00c1,
            0x07aa,
            0x1_0000_01a0,
            0x1_0000_1ea0,
            0x1_0000_60a0,
        ],
        (_, Some(Model::Icx)) => &[0x010d, 0x100d, 0x02a4, 0x019c, 0x02c2],
        (_, Some(Model::Spr | Model::Gnr)) => {
            &[0x10ad, 0x02a4, 0x04a4, 0x08a4, 0x10a4, 0x019c, 0x02c2]
        }
        (_, Some(Model::Srf)) => &[0x0071, 0x0072, 0x0073, 0x0074],
        _ => &[0x010d, 0x010e, 0x019c, 0x02c2],
    }
}

impl EventPolicy {
    pub(crate) fn allows_kind(&self, kind: EventKind) -> bool {
        use EventKind::{IbsOp, LoadLatency, LoadLatencyAux, Loads, StoreSampling, Stores};
        let name = match kind {
            Loads | Stores | LoadLatency | StoreSampling | LoadLatencyAux | IbsOp { .. } => {
                Some(MEMORY)
            }
            _ => EVENTS.iter().find(|e| e.1 == kind).map(|e| e.0.name()),
        };
        self.all || name.is_some_and(|name| self.names.contains(name))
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
            || self.allows_kind(EventKind::Slots) && topdown_events(generation).contains(&raw.0)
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
