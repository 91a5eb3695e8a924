// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What one generation's PMU consists of. Each file in `models/` fills this in.

use std::ops::RangeInclusive;

use super::event::Encoding;
use super::ibs::IbsFormat;
use super::identity::Vendor;
use super::intel::ExtraMsr;
use super::lbr::LbrFormat;
use super::pebs::Pebs;

/// The width of every counter, in bits.
pub(crate) const COUNTER_WIDTH: u32 = 48;

// Sets of general counters, with one bit for each.
pub(super) const NONE: u64 = 0;
pub(super) const LOW: u64 = 0x0f;
pub(super) const ANY: u64 = 0xff;

/// Event codes, their unit masks (all, if there are none), the counters that can count them, and
/// the counters on which they are precise.
pub(super) type Rule = (RangeInclusive<u16>, &'static [u8], u64, u64);

/// One generation's PMU.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Generation {
    /// The name in messages and saved state.
    pub(crate) name: &'static str,
    pub(crate) vendor: Vendor,
    /// The CPU family, and the model numbers in it, under which Linux expects this PMU.
    pub(super) cpus: (u32, &'static [RangeInclusive<u32>]),
    /// The model number and stepping that a guest gets when the embedder names this generation.
    pub(super) imposed: (u32, u32),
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
    /// What perf calls the other events that its plain commands use, by their raw encodings.
    pub(super) perf_names: &'static [(u64, &'static str)],
    /// The raw encodings of the general events in the formulas for the first level of top-down.
    pub(crate) topdown_events: &'static [u64],
    /// The first rule that matches an event holds. Without one, any general counter will do and
    /// none is precise.
    pub(super) constraints: &'static [Rule],
}
