// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU of each CPU generation, and the identities under which Linux expects it.

use super::classify::{self, Encoding};
use super::intel::{self, ExtraMsr};
use super::lbr::LbrFormat;
use super::model::{Identity, Model, Vendor};
use super::pebs::{MemoryFormat, Pebs, PebsFormat};

/// The width of every counter, in bits.
pub(crate) const COUNTER_WIDTH: u32 = 48;

/// What one generation's PMU consists of.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Generation {
    /// The name in messages and saved state.
    pub(crate) name: &'static str,
    pub(crate) model: Option<Model>,
    pub(crate) vendor: Vendor,
    /// Intel's architectural version. On AMD, 2 for PerfMonV2 and otherwise 1.
    pub(crate) version: u8,
    pub(crate) general_counters: u8,
    pub(crate) fixed_counters: u8,
    /// The bytes of PERF_METRICS in use.
    pub(crate) metrics: u8,
    pub(crate) pebs: Option<Pebs>,
    pub(crate) lbr: Option<LbrFormat>,
    pub(crate) branch_counters: bool,
    pub(crate) extra_msrs: &'static [ExtraMsr],
    /// The events that have a neutral meaning, in lists that generations share.
    pub(crate) events: &'static [&'static [Encoding]],
}

/// What KVM's own PMU offers too, so guests cope with it under any identity.
const INTEL: Generation = Generation {
    name: "intel",
    model: None,
    vendor: Vendor::Intel,
    version: 2,
    general_counters: 4,
    fixed_counters: 3,
    metrics: 0,
    pebs: None,
    lbr: None,
    branch_counters: false,
    extra_msrs: &[],
    events: &[classify::INTEL, classify::REF_TSC],
};

const SAPPHIRE_RAPIDS: Generation = Generation {
    name: "spr",
    model: Some(Model::Spr),
    version: 5,
    general_counters: 8,
    fixed_counters: 4,
    pebs: Some(Pebs {
        format: PebsFormat::Adaptive4,
        memory: MemoryFormat::GoldenCove,
    }),
    lbr: Some(LbrFormat::Architectural),
    extra_msrs: intel::GOLDEN_COVE_EXTRA,
    events: &[
        classify::INTEL,
        classify::REF_TSC,
        classify::CORE,
        classify::SUNNY_COVE,
        classify::GOLDEN_COVE,
        classify::LOAD_LATENCY_AUX,
    ],
    ..INTEL
};

impl Identity {
    /// The PMU that Linux expects here. An unlisted identity has architectural counters alone.
    pub(crate) fn generation(self) -> &'static Generation {
        match (self.vendor, self.family, self.model) {
            (Vendor::Intel, 6, 0x8f) => &SAPPHIRE_RAPIDS,
            _ => &INTEL,
        }
    }
}
