// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The attributes for each kind of host. The encodings are those of the vendors' manuals.

use super::*;

/// No event.
const NO: u64 = 0;

/// Skylake-SP, Ice Lake-SP, Sapphire Rapids, Granite Rapids, Sierra Forest, Haswell, Zen 3, Zen 4.
fn hosts() -> Vec<Machine> {
    let intel = [0x55, 0x6a, 0x8f, 0xad, 0xaf, 0x3f].map(|model| cpu(Vendor::Intel, 6, model));
    let amd = [0x01, 0x11].map(|model| cpu(Vendor::Amd, 0x19, model));
    intel.into_iter().chain(amd).map(machine).collect()
}

#[track_caller]
fn check(guest: Model, precise: bool, table: &[(u64, [u64; 8])]) {
    let guest = guest.identity();
    for (bits, expected) in table {
        let mut program = program(guest, *bits);
        program.precise = precise;
        let config = |host: &Machine| {
            let attr = host.translate(guest, &program).map(|e| leader(host, &e));
            assert!(attr.is_none_or(|attr| attr.precise_ip() == 0));
            attr.map_or(NO, |attr| attr.config)
        };
        let found: Vec<_> = hosts().iter().map(config).collect();
        assert_eq!(found, expected, "{bits:#x} gives {found:x?}");
    }
}

fn by_vendor(intel: u64, amd: u64) -> [u64; 8] {
    [intel, intel, intel, intel, intel, intel, amd, amd]
}

const ZEN_4_REF: u64 = 0x1_0000_0120;

#[test]
fn fixed_counters_get_encodings_that_old_kernels_schedule_too() {
    let table = [
        (0x100, by_vendor(0xc0, 0xc0)),
        (0x200, by_vendor(0x3c, 0x76)),
        (
            0x300,
            [0x300, 0x300, 0x300, 0x300, 0x300, 0x300, NO, ZEN_4_REF],
        ),
        // Ice Lake has too few top-down metrics for this guest.
        (0x400, [NO, NO, 0x400, 0x400, NO, NO, NO, NO]),
    ];
    check(Model::Spr, false, &table);
    let table = [(0x400, [NO, 0x400, 0x400, 0x400, NO, NO, NO, NO])];
    check(Model::Icx, false, &table);
}

#[test]
fn architectural_events_are_translated() {
    let table = [
        (0xc4, by_vendor(0xc4, 0xc2)),
        (0xc5, by_vendor(0xc5, 0xc3)),
        (0x4f2e, by_vendor(0x4f2e, 0xff60)),
        (0x412e, by_vendor(0x412e, 0x964)),
        (
            0x13c,
            [0x300, 0x300, 0x13c, 0x13c, 0x13c, 0x300, NO, ZEN_4_REF],
        ),
        (0x1a4, [NO, 0x1a4, 0x1a4, 0x1a4, NO, NO, NO, NO]),
        // With a counter mask of 2, inverted, and on the edge.
        (0x284_00c4, by_vendor(0x284_00c4, 0x284_00c2)),
    ];
    check(Model::Spr, false, &table);
    let table = [(0x76, by_vendor(0x3c, 0x76)), (0xc2, by_vendor(0xc4, 0xc2))];
    check(Model::Zen4, false, &table);
}

#[test]
fn other_codes_pass_only_where_they_mean_the_same() {
    let table = [
        (0x1d1, [NO, NO, 0x1d1, NO, NO, NO, NO, NO]),
        (0x404_04a3, [NO, NO, 0x404_04a3, NO, NO, NO, NO, NO]),
        // Conditional branches.
        (
            0x11c4,
            [0x1c4, 0x11c4, 0x11c4, 0x11c4, 0x7ec4, NO, 0xd1, 0xd1],
        ),
    ];
    check(Model::Spr, false, &table);
    let wide = 0x1_0000_01a0;
    check(
        Model::Zen4,
        false,
        &[(wide, [NO, NO, NO, NO, NO, NO, NO, wide])],
    );
    let haswell = cpu(Vendor::Intel, 6, 0x3f);
    assert!(machine(haswell).shares_codes_with(haswell));
    assert!(!machine(haswell).shares_codes_with(cpu(Vendor::Intel, 6, 0x4f)));
    let emerald_rapids = cpu(Vendor::Intel, 6, 0xcf);
    assert!(machine(emerald_rapids).shares_codes_with(Model::Spr.identity()));
}

#[test]
fn precise_memory_events_are_paced_by_what_counts_without_pebs() {
    let paced = |event| [event, event, event, event, event, 0x3c, 0x76, 0x76];
    let table = [(0x1cd, paced(0x81d0)), (0x2cd, paced(0x82d0))];
    check(Model::Spr, true, &table);
}

#[test]
fn rings_and_extra_msrs_reach_a_pinned_guest_only_event() {
    let spr = Model::Spr.identity();
    for (bits, extra) in [(0x12a, 0x3f_803c_0001), (0x1c6, 0x60_0106)] {
        for (kernel, user) in [(true, true), (true, false), (false, true)] {
            let mut program = program(spr, bits);
            program.event.selector.extra = Some(extra);
            program.rings = Rings { kernel, user };
            let attr = leader(
                &machine(spr),
                &machine(spr).translate(spr, &program).unwrap(),
            );
            let config1 = attr.config1;
            assert_eq!((attr.type_, attr.config, config1), (4, bits, extra));
            assert_eq!(attr.exclude_kernel() == 0, kernel);
            assert_eq!(attr.exclude_user() == 0, user);
            let flags = [attr.exclude_host(), attr.exclude_guest(), attr.pinned()];
            assert_eq!(flags, [1, 0, 1]);
        }
    }
}

#[test]
fn slots_lead_the_guests_metrics_and_none_of_them_samples() {
    for (model, metrics) in [(Model::Icx, 4), (Model::Spr, 8)] {
        let (host, guest) = (machine(Model::Spr.identity()), model.identity());
        let event = host.translate(guest, &program(guest, 0x400)).unwrap();
        let group = Vec::from_iter([leader(&host, &event)].into_iter().chain(event.members(4)));
        let configs = [0x400].into_iter().chain((0x8000..).step_by(0x100));
        assert_eq!(group.len(), 1 + metrics);
        for (attr, config) in group.iter().zip(configs) {
            let period = attr.sample_period;
            assert_eq!((attr.config, period, attr.exclude_host()), (config, 0, 1));
            assert_eq!(attr.pinned() == 1, config == 0x400);
        }
    }
}

#[test]
fn a_hybrid_host_gets_only_what_both_its_cores_know() {
    let identity = cpu(Vendor::Intel, 6, 0x97);
    let pmus = vec![4, 10];
    let host = Machine { identity, pmus };
    for guest in [identity, Model::Spr.identity()] {
        let config = |bits| {
            let event = host.translate(guest, &program(guest, bits))?;
            let attr = event.leader(host.cores().last()?);
            Some((attr.type_, attr.config))
        };
        for (bits, expected) in [(0x100, 0xc0), (0x200, 0x3c), (0x300, 0x300), (0x13c, 0x300)] {
            assert_eq!(config(bits), Some((10, expected)));
        }
        assert_eq!([0x400, 0x1d1].map(config), [None, None]);
    }
}

#[test]
fn each_core_of_a_hybrid_host_gets_its_own_encoding_of_a_kind_of_branch() {
    let configs = |model, guest: Model, bits| {
        let (identity, pmus) = (cpu(Vendor::Intel, 6, model), vec![4, 10]);
        let (host, guest) = (Machine { identity, pmus }, guest.identity());
        let event = host.translate(guest, &program(guest, bits));
        Vec::from_iter(
            host.cores()
                .filter_map(|core| Some(event?.leader(core).config)),
        )
    };
    // Raptor Lake, Meteor Lake, Arrow Lake and Panther Lake.
    for (model, conditional) in [
        (0xb7, [0x11c4, 0x7ec4]),
        (0xaa, [0x11c4, 0x7ec4]),
        (0xc6, [0x100_0000_11c4, 0x7ec4]),
        (0xcc, [0x07c4, 0x07c4]),
    ] {
        for (guest, bits) in [
            (Model::Spr, 0x11c4),
            (Model::Srf, 0x7ec4),
            (Model::Zen4, 0xd1),
        ] {
            assert_eq!(configs(model, guest, bits), conditional, "{model:#x}");
        }
    }
    assert_eq!(
        configs(0x97, Model::Spr, 0x200_20c4),
        [0x200_20c4, 0x200_c0c4]
    );
    // Gracemont cannot count the branches that are not taken.
    assert_eq!(configs(0x97, Model::Spr, 0x10c4), [0; 0]);
}
