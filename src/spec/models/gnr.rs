// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Intel Granite Rapids.

use super::{icx, intel, skx, spr};
use crate::spec::generation::Generation;
use crate::spec::intel::{MSR_OFFCORE_RSP_0, MSR_OFFCORE_RSP_1, front_end, load_latency, offcore};
use crate::spec::pebs::{MemoryFormat, Pebs, PebsFormat};

pub(super) const PMU: Generation = Generation {
    name: "gnr",
    cpus: (6, &[0xad..=0xae]),
    imposed: (0xad, 1),
    pebs: Some(Pebs {
        format: PebsFormat::Adaptive5,
        memory: MemoryFormat::GoldenCove,
    }),
    extra_msrs: &[
        offcore(MSR_OFFCORE_RSP_0, &[0x012a]),
        offcore(MSR_OFFCORE_RSP_1, &[0x012b]),
        load_latency(&[0x01cd]),
        front_end(&[0x02c6, 0x03c6, 0x40ad, 0x04c2]),
    ],
    events: &[
        intel::EVENTS,
        intel::REF_TSC,
        skx::CORE,
        icx::EVENTS,
        spr::EVENTS,
    ],
    ..spr::PMU
};
