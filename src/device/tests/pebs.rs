// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! PEBS records, reloads, and buffers that cannot take a record.

use super::*;
use crate::sample::Registers;

const THRESHOLD: u64 = 1 << 62;

fn precise_rig(period: u64, threshold: u64) -> Rig {
    let mut rig = Rig::new(Model::Spr);
    rig.start_buffer(threshold);
    rig.start_precise(0, ADAPTIVE | 0xc0, period);
    rig
}

fn full_sample() -> Sample {
    let branches = [0xb1, 0xb2].map(|from| branch(from, BranchKind::Conditional));
    Sample {
        tsc: Some(77),
        next_ip: Some(0x1004),
        registers: Some(Registers {
            general: std::array::from_fn(|n| 100 + n as u64),
            rflags: 0x246,
        }),
        xmm: Some(std::array::from_fn(|n| {
            (201 + 2 * n as u128) << 64 | (200 + 2 * n as u128)
        })),
        branches: Some(branches.into_iter().collect()),
        ..memory_sample(MemoryAccess {
            address: Some(0xda7a),
            ..MemoryAccess::default()
        })
    }
}

#[test]
fn all_sixteen_combinations_of_groups_are_packed_in_order() {
    let groups: [Vec<u64>; 4] = [
        vec![0xda7a, 0, 0, 0],
        [0x246, 0x1004].into_iter().chain(100..116).collect(),
        (200..232).collect(),
        vec![0xb1, 0x1b1, 0, 0xb2, 0x1b2, 0, 0, 0, 0],
    ];
    for model in [Model::Icx, Model::Spr, Model::Gnr, Model::Srf] {
        let mut rig = Rig::new(model);
        match model {
            Model::Icx => rig.write(DEBUGCTL, 1),
            _ => rig.write(LBR_CTL, ALL_BRANCHES),
        }
        rig.start_buffer(BUFFER_LEN);
        rig.start_precise(3, ADAPTIVE | 0xc0, 10);
        for chosen in 0..16 {
            rig.write(DATA_CFG, 2 << 24 | chosen);
            let has = |group: usize| chosen >> group & 1 != 0;
            let request = rig.request(general(3));
            let wanted = [
                request.memory,
                request.registers,
                request.xmm,
                request.branches.is_some(),
            ];
            assert_eq!((request.precise, wanted), (true, [0, 1, 2, 3].map(has)));

            rig.serve(10, Some(&full_sample()));
            let mut expected = vec![0, 0x1000, 1 << 3, 77];
            expected.extend(
                (0..4)
                    .filter(|&group| has(group))
                    .flat_map(|group| &groups[group]),
            );
            expected[0] = (expected.len() as u64 * 8) << 48 | 2 << 24 | chosen;
            assert_eq!(rig.drain(), expected, "{model}, groups {chosen:#x}");
        }
    }
}

#[test]
fn skylake_has_one_fixed_record() {
    let mut rig = Rig::with(profile(SKYLAKE, &[]));
    assert!(rig.faults(DATA_CFG, 0) && rig.faults(SELECT, ADAPTIVE));
    rig.start_buffer(200);
    rig.start_precise(1, 0x01cd, 10);
    // The load latency bit of counter 1 is where later models have fixed counter 1.
    rig.write(PEBS_ENABLE, 1 << 33 | 2);
    rig.write(FIXED_CTRL, 0xb0);
    assert!(!rig.request(fixed(1)).precise && rig.request(general(1)).registers);
    rig.serve(10, Some(&full_sample()));
    let registers = [0x246, 0x1004, 100, 103, 101, 102, 106, 107, 105, 104];
    let rest = [2, 0xda7a, 0, 0, 0x1000, 0, 77];
    let expected: Vec<_> = registers.into_iter().chain(108..116).chain(rest).collect();
    assert_eq!((rig.drain(), rig.read(STATUS)), (expected, THRESHOLD));
}

#[test]
fn counters_share_a_record_that_is_as_large_as_any_of_them_needs() {
    let mut rig = precise_rig(20, BUFFER_LEN);
    rig.vcpu.tsc = 5;
    rig.write(DATA_CFG, 1);
    rig.start_precise(1, 0x3c, 10);
    assert!(!rig.request(general(1)).memory);
    rig.serve(10, Some(&sample(1)));
    rig.serve(10, Some(&sample(2)));
    assert_eq!(
        rig.drain(),
        [32 << 48, 1, 2, 5, 64 << 48 | 1, 2, 3, 5, 0, 0, 0, 0]
    );
    assert_eq!(rig.tally(), (3, 0));
}

#[test]
fn a_fixed_counter_reloads_from_its_formats_slot() {
    for (model, slot) in [
        (Model::Icx, 0x88),
        (Model::Spr, 0x88),
        (Model::Gnr, 0x148),
        (Model::Srf, 0x148),
    ] {
        let mut rig = Rig::new(model);
        rig.start_buffer(BUFFER_LEN);
        rig.poke(DS + slot, &[WRAP - 50]);
        rig.write(FIXED + 1, WRAP - 10);
        rig.write(FIXED_CTRL, 1 << 36 | 0x30);
        rig.write(PEBS_ENABLE, 1 << 33);
        rig.write(GLOBAL, 1 << 33);
        rig.serve(10, Some(&sample(1)));
        assert_eq!((rig.drain()[2], rig.read(FIXED + 1)), (1 << 33, WRAP - 50));
    }
}

#[test]
fn only_the_threshold_interrupts() {
    let mut rig = precise_rig(100, 3 * 32);
    for (status, interrupts) in [(0, false), (0, false), (THRESHOLD, true)] {
        rig.serve(100, Some(&sample(1)));
        assert_eq!(
            (rig.read(STATUS), rig.device.take_pmi().is_some()),
            (status, interrupts)
        );
    }
}

#[test]
fn a_reload_carries_the_skid_and_counts_skipped_periods() {
    let mut rig = precise_rig(100, BUFFER_LEN);
    rig.serve(130, Some(&sample(1)));
    assert_eq!((rig.rdpmc(0), rig.tally()), (Some(WRAP - 70), (1, 0)));
    rig.serve(70 + 305, Some(&sample(1)));
    assert_eq!((rig.rdpmc(0), rig.tally()), (Some(WRAP - 95), (1, 3)));
    assert_eq!(rig.distance(general(0)), Some(95));
}

#[test]
fn linuxs_pause_neither_ends_an_overflow_nor_reconfigures_the_source() {
    for (identity, adaptive, words) in [(EMERALD_RAPIDS, ADAPTIVE, 4), (SKYLAKE, 0, 25)] {
        let mut rig = Rig::with(profile(identity, &[]));
        rig.start_buffer(32);
        rig.start_precise(0, adaptive | 0xc0, 100);
        rig.run(100);
        let configurations = rig.source.configurations;
        for (index, value) in [
            (GLOBAL, 0),
            (PEBS_ENABLE, 0),
            (ACK, 1),
            (PEBS_ENABLE, 1),
            (GLOBAL, 1),
        ] {
            rig.write(index, value);
        }
        assert_eq!(rig.source.configurations, configurations);
        rig.serve(0, Some(&sample(1)));
        assert_eq!((rig.drain().len(), rig.tally()), (words, (1, 0)));
    }
}

#[test]
fn a_record_can_be_written_after_the_counters_have_stopped() {
    let mut rig = precise_rig(100, BUFFER_LEN);
    rig.run(101);
    rig.write(GLOBAL, 0);
    let counters = CounterSet::of(general(0));
    rig.device
        .overflow(counters, Some(&sample(1)), &rig.vcpu, &mut rig.source);
    assert_eq!((rig.drain().len(), rig.rdpmc(0)), (4, Some(WRAP - 99)));
}

#[test]
fn a_record_that_the_guest_forestalls_is_counted() {
    for (index, value) in [(COUNTER, 0), (PEBS_ENABLE, 0), (SELECT, ON | 0x3c)] {
        let mut rig = precise_rig(100, 32);
        rig.run(100);
        rig.write(index, value);
        assert_eq!((rig.due().is_empty(), rig.tally()), (true, (0, 1)));
    }
}

#[test]
fn a_dropped_record_never_ends_sampling_or_steps_a_counter_back() {
    // Without auto-reload the slot is zero, and the guest restarts the counter for each record.
    let mut rig = precise_rig(100, 32);
    rig.poke(DS + 0x40, &[0]);
    rig.serve(110, None);
    assert_eq!(
        (rig.rdpmc(0), rig.distance(general(0))),
        (Some(10), Some(100))
    );
    assert_eq!((rig.device.take_pmi(), rig.tally()), (None, (0, 1)));
    rig.serve(100, Some(&sample(1)));
    assert_eq!((rig.rdpmc(0), rig.drain().len()), (Some(110), 4));
}

#[test]
fn a_bad_area_or_buffer_loses_one_record() {
    const READ_ONLY: u64 = BUFFER + BUFFER_LEN;
    const MMIO: u64 = 0x7000_0000;
    let at = |index: u64| [0, index, u64::MAX, u64::MAX];
    let cases = [
        (0, at(BUFFER)),
        (DS + 0x1000, at(BUFFER)),
        (MMIO, at(BUFFER)),
        (u64::MAX - 0x27, at(BUFFER)),
        (DS, at(0x5000)),
        (DS, at(MMIO)),
        (DS, at(1 << 60)),
        (DS, at(READ_ONLY)),
        (DS, at(READ_ONLY - 16)),
        (DS, at(u64::MAX - 8)),
        (DS, [BUFFER + 8, BUFFER, u64::MAX, u64::MAX]),
        (DS, [BUFFER, BUFFER, BUFFER + 31, u64::MAX]),
    ];
    for (area, pointers) in cases {
        let mut rig = precise_rig(100, 32);
        rig.vcpu.map(READ_ONLY, 0);
        rig.vcpu.map_to(MMIO, 0xfee0_0000, PTE_WRITABLE);
        rig.poke(DS + 0x20, &pointers);
        rig.write(DS_AREA, area);
        rig.serve(100, Some(&sample(1)));
        let case = format!("{area:#x} {pointers:#x?}");
        assert_eq!(
            (rig.tally(), rig.device.take_pmi()),
            ((0, 1), None),
            "{case}"
        );
        assert_eq!(rig.peek(DS + 0x28), pointers[1], "{case}");
        assert_eq!(
            [rig.peek(BUFFER), rig.peek(READ_ONLY - 16)],
            [0, 0],
            "{case}"
        );

        rig.start_buffer(32);
        rig.serve(100, Some(&sample(1)));
        assert_eq!((rig.tally(), rig.drain().len()), ((1, 0), 4), "{case}");
    }
}

#[test]
fn records_cross_pages_until_the_buffer_is_full() {
    let mut rig = precise_rig(100, BUFFER_LEN - 176);
    rig.write(DATA_CFG, 2);
    let fitting = BUFFER_LEN / 176;
    for ip in 0..fitting {
        rig.serve(100, Some(&sample(ip)));
    }
    assert!(rig.device.take_pmi().is_some());
    rig.serve(100, Some(&sample(0)));
    assert!(rig.device.take_pmi().is_some());
    assert_eq!(rig.tally(), (fitting, 1));
    assert!(
        rig.drain()
            .chunks(22)
            .map(|record| record[1])
            .eq(0..fitting)
    );
}

#[test]
fn the_largest_record_fits() {
    let mut rig = precise_rig(100, 32);
    rig.write(DATA_CFG, 0xff00_000f);
    rig.serve(100, Some(&full_sample()));
    assert_eq!(rig.drain().len() * 8, 32 + 32 + 144 + 256 + 256 * 24);
}

#[test]
fn the_latency_threshold_applies_to_measured_latencies_only() {
    let mut rig = precise_rig(10, BUFFER_LEN);
    rig.write(0x3f6, 30);
    rig.start_precise(1, 0x01cd, 10);
    for (cache_latency, applicable) in [(None, 3), (Some(29), 1), (Some(30), 3)] {
        let access = MemoryAccess {
            cache_latency,
            ..MemoryAccess::default()
        };
        rig.serve(10, Some(&memory_sample(access)));
        assert_eq!(rig.drain()[2], applicable);
    }
    assert_eq!(rig.tally(), (5, 1));
}
