// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Intel Sierra Forest, whose cores are Crestmont efficient cores.

use super::intel;
use crate::spec::event::BranchClass::*;
use crate::spec::event::Encoding;
use crate::spec::event::EventKind::*;
use crate::spec::generation::{ANY, Generation, Rule};
use crate::spec::intel::{
    MSR_OFFCORE_RSP_0, MSR_OFFCORE_RSP_1, MSR_SNOOP_RSP_0, MSR_SNOOP_RSP_1, load_latency, unchecked,
};
use crate::spec::lbr::LbrFormat;
use crate::spec::pebs::{MemoryFormat, Pebs, PebsFormat};

pub(super) const PMU: Generation = Generation {
    name: "srf",
    cpus: (6, &[0xaf..=0xaf]),
    imposed: (0xaf, 3),
    version: 5,
    general_counters: 8,
    pebs: Some(Pebs {
        format: PebsFormat::Adaptive5,
        memory: MemoryFormat::Crestmont,
    }),
    lbr: Some(LbrFormat::Architectural),
    branch_counters: true,
    extra_msrs: &[
        unchecked(MSR_OFFCORE_RSP_0, &[0x01b7]),
        unchecked(MSR_OFFCORE_RSP_1, &[0x02b7]),
        load_latency(&[0x05d0]),
        unchecked(MSR_SNOOP_RSP_0, &[0x0127]),
        unchecked(MSR_SNOOP_RSP_1, &[0x0227]),
    ],
    events: &[intel::EVENTS, intel::REF_TSC, EVENTS],
    perf_names: &[
        (0x0380, "L1-icache-loads"),
        (0x0280, "L1-icache-load-misses"),
        (0x0e08, "dTLB-load-misses"),
        (0x0e49, "dTLB-store-misses"),
        (0x0481, "iTLB-load-misses"),
        (0x01b7, "an LLC or offcore event"),
        (0x02b7, "an LLC or offcore event"),
        (0x0071, "topdown-fe-bound"),
        (0x0072, "topdown-retiring"),
        (0x0073, "topdown-bad-spec"),
        (0x0074, "topdown-be-bound"),
    ],
    topdown_events: &[0x0071, 0x0072, 0x0073, 0x0074],
    constraints: CONSTRAINTS,
    ..intel::PMU
};

const EVENTS: &[Encoding] = &[
    (0xc4, 0x7e, Branches(Conditional)),
    (0xc4, 0xbf, Branches(Far)),
    (0xc4, 0xc0, Branches(Taken)),
    (0xc4, 0xf7, Branches(Returns)),
    (0xc4, 0xf9, Branches(Calls)),
    (0xc4, 0xfe, Branches(ConditionalTaken)),
    (0xd0, 0x05, LoadLatency),
    (0xd0, 0x06, StoreSampling),
    (0xd0, 0x81, Loads),
    (0xd0, 0x82, Stores),
];

const CONSTRAINTS: &[Rule] = &[
    (0x03..=0x03, &[], ANY, ANY),
    (0x13..=0x13, &[], ANY, ANY),
    (0x72..=0x72, &[], ANY, ANY),
    (0xc0..=0xc2, &[], ANY, ANY),
    (0xc4..=0xc8, &[], ANY, ANY),
    (0xd0..=0xd0, &[0x05], 0x03, 0x03),
    (0xd0..=0xe4, &[], ANY, ANY),
];
