// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Any other Intel processor: what KVM's own PMU offers too, so guests cope with it.

use crate::spec::event::BranchClass::*;
use crate::spec::event::Encoding;
use crate::spec::event::EventKind::*;
use crate::spec::generation::Generation;
use crate::spec::identity::Vendor;

pub(super) const PMU: Generation = Generation {
    name: "intel",
    vendor: Vendor::Intel,
    cpus: (0, &[]),
    imposed: (0, 0),
    version: 2,
    general_counters: 4,
    fixed_counters: 3,
    metrics: 0,
    pebs: None,
    ibs: None,
    lbr: None,
    branch_counters: false,
    extra_msrs: &[],
    events: &[EVENTS, REF_TSC],
    perf_names: &[],
    topdown_events: &[0x010d, 0x010e, 0x019c, 0x02c2],
    constraints: &[],
};

/// The architectural events (Intel SDM, volume 3B, "Pre-defined Architectural Performance
/// Events"), and the pseudo-encodings of the fixed counters.
pub(super) const EVENTS: &[Encoding] = &[
    (0x00, 0x01, Instructions),
    (0x00, 0x02, Cycles),
    (0x00, 0x03, RefCycles),
    (0x00, 0x04, Slots),
    (0x3c, 0x00, Cycles),
    (0xc0, 0x00, Instructions),
    (0xc4, 0x00, Branches(All)),
    (0xc5, 0x00, BranchMisses),
    (0x2e, 0x4f, CacheReferences),
    (0x2e, 0x41, CacheMisses),
];

/// Up to Ice Lake this encoding counts the crystal clock instead.
pub(super) const REF_TSC: &[Encoding] = &[(0x3c, 0x01, RefCycles)];
