// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! AMD's core counters and IBS.

use super::*;
use crate::sample::{Level, Rings};

const CTL: u32 = 0xc001_0200;
const CTR: u32 = 0xc001_0201;
const STATUS: u32 = 0xc000_0300;
const GLOBAL: u32 = 0xc000_0301;
const ACK: u32 = 0xc000_0302;
const LVT: u32 = 0x850;
pub(super) const OP_CTL: u32 = 0xc001_1033;
pub(super) const OP_EN: u64 = 1 << 17;
const OP_VALID: u64 = 1 << 18;
const IBS: CounterId = CounterId::IBS_OP;

#[test]
fn counters_answer_under_both_numbers() {
    for identity in [ZEN_1, ZEN_3, Model::Zen4.identity()] {
        let mut rig = Rig::with(profile(identity, &[]));
        rig.write(CTL + 6, ON | 0xc0);
        rig.write(0xc001_0007, 0xffff_0000_0000_0005);
        rig.run(10);
        assert_eq!((rig.read(0xc001_0003), rig.read(CTR + 6)), (ON | 0xc0, 15));
        assert_eq!(
            [3, 5, 6].map(|ecx| rig.rdpmc(ecx)),
            [Some(15), Some(0), None]
        );
        assert_eq!(
            rig.try_read(GLOBAL).is_ok(),
            identity == Model::Zen4.identity()
        );
    }
}

#[test]
fn selectors_have_twelve_bit_codes() {
    let mut rig = Rig::new(Model::Zen4);
    for (select, kind) in [
        (0x76, Some(EventKind::Cycles)),
        (1 << 41 | 0xc0, Some(EventKind::Instructions)),
        (0x1_0000_0120, Some(EventKind::RefCycles)),
        (0x0120, Some(EventKind::Other)),
        (0x0100, Some(EventKind::Other)),
        (0xf_0000_00ff, None),
        (1 << 40 | 0x76, None),
    ] {
        rig.write(CTL, ON | select);
        assert_eq!(rig.kind(general(0)), kind, "{select:#x}");
    }
}

#[test]
fn an_interrupt_freezes_the_branches_and_masks_nothing() {
    let mut rig = Rig::new(Model::Zen4);
    rig.write(DEBUGCTL, 0x800);
    rig.write(0xc000_010f, 1 << 6);
    rig.write(CTR + 2, WRAP - 10);
    rig.write(CTL + 2, ON | INT | 0x76);
    rig.serve(10, None);
    assert_eq!(rig.device.take_pmi(), Some(Pmi::Lvtpc { mask: false }));
    assert_eq!(
        (rig.read(STATUS), rig.device.branch_filter()),
        (1 << 58 | 2, None)
    );
    rig.write(ACK, u64::MAX);
    assert!(rig.read(STATUS) == 0 && rig.device.branch_filter().is_some());
}

#[test]
fn a_status_bit_waits_for_an_interrupt_and_a_disabled_counters_for_its_own() {
    let mut rig = Rig::new(Model::Zen4);
    for offset in [0, 2, 4] {
        rig.write(CTR + offset, WRAP - 10);
        rig.write(CTL + offset, ON | INT | 0x76);
    }
    rig.run(10);
    assert_eq!(rig.read(STATUS), 0);
    rig.write(CTL + 4, INT | 0x76);
    rig.write(CTR + 4, WRAP - 10);

    let first = CounterSet::of(general(0));
    rig.device.overflow(first, None, &rig.vcpu, &mut rig.source);
    assert_eq!(rig.read(STATUS), 0b011);
    rig.write(CTL, INT | 0x76);
    assert_eq!(rig.read(STATUS), 0b011);
}

#[test]
fn ibs_takes_one_sample_and_waits() {
    let mut rig = Rig::new(Model::Zen4);
    assert_eq!(
        [0xc001_103a, LVT].map(|index| rig.read(index)),
        [0x100, 0x1_0000]
    );
    rig.write(LVT, 0x400);
    let ctl = OP_EN | 1 << 20 | 0x10;
    rig.write(OP_CTL, 6 << 32 | ctl);
    let Overflow { program, request } = rig.device.describe(IBS).unwrap();
    assert_eq!(
        program.event.kind,
        EventKind::IbsOp {
            counts_cycles: true
        }
    );
    assert!(program.rings == Rings::ALL && request.precise && request.memory);
    rig.run(100);
    assert_eq!(rig.read(OP_CTL), 106 << 32 | ctl);
    assert_eq!(rig.distance(IBS), Some(0x10_0100 - 106));

    let access = MemoryAccess {
        address: Some(0xda7a),
        level: Some(Level::L1),
        ..MemoryAccess::default()
    };
    let branch = Some(branch(0x1000, BranchKind::Return));
    rig.serve(
        0x10_0100 - 106,
        Some(&Sample {
            branch,
            ..memory_sample(access)
        }),
    );
    rig.migrate();
    assert_eq!(
        [rig.device.take_pmi(), rig.device.take_pmi()],
        [Some(Pmi::Entry(0x400)), None]
    );
    rig.serve(1 << 30, Some(&sample(2)));
    let registers = [0, 1, 2, 3, 4, 5, 6, 8].map(|offset| rig.read(OP_CTL + offset));
    assert_eq!(
        registers,
        [
            ctl | OP_VALID,
            0x1000,
            0x2c << 32,
            0,
            0x2_0001,
            0xda7a,
            0,
            0x1100
        ]
    );

    rig.write(OP_CTL, OP_EN | 1 << 19 | 2);
    assert_eq!(
        rig.kind(IBS),
        Some(EventKind::IbsOp {
            counts_cycles: false
        })
    );
    assert_eq!((rig.distance(IBS), rig.read(STATUS)), (Some(32), 0));
}

#[test]
fn ibs_goes_on_after_a_missing_or_filtered_sample() {
    let mut rig = Rig::new(Model::Zen4);
    rig.write(OP_CTL, OP_EN | 1 << 16 | 4);
    let at = |level| {
        Some(memory_sample(MemoryAccess {
            level,
            ..MemoryAccess::default()
        }))
    };
    for sample in [None, Some(sample(1)), at(None), at(Some(Level::L3))] {
        rig.serve(64, sample.as_ref());
        assert_eq!((rig.device.take_pmi(), rig.distance(IBS)), (None, Some(64)));
    }
    rig.serve(64, at(Some(Level::Dram)).as_ref());
    assert_eq!(
        (rig.read(OP_CTL) & OP_VALID, rig.tally()),
        (OP_VALID, (1, 4))
    );
}

#[test]
fn fetch_sampling_never_faults_and_never_samples() {
    let mut rig = Rig::new(Model::Zen4);
    rig.write(0xc001_1030, 1 << 48 | 0x100);
    assert_eq!((rig.read(0xc001_1030), rig.device.in_use()), (0, false));
}
