// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Intel Ice Lake-SP.

use super::{intel, skx};
use crate::spec::event::BranchClass::*;
use crate::spec::event::Encoding;
use crate::spec::event::EventKind::*;
use crate::spec::generation::{ANY, Generation, LOW, NONE, Rule};
use crate::spec::intel::fixed;
use crate::spec::pebs::{MemoryFormat, Pebs, PebsFormat};

pub(super) const PMU: Generation = Generation {
    name: "icx",
    cpus: (6, &[0x6a..=0x6a, 0x6c..=0x6c]),
    imposed: (0x6a, 6),
    version: 5,
    general_counters: 8,
    fixed_counters: 4,
    metrics: 4,
    pebs: Some(Pebs {
        format: PebsFormat::Adaptive4,
        memory: MemoryFormat::Skylake,
    }),
    events: &[intel::EVENTS, skx::CORE, EVENTS],
    topdown_events: &[0x010d, 0x100d, 0x02a4, 0x019c, 0x02c2],
    constraints: CONSTRAINTS,
    ..skx::PMU
};

/// Later performance cores have these too.
pub(super) const EVENTS: &[Encoding] = &[
    (0xa4, 0x01, Slots),
    (0xc4, 0x01, Branches(ConditionalTaken)),
    (0xc4, 0x11, Branches(Conditional)),
];

const CONSTRAINTS: &[Rule] = &[
    (0x03..=0x0a, &[], LOW, NONE),
    (0x1f..=0x28, &[], LOW, NONE),
    (0x32..=0x32, &[], LOW, NONE),
    (0x48..=0x56, &[], LOW, NONE),
    (0x60..=0x8b, &[], LOW, NONE),
    (0xa3..=0xa3, &[0x04, 0x10, 0x14], ANY, NONE),
    (0xa3..=0xa3, &[], LOW, NONE),
    (0xa8..=0xb0, &[], LOW, NONE),
    (0xb7..=0xbd, &[], LOW, NONE),
    (0xc0..=0xc0, &[0x01], ANY | fixed(0), fixed(0)),
    (0xc0..=0xc0, &[], ANY, ANY),
    (0xc4..=0xc6, &[], ANY, ANY),
    (0xc9..=0xc9, &[0x04], ANY, ANY),
    (0xcd..=0xcd, &[], ANY, ANY),
    (0xd0..=0xd4, &[], LOW, LOW),
    (0xd5..=0xe6, &[], LOW, NONE),
    (0xef..=0xf4, &[], LOW, NONE),
];
