// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The kinds of core in a hybrid processor, which encode one event in different ways.
//!
//! Linux gives each kind a PMU of its own, and a vCPU's thread may move between them at any time.
//! The encodings are those of Intel's event lists.

use crate::spec::event::BranchClass::*;
use crate::spec::event::EventKind::{self, Branches, Loads, Stores};
use crate::spec::identity::{Identity, Vendor};

/// Events beyond the architectural ones, with their bits in a selector register.
type Encodings = &'static [(EventKind, u64)];

/// One kind of core.
#[derive(Clone, Copy, Debug)]
pub(super) struct Core {
    /// The `perf_event_attr::type` of its PMU.
    pub(super) pmu: u32,
    encodings: Encodings,
}

impl Core {
    /// The kind at `place` among those of `cpu`. The performance cores come first.
    pub(super) fn new(cpu: Identity, place: usize, pmu: u32) -> Self {
        let [performance, efficient] = match (cpu.vendor, cpu.family, cpu.model) {
            // Alder Lake, Raptor Lake and Meteor Lake.
            (Vendor::Intel, 6, 0x97 | 0x9a | 0xb7 | 0xba | 0xbf | 0xaa | 0xac | 0xb5) => {
                [GOLDEN_COVE, GRACEMONT]
            }
            // Lunar Lake and Arrow Lake.
            (Vendor::Intel, 6, 0xbd | 0xc5 | 0xc6) => [LION_COVE, GRACEMONT],
            (Vendor::Intel, 6, 0xcc | 0xd5 | 0xe5) => [PANTHER_LAKE; 2],
            _ => [&[][..]; 2],
        };
        let encodings = if place == 0 { performance } else { efficient };
        Self { pmu, encodings }
    }

    /// This core's own encoding of `kind`.
    pub(super) fn encode(&self, kind: EventKind) -> Option<u64> {
        let found = self.encodings.iter().find(|encoding| encoding.0 == kind);
        found.map(|encoding| encoding.1)
    }
}

const GOLDEN_COVE: Encodings = &[
    (Branches(Conditional), 0x11c4),
    (Branches(ConditionalTaken), 0x01c4),
    (Branches(ConditionalNotTaken), 0x10c4),
    (Branches(Taken), 0x20c4),
    (Branches(Calls), 0x02c4),
    (Branches(Returns), 0x08c4),
    (Branches(Far), 0x40c4),
    (Loads, 0x81d0),
    (Stores, 0x82d0),
];

/// The bit in a second unit mask that adds the conditional branches which are taken forwards.
const FORWARDS: u64 = 1 << 40;

const LION_COVE: Encodings = &[
    (Branches(Conditional), FORWARDS | 0x11c4),
    (Branches(ConditionalTaken), FORWARDS | 0x01c4),
    (Branches(ConditionalNotTaken), 0x10c4),
    (Branches(Taken), 0x20c4),
    (Branches(Calls), 0x02c4),
    (Branches(Returns), 0x08c4),
    (Branches(Far), 0x40c4),
    (Loads, 0x81d0),
    (Stores, 0x82d0),
];

/// Crestmont and Skymont have these too.
const GRACEMONT: Encodings = &[
    (Branches(Conditional), 0x7ec4),
    (Branches(ConditionalTaken), 0xfec4),
    (Branches(Taken), 0xc0c4),
    (Branches(Calls), 0xf9c4),
    (Branches(Returns), 0xf7c4),
    (Branches(Far), 0xbfc4),
    (Loads, 0x81d0),
    (Stores, 0x82d0),
];

const PANTHER_LAKE: Encodings = &[
    (Branches(Conditional), 0x07c4),
    (Branches(ConditionalTaken), 0x03c4),
    (Branches(ConditionalNotTaken), 0x04c4),
    (Branches(Taken), 0xfbc4),
    (Branches(Calls), 0x30c4),
    (Branches(Returns), 0x08c4),
    (Loads, 0x81d0),
    (Stores, 0x82d0),
];
