// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! AMD Zen 4.

use super::{amd, zen2};
use crate::spec::event::BranchClass::*;
use crate::spec::event::Encoding;
use crate::spec::event::EventKind::*;
use crate::spec::generation::Generation;
use crate::spec::ibs::IbsFormat;
use crate::spec::lbr::LbrFormat;

pub(super) const PMU: Generation = Generation {
    name: "zen4",
    cpus: (0x19, &[0x10..=0x1f, 0x60..=0xaf]),
    imposed: (0x11, 1),
    version: 2,
    ibs: Some(IbsFormat::Zen4),
    lbr: Some(LbrFormat::AmdV2),
    events: &[amd::EVENTS, zen2::EVENTS, EVENTS],
    ..zen2::PMU
};

const EVENTS: &[Encoding] = &[
    (0x120, 0x01, RefCycles),
    (0x1c9, 0x00, Branches(Unconditional)),
];
