// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! AMD Zen 2.

use super::amd;
use crate::spec::event::BranchClass::*;
use crate::spec::event::Encoding;
use crate::spec::event::EventKind::*;
use crate::spec::generation::Generation;
use crate::spec::ibs::IbsFormat;

pub(super) const PMU: Generation = Generation {
    name: "zen2",
    cpus: (0x17, &[0x30..=0x4f, 0x60..=0x7f, 0x90..=0x91, 0xa0..=0xaf]),
    ibs: Some(IbsFormat::Original),
    events: &[amd::EVENTS, EVENTS],
    perf_names: &[
        (0x00a9, "stalled-cycles-frontend"),
        (0x0040, "L1-dcache-loads"),
        (0xc860, "L1-dcache-load-misses"),
        (0xff5a, "L1-dcache-prefetches"),
        (0x0080, "L1-icache-loads"),
        (0x0081, "L1-icache-load-misses"),
        (0xff45, "dTLB-loads"),
        (0xf045, "dTLB-load-misses"),
        (0x0084, "iTLB-loads"),
        (0xff85, "iTLB-load-misses"),
    ],
    ..amd::PMU
};

pub(super) const EVENTS: &[Encoding] = &[
    (0xd1, 0x00, Branches(Conditional)),
    // What Linux takes for its generic cache events, although they describe the L2 cache.
    (0x60, 0xff, CacheReferences),
    (0x64, 0x09, CacheMisses),
];
