// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What a guest gets under the CPUID of real processors.

use kvm_bindings::{CpuId, kvm_cpuid_entry2};

use super::*;
use crate::device::{CpuidLeaf, Feature, Profile, identity_of};
use crate::kvm::cpuid::{cpuid_of, leaves_of};
use crate::kvm::{Error, Host, Offer};

/// A vendor, the last basic and extended leaves, and the signature in leaf 1.
type Processor = (&'static [u8; 12], u32, u32, u32);

const SKYLAKE: Processor = (b"GenuineIntel", 0x16, 0x8000_0008, 0x0005_0654);
const ALDER_LAKE: Processor = (b"GenuineIntel", 0x20, 0x8000_0008, 0x0009_0672);
const METEOR_LAKE: Processor = (b"GenuineIntel", 0x23, 0x8000_0008, 0x000a_06a4);
const SAPPHIRE_RAPIDS: Processor = (b"GenuineIntel", 0x20, 0x8000_0008, 0x0008_06f8);
const ZEN_2: Processor = (b"AuthenticAMD", 0x10, 0x8000_0020, 0x0083_0f10);
const ZEN_5: Processor = (b"AuthenticAMD", 0x10, 0x8000_0028, 0x00b0_0f21);

const HYBRID: u32 = 1 << 15;

fn cpuid((vendor, basic, extended, signature): Processor) -> CpuId {
    let word = |index: usize| u32::from_le_bytes(vendor.as_chunks().0[index]);
    let leaf = |function, eax, [ebx, edx, ecx]: [u32; 3]| kvm_cpuid_entry2 {
        function,
        eax,
        ebx,
        ecx,
        edx,
        ..kvm_cpuid_entry2::default()
    };
    let hybrid = [ALDER_LAKE.3, METEOR_LAKE.3].contains(&signature);
    CpuId::from_entries(&[
        leaf(0, basic, [0, 1, 2].map(word)),
        leaf(1, signature, [0; 3]),
        leaf(7, 0, [0, u32::from(hybrid) * HYBRID, 0]),
        leaf(0x8000_0000, extended, [0; 3]),
        leaf(0x8000_0001, 0, [0; 3]),
    ])
    .unwrap()
}

/// That processor with its PMU, and without it.
fn hosts(processor: Processor) -> [Host; 2] {
    let identity = identity_of(&leaves_of(&cpuid(processor))).unwrap();
    [Host::with_pmu(identity), Host::without_pmu()]
}

struct Guest {
    profile: Profile,
    offer: Offer,
    leaves: Vec<CpuidLeaf>,
}

impl Guest {
    fn on(host: &Host, processor: Processor, config: &Config) -> Result<Self, Error> {
        let (profile, offer, _) = host.plan(&cpuid(processor), config)?;
        let mut leaves = leaves_of(&cpuid(processor));
        profile.patch_cpuid(&mut leaves, config.model.is_some());
        let leaves = leaves_of(&cpuid_of(&leaves)?);
        Ok(Self {
            profile,
            offer,
            leaves,
        })
    }

    fn leaf(&self, function: u32) -> CpuidLeaf {
        let last = self
            .leaves
            .iter()
            .find(|leaf| leaf.function == function & 0x8000_0000);
        assert!(
            function <= last.unwrap().eax,
            "{function:#x} is out of reach"
        );
        *self
            .leaves
            .iter()
            .find(|leaf| leaf.function == function)
            .unwrap()
    }

    fn has(&self, feature: Feature) -> bool {
        self.offer.features.contains(feature)
    }

    fn faults_on(&self, msr: u32) -> bool {
        let mut device = crate::device::Device::new(self.profile);
        device.read_msr(msr, &mut crate::counting::Unbound).is_err()
    }
}

fn own_guests(processor: Processor) -> [Guest; 2] {
    hosts(processor).map(|host| Guest::on(&host, processor, &Config::default()).unwrap())
}

#[test]
fn skylake_gets_its_four_counters() {
    for guest in own_guests(SKYLAKE) {
        assert_eq!(guest.leaf(1).eax, SKYLAKE.3);
        // The width and number of the general counters, and three fixed ones.
        assert_eq!(guest.leaf(0xa).eax >> 8 & 0xffff, 48 << 8 | 4);
        assert_eq!(guest.leaf(0xa).edx & 0x1f, 3);
        assert!(guest.has(Feature::Cycles));
    }
}

#[test]
fn a_hybrid_identity_is_refused_and_a_model_replaces_it() {
    for processor in [ALDER_LAKE, METEOR_LAKE] {
        for host in hosts(processor) {
            let refusal = Guest::on(&host, processor, &Config::default())
                .err()
                .unwrap();
            assert!(refusal.to_string().contains("hybrid"), "{refusal}");

            let config = Config {
                model: Some(Model::Srf),
                ..Config::default()
            };
            let guest = Guest::on(&host, processor, &config).unwrap();
            assert_eq!(guest.leaf(1).eax & !0xf, 0x000a_06f0);
            assert_eq!(guest.leaf(7).edx & HYBRID, 0);
            assert!(
                [Feature::Cycles, Feature::Precise, Feature::Lbr].map(|f| guest.has(f))
                    == [true; 3]
            );
        }
    }
}

#[test]
fn zen_2_gets_six_counters_and_no_branch_records() {
    for guest in own_guests(ZEN_2) {
        assert_eq!(guest.leaf(1).eax, ZEN_2.3);
        // PerfCtrExtCore
        assert_ne!(guest.leaf(0x8000_0001).ecx & 1 << 23, 0);
        assert_eq!(guest.offer.general_counters, 6);
        assert!(guest.has(Feature::Cycles) && !guest.has(Feature::Lbr));
    }
}

#[test]
fn zen_5_gets_perfmon_v2_with_branch_records_and_ibs() {
    for guest in own_guests(ZEN_5) {
        assert_eq!(
            (guest.offer.model, guest.leaf(1).eax),
            (Some(Model::Zen5), ZEN_5.3)
        );
        let perfmon = guest.leaf(0x8000_0022);
        assert_eq!((perfmon.eax & 3, perfmon.ebx & 0x3ff), (3, 16 << 4 | 6));
        assert_ne!(guest.leaf(0x8000_0001).ecx & 1 << 10, 0);
    }
}

#[test]
fn another_vendor_needs_a_model() {
    let via = (b"CentaurHauls", 0xd, 0x8000_0008, 0x06fe);
    let refusal = Host::without_pmu().offer(&cpuid(via), &Config::default());
    assert!(matches!(refusal, Err(Error::Cpuid(_))));
}

#[test]
fn linux_finds_no_register_for_what_nothing_measures() {
    let (load_latency, offcore) = (0x3f6, 0x1a6);
    let [counting, idle] = hosts(SAPPHIRE_RAPIDS);
    let mut config = Config::default();
    for host in [&counting, &idle] {
        let guest = Guest::on(host, SAPPHIRE_RAPIDS, &config).unwrap();
        assert!(guest.faults_on(load_latency) && guest.faults_on(offcore));
    }
    (config.force_mem_loads, config.events) = (true, "all".parse().unwrap());
    for (host, counts) in [(&counting, true), (&idle, false)] {
        let guest = Guest::on(host, SAPPHIRE_RAPIDS, &config).unwrap();
        assert!(!guest.faults_on(load_latency));
        assert_eq!(guest.faults_on(offcore), !counts);
    }
}

#[test]
fn each_missing_feature_has_its_reason() {
    let [counting, idle] = hosts(SAPPHIRE_RAPIDS);
    let offer = |host: &Host, config: &Config| host.offer(&cpuid(SAPPHIRE_RAPIDS), config);
    let reason = |offer: &Offer, feature| offer.missing.iter().find(|m| m.0 == feature).unwrap().1;

    let refusal = offer(&idle, &config(Counters::Hardware));
    assert!(matches!(refusal, Err(Error::NoSource { .. })));
    for (counters, why) in [
        (Counters::Clock, "only time"),
        (Counters::Exact, "takes a PMU"),
    ] {
        let offer = offer(&idle, &config(counters)).unwrap();
        assert!(reason(&offer, Feature::CacheMisses).contains(why));
    }
    let mut pinned = config(Counters::Hardware);
    (pinned.baseline, pinned.max_counters) =
        (Some([Feature::Cycles].into_iter().collect()), Some(4));
    let offer = offer(&counting, &pinned).unwrap();
    assert!(reason(&offer, Feature::Branches).contains("baseline"));
    assert_eq!(offer.general_counters, 4);
}
