// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Intel Sapphire Rapids, and Emerald Rapids (0xCF), which has the same PMU.

use super::{icx, intel, skx};
use crate::spec::event::Encoding;
use crate::spec::event::EventKind::*;
use crate::spec::generation::{ANY, Generation, LOW, NONE, Rule};
use crate::spec::intel::{MSR_OFFCORE_RSP_0, MSR_OFFCORE_RSP_1, front_end, load_latency, offcore};
use crate::spec::lbr::LbrFormat;
use crate::spec::pebs::{MemoryFormat, Pebs, PebsFormat};

pub(super) const PMU: Generation = Generation {
    name: "spr",
    cpus: (6, &[0x8f..=0x8f, 0xcf..=0xcf]),
    imposed: (0x8f, 8),
    metrics: 8,
    pebs: Some(Pebs {
        format: PebsFormat::Adaptive4,
        memory: MemoryFormat::GoldenCove,
    }),
    lbr: Some(LbrFormat::Architectural),
    extra_msrs: &[
        offcore(MSR_OFFCORE_RSP_0, &[0x012a]),
        offcore(MSR_OFFCORE_RSP_1, &[0x012b]),
        load_latency(&[0x01cd]),
        front_end(&[0x01c6, 0x40ad, 0x04c2]),
    ],
    events: &[
        intel::EVENTS,
        intel::REF_TSC,
        skx::CORE,
        icx::EVENTS,
        EVENTS,
        LOAD_LATENCY_AUX,
    ],
    perf_names: &[
        (0xe124, "L1-dcache-load-misses"),
        (0xe424, "L1-icache-load-misses"),
        (0x0e12, "dTLB-load-misses"),
        (0x0e13, "dTLB-store-misses"),
        (0x0e11, "iTLB-load-misses"),
        (0x04c4, "branch-loads"),
        (0x04c5, "branch-load-misses"),
        (0x012a, "an LLC or offcore event"),
        (0x012b, "an LLC or offcore event"),
        (0x10ad, "int_misc.uop_dropping"),
    ],
    topdown_events: &[0x10ad, 0x02a4, 0x04a4, 0x08a4, 0x10a4, 0x019c, 0x02c2],
    constraints: CONSTRAINTS,
    ..icx::PMU
};

/// Later performance cores have this too.
pub(super) const EVENTS: &[Encoding] = &[(0xcd, 0x02, StoreSampling)];

/// It is also LD_BLOCKS.STORE_FORWARD, which has no neutral meaning of its own.
const LOAD_LATENCY_AUX: &[Encoding] = &[(0x03, 0x82, LoadLatencyAux)];

const CONSTRAINTS: &[Rule] = &[
    (0x2e..=0x2e, &[], ANY, NONE),
    (0x3c..=0x3c, &[], ANY, NONE),
    (0x01..=0x8f, &[], LOW, NONE),
    (0xa3..=0xa3, &[0x04, 0x10], ANY, NONE),
    (0xa3..=0xa3, &[], LOW, NONE),
    (0xa4..=0xa4, &[0x04, 0x08], 0x01, NONE),
    (0xc0..=0xc0, &[], ANY, 0xfe),
    (0xc4..=0xc6, &[], ANY, ANY),
    (0xc9..=0xc9, &[0x04], ANY, ANY),
    (0xcd..=0xcd, &[0x01], 0xfe, 0xfe),
    (0xcd..=0xcd, &[0x02], 0x01, 0x01),
    (0xce..=0xce, &[], 0x01, NONE),
    (0xd0..=0xdf, &[], LOW, LOW),
];
