// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Any other AMD processor: the six core counters.

use super::intel;
use crate::spec::amd::CORE_COUNTERS;
use crate::spec::event::BranchClass::*;
use crate::spec::event::Encoding;
use crate::spec::event::EventKind::*;
use crate::spec::generation::Generation;
use crate::spec::identity::Vendor;

pub(super) const PMU: Generation = Generation {
    name: "amd",
    vendor: Vendor::Amd,
    version: 1,
    general_counters: CORE_COUNTERS,
    fixed_counters: 0,
    events: &[EVENTS],
    topdown_events: &[
        0x00a9,
        0x00c1,
        0x07aa,
        0x1_0000_01a0,
        0x1_0000_1ea0,
        0x1_0000_60a0,
    ],
    ..intel::PMU
};

pub(super) const EVENTS: &[Encoding] = &[
    (0x76, 0x00, Cycles),
    (0xc0, 0x00, Instructions),
    (0xc2, 0x00, Branches(All)),
    (0xc3, 0x00, BranchMisses),
    // Silicon counts far branches too.
    (0xc4, 0x00, Branches(Taken)),
    (0xc6, 0x00, Branches(Far)),
    (0xc8, 0x00, Branches(Returns)),
];
