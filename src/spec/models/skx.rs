// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Intel Skylake-SP and Cascade Lake.

use super::intel;
use crate::spec::event::BranchClass::*;
use crate::spec::event::Encoding;
use crate::spec::event::EventKind::*;
use crate::spec::generation::Generation;
use crate::spec::intel::{MSR_OFFCORE_RSP_0, MSR_OFFCORE_RSP_1, front_end, load_latency, offcore};
use crate::spec::lbr::LbrFormat;
use crate::spec::pebs::{MemoryFormat, Pebs, PebsFormat};

pub(super) const PMU: Generation = Generation {
    name: "skx",
    cpus: (6, &[0x55..=0x55]),
    version: 4,
    pebs: Some(Pebs {
        format: PebsFormat::Skylake,
        memory: MemoryFormat::Skylake,
    }),
    lbr: Some(LbrFormat::Legacy),
    extra_msrs: &[
        offcore(MSR_OFFCORE_RSP_0, &[0x01b7]),
        offcore(MSR_OFFCORE_RSP_1, &[0x01bb]),
        load_latency(&[0x01cd]),
        front_end(&[0x01c6]),
    ],
    events: &[intel::EVENTS, CORE, EVENTS],
    perf_names: &[
        (0x0151, "L1-dcache-load-misses"),
        (0x0283, "L1-icache-load-misses"),
        (0x0e08, "dTLB-load-misses"),
        (0x0e49, "dTLB-store-misses"),
        (0x2085, "iTLB-loads"),
        (0x0e85, "iTLB-load-misses"),
        (0x01b7, "an LLC or offcore event"),
        (0x01bb, "an LLC or offcore event"),
    ],
    ..intel::PMU
};

/// The events of every performance core from Skylake on.
pub(super) const CORE: &[Encoding] = &[
    (0xc4, 0x02, Branches(Calls)),
    (0xc4, 0x08, Branches(Returns)),
    (0xc4, 0x10, Branches(ConditionalNotTaken)),
    (0xc4, 0x20, Branches(Taken)),
    (0xc4, 0x40, Branches(Far)),
    (0xcd, 0x01, LoadLatency),
    (0xd0, 0x81, Loads),
    (0xd0, 0x82, Stores),
    // INST_RETIRED.PREC_DIST, as it was before it moved to the fixed counter.
    (0xc0, 0x01, Instructions),
];

const EVENTS: &[Encoding] = &[
    (0xc4, 0x01, Branches(Conditional)),
    (0xc4, 0x04, Branches(All)),
];
