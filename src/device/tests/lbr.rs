// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The three kinds of branch registers.

use super::*;
use crate::sample::BranchKind::*;

const LEGACY_SELECT: u32 = 0x1c8;
const TOS: u32 = 0x1c9;
const DEPTH: u32 = 0x14cf;

/// In the order of Arch LBR's type field.
const KINDS: [BranchKind; 7] = [
    Conditional,
    IndirectJump,
    DirectJump,
    IndirectCall,
    DirectCall,
    Return,
    Far,
];

/// The sources of the recorded branches, youngest first, read as Linux reads them.
fn sources(rig: &mut Rig) -> Vec<u64> {
    let indices: Vec<u32> = match rig.device.profile.model().unwrap() {
        Model::Icx => {
            let top = rig.read(TOS) as u32;
            (0..32)
                .map(|age| 0x680 + top.wrapping_sub(age) % 32)
                .collect()
        }
        Model::Zen4 => (0xc001_0300..0xc001_0320).step_by(2).collect(),
        _ => (0x1500..0x1500 + rig.read(DEPTH) as u32).collect(),
    };
    let sources = indices.into_iter().map(|index| rig.read(index));
    sources.take_while(|&from| from != 0).collect()
}

/// Starts recording with the filter that suits `model`: a set bit of `select` suppresses.
fn recording(model: Model, ctl: u64, select: u64) -> Rig {
    let mut rig = Rig::new(model);
    let writes = match model {
        Model::Icx => [(LEGACY_SELECT, select), (DEBUGCTL, 1)],
        Model::Zen4 => [(0xc000_010e, select), (0xc000_010f, 1 << 6)],
        _ => [(DEPTH, 32), (LBR_CTL, ctl)],
    };
    assert_eq!(rig.device.branch_filter(), None);
    for (index, value) in writes {
        rig.write(index, value);
    }
    rig
}

#[test]
fn the_youngest_branches_are_kept() {
    for (model, depth) in [
        (Model::Icx, 32),
        (Model::Spr, 32),
        (Model::Spr, 8),
        (Model::Spr, 16),
        (Model::Zen4, 16),
    ] {
        let mut rig = recording(model, ALL_BRANCHES, 0);
        if model == Model::Spr {
            rig.write(DEPTH, depth);
            assert!(rig.faults(0x1500 + depth as u32, 0));
        }
        (1..=45).for_each(|from| rig.record(branch(from, DirectJump)));
        assert_eq!(u64::from(rig.device.branch_filter().unwrap().depth), depth);
        assert!(
            sources(&mut rig).into_iter().eq((46 - depth..=45).rev()),
            "{model}"
        );
        rig.device.break_branches();
        assert_eq!(sources(&mut rig), [0; 0]);
    }
}

#[test]
fn each_type_and_ring_has_its_filter() {
    let bits = [
        (16, 2),
        (18, 6),
        (17, 7),
        (20, 4),
        (19, 3),
        (21, 5),
        (22, 8),
    ];
    for model in [Model::Icx, Model::Gnr, Model::Zen4] {
        for (wanted, (ctl_bit, select_bit)) in (1..).zip(bits) {
            for (ring, ring_bit) in [(Ring::Kernel, 0), (Ring::User, 1)] {
                let select = 0x1ff ^ (1 << select_bit | 1 << ring_bit);
                let mut rig = recording(model, 1 << ctl_bit | 2 << ring_bit | 1, select);
                for (number, kind) in (1..).zip(KINDS) {
                    rig.record(Branch {
                        ring: Ring::Kernel,
                        ..branch(number, kind)
                    });
                    rig.record(branch(number + 0x10, kind));
                }
                let expected = wanted + ring_bit * 0x10;
                assert_eq!(sources(&mut rig), [expected], "{model} {ring:?}");
            }
        }
    }
}

#[test]
fn entries_carry_what_was_measured() {
    const KERNEL: u64 = 0xffff_ffff_8100_0000;
    let measured = Branch {
        mispredicted: Some(true),
        in_transaction: true,
        aborted: true,
        cycles: Some(9),
        ..branch(KERNEL, Return)
    };
    let mut rig = recording(Model::Spr, ALL_BRANCHES, 0);
    rig.record(measured);
    assert_eq!(
        [0x1600, 0x1200].map(|index| rig.read(index)),
        [KERNEL + 0x100, 0xf5 << 56 | 9]
    );
    for (kind, number) in KINDS
        .map(Some)
        .into_iter()
        .chain([None])
        .zip([0, 1, 2, 3, 4, 5, 8, 8])
    {
        rig.record(Branch {
            kind,
            ..branch(1, Far)
        });
        assert_eq!(rig.read(0x1200), number << 56);
    }

    let mut rig = recording(Model::Icx, 0, 0);
    rig.record(measured);
    assert_eq!(
        [TOS, 0x6c1, 0xdc1].map(|index| rig.read(index)),
        [1, KERNEL + 0x100, 0xe0 << 56 | 9]
    );

    let mut rig = recording(Model::Zen4, 0, 0);
    rig.record(measured);
    rig.record(branch(KERNEL, Return));
    let to = 0x9fff_ffff_8100_0100;
    let registers = [0, 1, 2, 3].map(|offset| rig.read(0xc001_0300 + offset));
    assert_eq!(registers, [0x7fff_ffff_8100_0000, to, KERNEL, to]);
}

#[test]
fn an_interrupt_freezes_the_stack_until_it_is_acknowledged() {
    for model in [Model::Icx, Model::Spr] {
        let mut rig = recording(model, ALL_BRANCHES, 0);
        rig.write(DEBUGCTL, 0x801);
        rig.start_sampling(10);
        assert_eq!(rig.request(general(0)).branches, rig.device.branch_filter());
        rig.record(branch(1, Return));
        rig.serve(10, None);
        assert_eq!(
            (rig.read(STATUS), rig.device.branch_filter()),
            (1 << 58 | 1, None)
        );
        rig.record(branch(2, Return));
        rig.device.break_branches();
        rig.write(ACK, 1 << 58 | 1);
        rig.record(branch(3, Return));
        assert_eq!(sources(&mut rig), [3, 1]);
    }
}

#[test]
fn a_samples_stack_replaces_what_was_recorded() {
    let mut rig = recording(Model::Spr, ALL_BRANCHES, 0);
    rig.write(DEPTH, 8);
    rig.start_sampling(10);
    rig.record(branch(99, Return));
    for (given, kept) in [(2, 2), (20, 8)] {
        let branches = Some((1..=given).map(|from| branch(from, Return)).collect());
        rig.write(COUNTER, WRAP - 10);
        rig.serve(
            10,
            Some(&Sample {
                branches,
                ..sample(1)
            }),
        );
        assert!(sources(&mut rig).into_iter().eq(1..=kept));
    }
}

#[test]
fn a_counter_that_never_interrupts_asks_for_no_branches() {
    let mut rig = recording(Model::Spr, ALL_BRANCHES, 0);
    rig.write(SELECT, ON | 0xc0);
    assert_eq!(rig.request(general(0)).branches, None);
}

#[test]
fn a_call_stack_pops_and_carries_on_from_what_the_guest_restores() {
    for model in [Model::Icx, Model::Spr] {
        let mut rig = recording(model, 0x38_000d, 0x3c5);
        match model {
            Model::Icx => [(0x680, 0x20), (0x69f, 0x10), (TOS, 0)],
            _ => [(DEPTH, 32), (0x1500, 0x20), (0x1501, 0x10)],
        }
        .into_iter()
        .for_each(|(index, value)| rig.write(index, value));
        rig.record(branch(0x30, IndirectCall));
        rig.record(Branch {
            to: 0x45,
            ..branch(0x40, DirectCall)
        });
        rig.record(branch(0x50, Conditional));
        assert_eq!(sources(&mut rig), [0x30, 0x20, 0x10]);
        rig.record(branch(0x60, Return));
        rig.record(branch(0x60, Return));
        assert_eq!(sources(&mut rig), [0x10]);

        // Frames that fell off the end do not come back.
        (1..=40).for_each(|from| rig.record(branch(from, DirectCall)));
        (0..30).for_each(|_| rig.record(branch(0x60, Return)));
        assert_eq!(sources(&mut rig), [10, 9]);
    }
}

#[test]
fn a_call_stack_without_backing_is_refused_or_empty() {
    let without = |model: Model| Rig::with(profile(model.identity(), &[Feature::LbrCallStack]));
    assert!(without(Model::Spr).faults(LBR_CTL, 0x38_000d));
    let mut rig = without(Model::Icx);
    rig.write(LEGACY_SELECT, 0x3c5);
    rig.write(DEBUGCTL, 1);
    rig.record(branch(1, DirectCall));
    assert_eq!(
        (rig.device.branch_filter(), sources(&mut rig)),
        (None, vec![])
    );
}

#[test]
fn branch_counters_saturate_and_span_filtered_branches() {
    let mut rig = recording(Model::Srf, 1 << 16 | 7, 0);
    assert!(rig.faults(SELECT + 4, 1 << 35));
    rig.write(SELECT, ON | 0xc0);
    rig.write(SELECT + 2, 1 << 35 | ON | 0xc0);
    for (events, logged) in [(0, 1), (1, 2), (2, 3), (300, 3)] {
        rig.run(1);
        rig.record(branch(1, Return));
        rig.run(events);
        rig.record(branch(2, Conditional));
        assert_eq!(rig.read(0x1200), logged << 36);
    }
    rig.record(Branch {
        counts: Some([1, 1, 2, 1]),
        ..branch(2, Conditional)
    });
    assert_eq!(rig.read(0x1200), 2 << 36);
}
