// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Totals on a host whose counters see the traps, and miss the instructions that cause them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::counting::hardware::correction::Excess;
use crate::spec::event::BranchClass;

#[test]
fn an_emulated_instruction_counts_once_and_in_its_own_ring() {
    let mut rig = Rig::new();
    let kernel = Rings {
        kernel: true,
        user: false,
    };
    let events = [
        (0xc0, Rings::USER),
        (0xc0, kernel),
        (0xc0, Rings::ALL),
        (0xc4, Rings::ALL),
    ];
    for (number, (bits, rings)) in (0..).zip(events) {
        let program = program(rig.source.guest, bits);
        (rig.source).configure(general(number), Some(&Program { rings, ..program }));
    }
    rig.run(MS, 100);
    for instruction in [
        Emulated::Rdpmc(Ring::User),
        Emulated::Rdpmc(Ring::Kernel),
        Emulated::Msr,
    ] {
        rig.source.emulated(instruction);
    }
    let totals = [0, 1, 2, 3].map(|number| rig.source.total(general(number)));
    assert_eq!(totals, [101, 102, 103, 100]);
}

#[test]
fn entries_and_traps_are_taken_off_and_no_total_goes_back() {
    let (mut host, entries) = (host(Model::Zen4.identity()), Arc::new(AtomicU64::new(500)));
    let excess = Excess { entry: 1, rdpmc: 1 };
    (host.corrections.0).push((EventKind::Branches(BranchClass::All), Rings::ALL, excess));
    let (mut rig, counted) = (Rig::on(host), Arc::clone(&entries));
    rig.source.count_entries = Some(Box::new(move || Some(counted.load(Relaxed))));
    rig.start(general(0), 0xc4, 1_000_000);
    rig.start(general(1), 0xc5, ENDLESS);
    let run = |rig: &mut Rig, events, times| {
        let overflows = rig.run(MS, events + times);
        entries.fetch_add(times, Relaxed);
        (overflows, rig.source.total(general(0)))
    };
    assert_eq!(run(&mut rig, 1000, 70), (0, 1000));
    assert_eq!(rig.source.total(general(1)), 1070);
    rig.source.emulated(Emulated::Rdpmc(Ring::User));
    assert_eq!(rig.source.total(general(0)), 1000);

    // The host overflows early, and the guest does not.
    assert_eq!(run(&mut rig, 998_990, 20), (1, 999_989));
    assert!(!rig.source.kicked(Ring::User));
    assert_eq!(run(&mut rig, 11, 1), (1, 1_000_000));
    assert!(rig.source.kicked(Ring::User));
}

#[test]
fn an_event_that_failed_the_probe_is_declared_and_not_opened() {
    let mut host = host(Model::Spr.identity());
    (host.broken).insert(
        EventKind::Branches(BranchClass::Conditional),
        "it is broken",
    );
    host.broken.insert(EventKind::Loads, "so is this");
    let mut rig = Rig::on(host);
    rig.start(general(0), 0x11c4, ENDLESS);
    let stats = rig.source.take_stats();
    assert_eq!((stats.faults.untranslated, stats.host_events), (1, 0));

    let mut loads = program(rig.source.guest, 0x81d0);
    loads.precise = true;
    let paced = rig.source.admit(&loads).unwrap();
    assert_eq!(paced.map(|event| event.kind), Some(EventKind::Cycles));
}
