// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What each identity is offered: CPUID, MSR ranges and hidden features.

use super::Feature::*;
use super::*;

/// What a source without a hardware PMU lacks.
const UNMEASURED: &[Feature] = &[
    Instructions,
    Branches,
    BranchMisses,
    CacheReferences,
    CacheMisses,
    Topdown,
    MemoryLevels,
    LbrCallStack,
    LbrMispredict,
    LbrCycles,
];

fn leaf(function: u32, index: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> CpuidLeaf {
    CpuidLeaf {
        function,
        index,
        indexed: index != 0,
        eax,
        ebx,
        ecx,
        edx,
    }
}

/// A host that has every bit of every leaf set, apart from its identity.
fn host(identity: Identity) -> Vec<CpuidLeaf> {
    let [ebx, ecx, edx] = identity.vendor.signature();
    let functions = (0..=0x24).chain(0x8000_0000..=0x8000_0028).map(|f| (f, 0));
    let subleaves = (1..20).map(|index| (0xd, index)).chain([(7, 1)]);
    let all = functions
        .chain(subleaves)
        .map(|(function, index)| match function {
            0 => leaf(0, 0, [0x24, ebx, ecx, edx]),
            1 => leaf(1, 0, [identity.signature(), !0, !0, !0]),
            _ => leaf(function, index, [!0; 4]),
        });
    all.collect()
}

fn find(leaves: &[CpuidLeaf], function: u32, index: u32) -> [u32; 4] {
    let leaf = leaves
        .iter()
        .find(|leaf| (leaf.function, leaf.index) == (function, index));
    leaf.map_or([0; 4], |leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx])
}

/// The leaves of a guest on a host that has none.
fn imposed(profile: Profile) -> Vec<CpuidLeaf> {
    let mut leaves = Vec::new();
    profile.patch_cpuid(&mut leaves, true);
    leaves
}

#[test]
fn models_have_their_silicons_signature_and_counters() {
    // Only what no sample can carry differs: the retire latency, and LBRs lost in deep sleep.
    for (model, signature, perfmon, lbr, capabilities) in [
        (
            Model::Icx,
            0x606a6,
            [0x0830_0805, 0, 0xf, 0x8604],
            [0; 4],
            0xe4c5,
        ),
        (
            Model::Spr,
            0x806f8,
            [0x0830_0805, 0, 0xf, 0x8604],
            [0x8000_000b, 7, 7, 0],
            0xe4ff,
        ),
        (
            Model::Gnr,
            0xa06d1,
            [0x0830_0805, 0, 0xf, 0x8604],
            [0x8000_000b, 7, 7, 0],
            0xe5ff,
        ),
        (
            Model::Srf,
            0xa06f3,
            [0x0730_0805, 0, 7, 0x8603],
            [0x8000_000b, 7, 0xf_0007, 0],
            0x65ff,
        ),
    ] {
        let leaves = imposed(profile(model.identity(), &[]));
        assert_eq!(find(&leaves, 1, 0), [signature, 0, 0x8004, 1 << 21]);
        assert_eq!(
            [find(&leaves, 0xa, 0), find(&leaves, 0x1c, 0)],
            [perfmon, lbr]
        );
        let maximum = if model == Model::Icx { 0xa } else { 0x1c };
        assert_eq!(
            find(&leaves, 0, 0),
            [maximum, 0x756e_6547, 0x6c65_746e, 0x4965_6e69]
        );
        assert_eq!(Rig::new(model).read(0x345), capabilities);
    }
    let leaves = imposed(profile(Model::Zen4.identity(), &[]));
    assert_eq!(
        find(&leaves, 0x8000_0000, 0),
        [0x8000_0022, 0x6874_7541, 0x444d_4163, 0x6974_6e65]
    );
    assert_eq!(
        find(&leaves, 0x8000_0001, 0),
        [0xa1_0f11, 0, 1 << 23 | 1 << 10, 0]
    );
    assert_eq!(find(&leaves, 0x8000_001b, 0), [0x8fd, 0, 0, 0]);
    assert_eq!(find(&leaves, 0x8000_0022, 0), [7, 0x106, 0, 0]);
}

#[test]
fn the_patch_changes_only_the_documented_bits() {
    let documented = |function, index| match (function, index) {
        (1, _) => [0, 0, 1 << 2 | 1 << 4 | 1 << 15, 1 << 21],
        (7, 0) => [0, 1 << 25, 1 << 7, 1 << 15 | 1 << 19 | 1 << 20],
        (7, 1) => [1 << 8 | 1 << 17, 0, 0, 0],
        (0xd, 1) => [0, 0, 0x9900, 0],
        (0xd, 8 | 11 | 12 | 15) | (0xa | 0x14 | 0x1c | 0x23 | 0x8000_001b | 0x8000_0022, _) => {
            [!0; 4]
        }
        (0x8000_0001, _) => [0, 0, 1 << 10 | 1 << 23 | 1 << 24 | 1 << 28, 0],
        (0x8000_0008, _) => [0, 1 << 31, 0, 0],
        _ => [0u32; 4],
    };
    for identity in identities() {
        let before = host(identity);
        let mut after = before.clone();
        profile(identity, &[]).patch_cpuid(&mut after, false);
        assert_eq!(
            (after.len(), identity_of(&after)),
            (before.len(), Some(identity))
        );
        for CpuidLeaf {
            function, index, ..
        } in before.iter().copied()
        {
            let (old, new) = (
                find(&before, function, index),
                find(&after, function, index),
            );
            for (register, allowed) in documented(function, index).into_iter().enumerate() {
                assert_eq!(
                    (old[register] ^ new[register]) & !allowed,
                    0,
                    "{function:#x}"
                );
            }
        }
        // FRED, CET and the LBR's XSAVES component.
        assert_eq!(
            find(&after, 7, 1)[0] & 1 << 17 | find(&after, 7, 0)[2] & 1 << 7,
            0
        );
        assert_eq!(
            (find(&after, 0xd, 15), find(&after, 0xd, 1)[2] & 1 << 15),
            ([0; 4], 0)
        );
    }
}

#[test]
fn an_identity_can_be_imposed_across_vendors() {
    for (former, model) in [(ZEN_2, Model::Spr), (SKYLAKE, Model::Zen4)] {
        let mut leaves = host(former);
        leaves.push(leaf(0x8000_001d, 1, [0x122, 2, 3, 0]));
        profile(model.identity(), &[]).patch_cpuid(&mut leaves, true);
        assert_eq!(identity_of(&leaves), Some(model.identity()));
        let mut again = leaves.clone();
        profile(model.identity(), &[]).patch_cpuid(&mut again, true);
        assert_eq!(again, leaves);
        assert_eq!(find(&leaves, 4, 1) == [0x122, 2, 3, 0], model == Model::Spr);
        let foreign = if model == Model::Spr {
            0x8000_0022
        } else {
            0xa
        };
        assert_eq!(find(&leaves, foreign, 0), [0; 4]);
    }
    assert_eq!(identity_of(&[leaf(0, 0, [1; 4]), leaf(1, 0, [1; 4])]), None);
}

#[test]
fn other_identities_get_the_pmu_that_linux_expects() {
    let leaves = |identity| imposed(profile(identity, &[]));
    assert_eq!(profile(EMERALD_RAPIDS, &[]).model(), Some(Model::Spr));
    assert_eq!(find(&leaves(SKYLAKE), 0xa, 0), [0x0730_0404, 0, 0, 0x603]);
    assert_eq!(Rig::with(profile(SKYLAKE, &[])).read(0x345), 0x23c5);
    assert_eq!(find(&leaves(HASWELL), 0xa, 0), [0x0730_0402, 0, 0, 0x603]);
    assert_eq!(Rig::with(profile(HASWELL, &[])).read(0x345), 0x2000);
    for (identity, ibs, perfmon) in [
        (ZEN_1, 0, 0),
        (ZEN_2, 0xfd, 0),
        (ZEN_3, 0xfd, 0),
        (ZEN_5, 0x8fd, 7),
    ] {
        let found =
            [0x8000_001b, 0x8000_0022].map(|function| find(&leaves(identity), function, 0)[0]);
        assert_eq!(found, [ibs, perfmon]);
    }
}

#[test]
fn what_nothing_backs_is_hidden_or_listed() {
    let spr = profile(Model::Spr.identity(), UNMEASURED);
    assert_eq!(
        find(&imposed(spr), 0xa, 0),
        [0x0830_0805, 0xfa, 0xf, 0x8604]
    );
    assert_eq!(find(&imposed(spr), 0x1c, 0), [0x8000_000b, 3, 4, 0]);
    let mut rig = Rig::with(spr);
    assert_eq!((rig.read(0x345), rig.rdpmc(0x2000_0000)), (0xe4ff, Some(0)));
    let unhidden =
        |model: Model| Vec::from_iter(profile(model.identity(), UNMEASURED).unhidden().iter());
    assert_eq!(unhidden(Model::Srf), [MemoryLevels]);
    assert_eq!(
        unhidden(Model::Icx),
        [
            Topdown,
            MemoryLevels,
            LbrCallStack,
            LbrMispredict,
            LbrCycles
        ]
    );
    assert_eq!(
        unhidden(Model::Zen4),
        [
            Instructions,
            Branches,
            BranchMisses,
            CacheReferences,
            CacheMisses,
            MemoryLevels,
            LbrMispredict
        ]
    );
    let srf = profile(Model::Srf.identity(), UNMEASURED);
    assert!(srf.supported().contains(LbrCounters) && !srf.features().contains(LbrCounters));
}

#[test]
fn hidden_samplers_have_no_registers() {
    for &model in Model::ALL {
        let profile = profile(model.identity(), &[Precise, Lbr]);
        let leaves = imposed(profile);
        assert_eq!(
            [
                find(&leaves, 1, 0)[3],
                find(&leaves, 7, 0)[3],
                find(&leaves, 0x8000_001b, 0)[0]
            ],
            [0; 3]
        );
        assert!(profile.unhidden() == Features::default() && !profile.needs_invalid_msr_exits());
        let mut rig = Rig::with(profile);
        // Linux gives up a legacy LBR only if its top of stack faults.
        for index in [
            DS_AREA,
            PEBS_ENABLE,
            0x1c9,
            LBR_CTL,
            0xc000_010f,
            0xc001_1033,
            0x850,
        ] {
            assert_eq!(
                rig.try_read(index),
                Err(GeneralProtection),
                "{model} {index:#x}"
            );
        }
    }
    let misc_enable = |missing| profile(SKYLAKE, missing).misc_enable(0x1001);
    assert_eq!([misc_enable(&[]), misc_enable(&[Precise])], [0x881, 0x1881]);
    assert_eq!(profile(ZEN_2, &[]).misc_enable(0x1001), 0x1001);
}

#[test]
fn no_more_counters_are_offered_than_cpuid_must() {
    for (identity, backed, offered) in [
        (EMERALD_RAPIDS, 7, 7),
        (SKYLAKE, 7, 4),
        (SKYLAKE, 0, 2),
        (ZEN_5, 5, 5),
        (ZEN_3, 5, 4),
    ] {
        let backing = Backing {
            features: Features::default(),
            general_counters: backed,
        };
        let mut rig = Rig::with(Profile::new(identity, backing));
        assert_eq!(
            [offered - 1, offered].map(|ecx| rig.rdpmc(ecx)),
            [Some(0), None]
        );
    }
}

#[test]
fn the_ranges_hold_every_register_and_none_of_kvms() {
    // The neighbours that KVM implements, from the platform's information to the TSC's ratio.
    let kvms = [
        0xce,
        0x198,
        0x1a0,
        0x1c4,
        0x1c5,
        0x1db,
        0x2ff,
        0x400,
        0x4d0,
        0x6e0,
        0xda0,
        0xc000_0104,
        0xc001_0010,
    ];
    for identity in identities() {
        let profile = profile(identity, &[]);
        let ranges = profile.msr_ranges();
        assert!(ranges.len() <= 8 && ranges.is_sorted_by(|a, b| a.end <= b.start));
        assert!(kvms.iter().all(|&index| !profile.owns_msr(index)));
        let mut rig = Rig::with(profile);
        for index in (0..0x2000)
            .chain(0xc000_0000..0xc000_1000)
            .chain(0xc001_0000..0xc001_2000)
        {
            assert!(
                rig.try_read(index).is_err() || profile.owns_msr(index),
                "{index:#x}"
            );
        }
    }
    assert_eq!(Rig::new(Model::Icx).read(0x611), 0);
}

#[test]
fn models_parse_by_name() {
    assert_eq!("Zen4".parse(), Ok(Model::Zen4));
    let message = "skx".parse::<Model>().unwrap_err().to_string();
    assert_eq!(
        message,
        "unknown model `skx`: choose from icx, spr, gnr, srf, zen4, zen5"
    );
}
