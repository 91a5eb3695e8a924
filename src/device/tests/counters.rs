// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counting, wrapping and interrupts, through Intel's registers.

use super::*;
use crate::sample::Rings;

const PMI: Option<Pmi> = Some(Pmi::Lvtpc { mask: true });

#[test]
fn a_debug_store_is_given_up_with_its_buffer() {
    use crate::guest::Vcpu;
    let mut rig = Rig::new(Model::Spr);
    assert!(!rig.device.has_buffer(&rig.vcpu.linear()));
    rig.start_buffer(BUFFER_LEN);
    assert!(rig.device.has_buffer(&rig.vcpu.linear()));
    rig.poke(DS + 0x20, &[BUFFER + 2 * BUFFER_LEN]);
    assert!(!rig.device.has_buffer(&rig.vcpu.linear()));
}

#[test]
fn a_counter_counts_only_while_both_enables_are_set() {
    let mut rig = Rig::new(Model::Spr);
    assert!(!rig.device.in_use());
    for (select, global, expected) in [(ON, 1, 10), (ON, 0, 10), (0, 1, 10), (ON, 1, 20)] {
        rig.write(GLOBAL, global);
        rig.write(SELECT, select | 0xc0);
        rig.run(10);
        assert_eq!(rig.rdpmc(0), Some(expected));
        assert_eq!(rig.device.in_use(), select != 0);
        let runs = select != 0 && global != 0;
        assert_eq!(rig.device.running().contains(general(0)), runs);
        assert_eq!(rig.distance(general(0)), runs.then_some(WRAP - expected));
    }
}

#[test]
fn a_selector_reaches_the_source_whole() {
    let mut rig = Rig::new(Model::Spr);
    rig.write(SELECT + 2, 0x03c5_012a);
    rig.write(0x1a6, 0x1_0001);
    let program = rig.source.programs[2].unwrap();
    let selector = program.event.selector;
    assert_eq!(
        (selector.code, selector.umask, selector.cmask),
        (0x2a, 1, 3)
    );
    assert!(selector.edge && selector.invert && !program.precise);
    assert_eq!(
        (selector.extra, program.rings),
        (Some(0x1_0001), Rings::USER)
    );
}

#[test]
fn a_pseudo_encoding_counts_on_its_fixed_counter_alone() {
    use EventKind::{Cycles, Instructions, RefCycles, Slots};
    let mut rig = Rig::new(Model::Spr);
    rig.write(GLOBAL, 0xf_0000_0001);
    rig.write(FIXED_CTRL, 0x3333);
    for (number, kind) in (0..).zip([Instructions, Cycles, RefCycles, Slots]) {
        rig.write(SELECT, ON | u64::from(number + 1) << 8);
        rig.write(FIXED + number, 0);
        rig.run(5);
        assert_eq!((rig.kind(general(0)), rig.rdpmc(0)), (None, Some(0)));
        assert_eq!(rig.kind(fixed(number)), Some(kind));
        assert_eq!(rig.rdpmc(0x4000_0000 | number), Some(5));
    }
}

#[test]
fn writes_are_sign_extended_or_full_width() {
    let mut rig = Rig::new(Model::Spr);
    rig.write(0xc1, 0x1234_8000_0000);
    assert_eq!(rig.read(COUNTER), 0xffff_8000_0000);
    rig.write(COUNTER, 0x1234_8000_0000);
    assert_eq!(rig.read(0xc1), 0x1234_8000_0000);
}

#[test]
fn reserved_bits_and_missing_registers_fault() {
    let mut rig = Rig::new(Model::Spr);
    let before = rig.device.state(&mut rig.source);
    for (index, value) in [
        (COUNTER, WRAP | 1),
        (FIXED, WRAP | 1),
        (SELECT, 1 << 63 | ON),
        (SELECT, 1 << 35),
        (FIXED_CTRL, 0x3_0003),
        (GLOBAL, 1 << 8),
        (GLOBAL, 1 << 36),
        (STATUS, 0),
        (ACK, 1 << 8),
        (0x345, 0),
        (DEBUGCTL, 0xc0),
        (DS_AREA, 1 << 62),
        (DATA_CFG, 0x10),
        (PEBS_ENABLE, 1 << 60),
        (0x14cf, 24),
        (FIXED + 4, 0),
        (0x1520, 0),
    ] {
        assert!(rig.faults(index, value), "{value:#x} to {index:#x}");
    }
    assert_eq!(rig.device.state(&mut rig.source), before);
    for ecx in [8, 64, 0x4000_0004, 0x2000_0001, 0x8000_0000, 0x1_0000] {
        assert_eq!(rig.rdpmc(ecx), None, "{ecx:#x}");
    }
}

#[test]
fn plain_registers_leave_the_source_alone() {
    let mut rig = Rig::new(Model::Spr);
    rig.start_sampling(100);
    let calls = rig.source.calls;
    for (index, value) in [
        (SELECT, ON | INT | 0x3c),
        (SELECT + 1, 0xc0),
        (COUNTER + 1, 5),
        (DEBUGCTL, 0x800),
        (DS_AREA, DS),
        (DATA_CFG, 1),
        (LBR_CTL, ALL_BRANCHES),
        (0x1500, 1),
        (0x1a6, 1),
    ] {
        rig.write(index, value);
        assert_eq!(rig.read(index), value);
    }
    assert_eq!(rig.source.calls, calls);
}

#[test]
fn a_wrap_sets_the_status_and_waits_for_delivery() {
    let mut rig = Rig::new(Model::Spr);
    rig.start_sampling(100);
    rig.run(99);
    assert_eq!((rig.read(STATUS), rig.distance(general(0))), (0, Some(1)));
    rig.run(1);
    assert_eq!((rig.read(STATUS), rig.rdpmc(0)), (1, Some(0)));
    for (index, off, on) in [(GLOBAL, 0, 1), (SELECT, 0x3c, ON | INT | 0x3c)] {
        rig.write(index, off);
        assert!(rig.due().is_empty());
        rig.write(index, on);
        assert_eq!(rig.due(), CounterSet::of(general(0)));
        assert_eq!(rig.distance(general(0)), Some(0));
    }
    assert_eq!(rig.device.take_pmi(), None);

    rig.serve(7, None);
    assert_eq!([rig.device.take_pmi(), rig.device.take_pmi()], [PMI, None]);
    assert_eq!((rig.read(STATUS), rig.rdpmc(0)), (1, Some(7)));
    assert_eq!(
        (rig.distance(general(0)), rig.tally()),
        (Some(WRAP - 7), (1, 0))
    );
    rig.write(ACK, 1);
    assert_eq!(rig.read(STATUS), 0);
}

#[test]
fn the_guest_can_end_an_overflow_before_its_delivery() {
    for (index, value) in [
        (ACK, 1),
        (COUNTER, 5),
        (SELECT, ON | INT | 0xc0),
        (SELECT, ON | 0x3c),
    ] {
        let mut rig = Rig::new(Model::Spr);
        rig.start_sampling(100);
        rig.run(100);
        let due = rig.due();
        rig.write(index, value);
        assert!(rig.due().is_empty() && rig.distance(general(0)) > Some(100));
        rig.device.overflow(due, None, &rig.vcpu, &mut rig.source);
        // Only a guest that acknowledges the overflow has taken its sample.
        let dropped = u64::from(index != ACK);
        assert_eq!((rig.device.take_pmi(), rig.tally()), (None, (0, dropped)));
    }
}

#[test]
fn a_wrap_without_int_only_sets_the_status() {
    let mut rig = Rig::new(Model::Spr);
    rig.write(FIXED + 1, WRAP - 1);
    rig.write(FIXED_CTRL, 0x30);
    rig.write(GLOBAL, 1 << 33);
    rig.serve(2, None);
    assert_eq!((rig.read(STATUS), rig.device.take_pmi()), (1 << 33, None));
    assert_eq!(rig.distance(fixed(1)), Some(WRAP - 1));
}

#[test]
fn an_interrupt_freezes_the_counters_on_request() {
    let mut rig = Rig::new(Model::Spr);
    rig.write(DEBUGCTL, 1 << 12);
    rig.start_sampling(10);
    rig.serve(11, None);
    rig.run(100);
    assert_eq!((rig.read(STATUS), rig.rdpmc(0)), (1 << 59 | 1, Some(1)));
    rig.write(ACK, 1 << 59);
    rig.run(100);
    assert_eq!(rig.rdpmc(0), Some(101));
}

#[test]
fn status_can_be_set_and_use_can_be_read() {
    let mut rig = Rig::new(Model::Spr);
    rig.write(0x391, 1 << 62 | 1 << 32 | 4);
    assert_eq!(rig.read(STATUS), 1 << 62 | 1 << 32 | 4);
    rig.write(SELECT + 1, 0xc0);
    rig.write(FIXED_CTRL, 0xa00);
    assert_eq!(rig.read(0x392), 1 << 63 | 1 << 34 | 2);
}

#[test]
fn only_changes_of_the_hypervisors_debug_bits_are_forwarded() {
    let mut rig = Rig::new(Model::Icx);
    for (value, forwarded) in [(0x801, None), (0x805, Some(4)), (4, None)] {
        rig.write(DEBUGCTL, value);
        assert_eq!(
            rig.device.take_forwarded(),
            forwarded.map(|bits| (DEBUGCTL, bits))
        );
    }
    rig.device.reset(&mut rig.source);
    assert_eq!(rig.device.take_forwarded(), Some((DEBUGCTL, 0)));
}

#[test]
fn a_reset_releases_the_source() {
    let mut rig = Rig::new(Model::Spr);
    let fresh = rig.device.state(&mut rig.source);
    rig.start_sampling(10);
    rig.serve(10, None);
    rig.device.reset(&mut rig.source);
    assert_eq!(
        (rig.kind(general(0)), rig.distance(general(0))),
        (None, None)
    );
    assert_eq!(
        (rig.device.state(&mut rig.source), rig.tally()),
        (fresh, (1, 0))
    );
}

const METRICS: u32 = 0x329;

/// Runs for as many slots as the first four `categories` hold.
fn spend(rig: &mut Rig, categories: [u64; 8]) {
    let slots = categories[..4].iter().sum();
    rig.run(slots);
    rig.source.topdown.slots += slots;
    for (total, slots) in rig.source.topdown.metrics.iter_mut().zip(categories) {
        *total += slots;
    }
}

fn start_topdown(model: Model) -> Rig {
    let mut rig = Rig::new(model);
    rig.write(FIXED_CTRL, 0xb000);
    rig.write(GLOBAL, 1 << 48 | 1 << 35);
    rig
}

#[test]
fn metrics_are_shares_of_the_slots_since_they_were_cleared() {
    for (model, expected) in [(Model::Icx, 0x3366_0066), (Model::Spr, 0x33_3366_0066)] {
        let mut rig = start_topdown(model);
        spend(&mut rig, [0, 500, 0, 0, 0, 0, 0, 0]);
        rig.write(FIXED + 3, 0);
        rig.write(METRICS, 0);
        spend(&mut rig, [400, 0, 400, 200, 200, 0, 0, 0]);
        rig.write(GLOBAL, 0);
        spend(&mut rig, [0, 500, 0, 0, 0, 0, 0, 0]);
        assert_eq!(rig.rdpmc(0x4000_0003), Some(1000));
        assert_eq!(rig.rdpmc(0x2000_0000), Some(expected));
    }
}

#[test]
fn metrics_resume_from_what_a_context_switch_restores() {
    let mut rig = start_topdown(Model::Spr);
    rig.write(FIXED + 3, 1000);
    rig.write(METRICS, 0xff);
    assert_eq!(rig.read(METRICS), 0xff);
    spend(&mut rig, [0, 0, 0, 2000, 0, 0, 0, 0]);
    rig.migrate();
    spend(&mut rig, [0, 0, 0, 2000, 0, 0, 0, 0]);
    assert_eq!(
        (rig.read(FIXED + 3), rig.read(METRICS)),
        (5000, 0xcc00_0033)
    );
}

#[test]
fn metrics_need_fixed_counter_3_and_their_own_enable() {
    for (control, global) in [(0, 1 << 48 | 1 << 35), (0x3000, 1 << 35), (0x3000, 1 << 48)] {
        let mut rig = Rig::new(Model::Spr);
        rig.write(SELECT, ON | 0x01a4);
        rig.write(FIXED_CTRL, control);
        rig.write(GLOBAL, global | 1);
        spend(&mut rig, [100; 8]);
        assert_eq!((rig.rdpmc(0), rig.read(METRICS)), (Some(400), 0));
    }
}
