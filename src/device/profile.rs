// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU that a VM is offered: its generation's, less what no source backs.

use std::ops::Range;
use std::str::FromStr;

use super::features::{Backing, Feature, Features, UnknownName};
use super::msr_ranges;
use crate::sample::CounterId;
use crate::spec::amd::{CORE_COUNTERS, LEGACY_COUNTERS};
use crate::spec::event::EventKind;
use crate::spec::generation::Generation;
use crate::spec::ibs::{IbsFormat, X2APIC_EXTENDED_LVT0};
use crate::spec::identity::{Identity, Vendor};
use crate::spec::intel::{
    ExtraMsr, MISC_ENABLE_BTS_UNAVAILABLE, MISC_ENABLE_PEBS_UNAVAILABLE, MISC_ENABLE_PERFMON,
    MSR_PEBS_LD_LAT,
};
use crate::spec::lbr::LbrFormat;
use crate::spec::models::Model;
use crate::spec::pebs::Pebs;

impl FromStr for Model {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        UnknownName::choose("model", name, Self::ALL)
    }
}

/// The PMU that a VM is offered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Profile {
    identity: Identity,
    pub(super) generation: &'static Generation,
    features: Features,
    general_counters: u8,
    /// A bit for each of the generation's extra MSRs that faults.
    refused: u8,
}

/// The features without which `feature` means nothing.
fn prerequisites(feature: Feature) -> &'static [Feature] {
    match feature {
        Feature::MemoryLevels => &[Feature::Precise],
        Feature::LbrCallStack | Feature::LbrMispredict | Feature::LbrCycles => &[Feature::Lbr],
        Feature::LbrCounters => &[Feature::Lbr, Feature::Instructions, Feature::Branches],
        _ => &[],
    }
}

fn is_present(generation: &Generation, feature: Feature) -> bool {
    match feature {
        Feature::Topdown => generation.metrics != 0,
        Feature::RefCycles => generation.counts(EventKind::RefCycles),
        Feature::CacheReferences => generation.counts(EventKind::CacheReferences),
        Feature::CacheMisses => generation.counts(EventKind::CacheMisses),
        Feature::Precise | Feature::MemoryLevels => {
            generation.pebs.is_some() || generation.ibs.is_some()
        }
        Feature::Lbr | Feature::LbrMispredict => generation.lbr.is_some(),
        Feature::LbrCallStack | Feature::LbrCycles => generation
            .lbr
            .is_some_and(|format| format != LbrFormat::AmdV2),
        Feature::LbrCounters => generation.branch_counters,
        Feature::Cycles | Feature::Instructions | Feature::Branches | Feature::BranchMisses => true,
    }
}

/// Whether a guest can be told that `feature` is missing while its prerequisites are there.
fn can_hide(profile: &Profile, feature: Feature) -> bool {
    let generation = profile.generation;
    match feature {
        Feature::MemoryLevels => profile.refuses(MSR_PEBS_LD_LAT),
        // Linux takes reference cycles from fixed counter 2 whatever CPUID says.
        Feature::Cycles | Feature::RefCycles => false,
        Feature::Instructions
        | Feature::Branches
        | Feature::BranchMisses
        | Feature::CacheReferences
        | Feature::CacheMisses => generation.vendor == Vendor::Intel,
        Feature::LbrCallStack | Feature::LbrMispredict | Feature::LbrCycles => {
            generation.lbr == Some(LbrFormat::Architectural)
        }
        // Under these identities, a plain `perf stat` fails unless it can open the top-down events.
        Feature::Topdown => false,
        Feature::Precise | Feature::Lbr | Feature::LbrCounters => true,
    }
}

/// The number of general counters nearest to `backed` that CPUID can describe.
fn general_counters(generation: &Generation, backed: u8) -> u8 {
    match (generation.vendor, generation.version) {
        (Vendor::Amd, 1) if backed < CORE_COUNTERS => LEGACY_COUNTERS,
        // Linux ignores an Intel PMU that has a single one.
        _ => backed.clamp(2, generation.general_counters),
    }
}

impl Profile {
    pub(crate) fn new(identity: Identity, backing: Backing) -> Self {
        let generation = identity.generation();
        let backed = |feature: &Feature| backing.features.contains(*feature);
        let features = backing
            .features
            .iter()
            .filter(|&f| is_present(generation, f) && prerequisites(f).iter().all(backed))
            .collect();

        Self {
            identity,
            generation,
            features,
            general_counters: general_counters(generation, backing.general_counters),
            refused: 0,
        }
    }

    /// Makes the extra MSRs that are `unbacked` fault. Linux tries each as it boots, and then
    /// refuses the events that need one.
    pub(crate) fn refusing(self, unbacked: impl Fn(&ExtraMsr) -> bool) -> Self {
        let msrs = self.generation.extra_msrs.iter();
        let refused = msrs.rfold(0, |bits, msr| bits << 1 | u8::from(unbacked(msr)));
        Self { refused, ..self }
    }

    pub(crate) fn refuses(&self, index: u32) -> bool {
        let mut msrs = self.generation.extra_msrs.iter();
        (msrs.position(|msr| msr.index == index))
            .is_some_and(|place| self.refused >> place & 1 != 0)
    }

    pub(crate) fn identity(&self) -> Identity {
        self.identity
    }

    /// The model that has the same PMU.
    pub(crate) fn model(&self) -> Option<Model> {
        Model::of(self.generation)
    }

    pub(crate) fn general_counters(&self) -> u8 {
        self.general_counters
    }

    /// What is backed, and present on this model.
    pub(crate) fn features(&self) -> Features {
        self.features
    }

    /// What is present on this model, backed or not.
    pub(crate) fn supported(&self) -> Features {
        let all = Feature::ALL.iter().copied();
        all.filter(|&f| is_present(self.generation, f)).collect()
    }

    /// What is not backed, yet cannot be hidden on this model. It reads zero or empty.
    pub(crate) fn unhidden(&self) -> Features {
        let reachable = |f| prerequisites(f).iter().all(|&p| self.has(p));
        let missing = self.supported().without(self.features).iter();
        missing
            .filter(|&f| reachable(f) && !can_hide(self, f))
            .collect()
    }

    /// The MSRs to filter. The device answers all of them: a gap between two of its registers
    /// behaves as it would in KVM.
    pub(crate) fn msr_ranges(&self) -> Vec<Range<u32>> {
        self.ranges().collect()
    }

    fn ranges(&self) -> impl Iterator<Item = Range<u32>> {
        let ranges = match self.vendor() {
            Vendor::Intel => msr_ranges::intel(self.generation),
            Vendor::Amd => msr_ranges::amd(self.generation),
        };
        ranges.into_iter().flatten()
    }

    /// Whether the device has a register that no filter reaches, because it is the x2APIC's.
    pub(crate) fn needs_invalid_msr_exits(&self) -> bool {
        self.ibs().is_some()
    }

    pub(crate) fn owns_msr(&self, index: u32) -> bool {
        self.ranges().any(|range| range.contains(&index))
            || index == X2APIC_EXTENDED_LVT0 && self.needs_invalid_msr_exits()
    }

    /// `value` of IA32_MISC_ENABLE, with the bits that describe the PMU put right.
    pub(crate) fn misc_enable(&self, value: u64) -> u64 {
        if self.vendor() != Vendor::Intel {
            return value;
        }
        let value = value | MISC_ENABLE_PERFMON | MISC_ENABLE_BTS_UNAVAILABLE;
        match self.pebs() {
            Some(_) => value & !MISC_ENABLE_PEBS_UNAVAILABLE,
            None => value | MISC_ENABLE_PEBS_UNAVAILABLE,
        }
    }

    pub(super) fn vendor(&self) -> Vendor {
        self.generation.vendor
    }

    pub(super) fn has(&self, feature: Feature) -> bool {
        self.features.contains(feature)
    }

    pub(super) fn fixed_counters(&self) -> u8 {
        self.generation.fixed_counters
    }

    pub(super) fn general(&self, number: u32) -> Option<CounterId> {
        CounterId::general(number).filter(|_| number < self.general_counters.into())
    }

    pub(super) fn fixed(&self, number: u32) -> Option<CounterId> {
        CounterId::fixed(number).filter(|_| number < self.fixed_counters().into())
    }

    /// The bits of all general counters in the global registers.
    pub(super) fn general_bits(&self) -> u64 {
        (1 << self.general_counters) - 1
    }

    pub(super) fn pebs(&self) -> Option<Pebs> {
        self.generation.pebs.filter(|_| self.has(Feature::Precise))
    }

    pub(super) fn has_adaptive_pebs(&self) -> bool {
        self.pebs().is_some_and(|pebs| pebs.format.is_adaptive())
    }

    pub(super) fn ibs(&self) -> Option<IbsFormat> {
        self.generation.ibs.filter(|_| self.has(Feature::Precise))
    }

    pub(super) fn lbr(&self) -> Option<LbrFormat> {
        self.generation.lbr.filter(|_| self.has(Feature::Lbr))
    }
}
