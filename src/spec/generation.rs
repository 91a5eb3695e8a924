// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU of each CPU generation, and the identities under which Linux expects it.

use super::amd::CORE_COUNTERS;
use super::classify::{self, Encoding};
use super::ibs::IbsFormat;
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
    pub(crate) ibs: Option<IbsFormat>,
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
    ibs: None,
    lbr: None,
    branch_counters: false,
    extra_msrs: &[],
    events: &[classify::INTEL, classify::REF_TSC],
};

const SKYLAKE: Generation = Generation {
    name: "skx",
    version: 4,
    pebs: Some(Pebs {
        format: PebsFormat::Skylake,
        memory: MemoryFormat::Skylake,
    }),
    lbr: Some(LbrFormat::Legacy),
    extra_msrs: intel::SKYLAKE_EXTRA,
    events: &[classify::INTEL, classify::CORE, classify::SKYLAKE],
    ..INTEL
};

const ICE_LAKE: Generation = Generation {
    name: "icx",
    model: Some(Model::Icx),
    version: 5,
    general_counters: 8,
    fixed_counters: 4,
    metrics: 4,
    pebs: Some(Pebs {
        format: PebsFormat::Adaptive4,
        memory: MemoryFormat::Skylake,
    }),
    events: &[classify::INTEL, classify::CORE, classify::SUNNY_COVE],
    ..SKYLAKE
};

const SAPPHIRE_RAPIDS: Generation = Generation {
    name: "spr",
    model: Some(Model::Spr),
    metrics: 8,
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
    ..ICE_LAKE
};

const GRANITE_RAPIDS: Generation = Generation {
    name: "gnr",
    model: Some(Model::Gnr),
    pebs: Some(Pebs {
        format: PebsFormat::Adaptive5,
        memory: MemoryFormat::GoldenCove,
    }),
    extra_msrs: intel::REDWOOD_COVE_EXTRA,
    events: &[
        classify::INTEL,
        classify::REF_TSC,
        classify::CORE,
        classify::SUNNY_COVE,
        classify::GOLDEN_COVE,
    ],

    ..SAPPHIRE_RAPIDS
};

const SIERRA_FOREST: Generation = Generation {
    name: "srf",
    model: Some(Model::Srf),
    version: 5,
    general_counters: 8,
    pebs: Some(Pebs {
        format: PebsFormat::Adaptive5,
        memory: MemoryFormat::Crestmont,
    }),
    lbr: Some(LbrFormat::Architectural),
    branch_counters: true,
    extra_msrs: intel::CRESTMONT_EXTRA,
    events: &[classify::INTEL, classify::REF_TSC, classify::CRESTMONT],
    ..INTEL
};

const AMD: Generation = Generation {
    name: "amd",
    vendor: Vendor::Amd,
    version: 1,
    general_counters: CORE_COUNTERS,
    fixed_counters: 0,
    events: &[classify::AMD],
    ..INTEL
};

const ZEN_2: Generation = Generation {
    name: "zen2",
    ibs: Some(IbsFormat::Original),
    events: &[classify::AMD, classify::ZEN],
    ..AMD
};

/// Its branch sampling is hidden.
const ZEN_3: Generation = Generation {
    name: "zen3",
    ..ZEN_2
};

const ZEN_4: Generation = Generation {
    name: "zen4",
    model: Some(Model::Zen4),
    version: 2,
    ibs: Some(IbsFormat::Zen4),
    lbr: Some(LbrFormat::AmdV2),
    events: &[classify::AMD, classify::ZEN, classify::ZEN_4],
    ..AMD
};

const ZEN_5: Generation = Generation {
    name: "zen5",
    model: None,
    ..ZEN_4
};

impl Identity {
    /// The PMU that Linux expects here. An unlisted identity has architectural counters alone.
    pub(crate) fn generation(self) -> &'static Generation {
        match (self.vendor, self.family, self.model) {
            (Vendor::Intel, 6, 0x55) => &SKYLAKE,
            (Vendor::Intel, 6, 0x6a | 0x6c) => &ICE_LAKE,
            // The second is Emerald Rapids.
            (Vendor::Intel, 6, 0x8f | 0xcf) => &SAPPHIRE_RAPIDS,
            (Vendor::Intel, 6, 0xad | 0xae) => &GRANITE_RAPIDS,
            (Vendor::Intel, 6, 0xaf) => &SIERRA_FOREST,
            (Vendor::Intel, ..) => &INTEL,
            (Vendor::Amd, 0x17, 0x30..=0x4f | 0x60..=0x7f | 0x90..=0x91 | 0xa0..=0xaf) => &ZEN_2,
            (Vendor::Amd, 0x19, 0x00..=0x0f | 0x20..=0x5f) => &ZEN_3,
            (Vendor::Amd, 0x19, 0x10..=0x1f | 0x60..=0xaf) => &ZEN_4,
            (Vendor::Amd, 0x1a, 0x00..=0x2f | 0x40..=0x4f | 0x60..=0x7f) => &ZEN_5,
            (Vendor::Amd, ..) => &AMD,
        }
    }
}
