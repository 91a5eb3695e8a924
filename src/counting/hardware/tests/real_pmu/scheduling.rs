// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The counters that the driver gives to each encoding.

use super::*;
use crate::sys::{PerfEvent, RingBuffer};

/// RDPMC's number for Intel's fixed counter 0.
const FIXED: u32 = 1 << 30;

/// The attributes with which the source would count `bits` of `guest`, but for this thread's own code.
fn attributes(machine: &Machine, guest: Identity, bits: u64) -> perf_event_attr {
    let (program, rings) = (program(guest, bits), Rings::USER);
    let event = machine.translate(guest, &Program { rings, ..program });
    let mut attr = leader(machine, &event.unwrap());
    attr.set_exclude_host(0);
    attr
}

/// The counter that `attr` gets.
fn counter_of(attr: perf_event_attr) -> u32 {
    pin(0, 0);
    let event = PerfEvent::open(attr, 0, None).unwrap();
    let ring = RingBuffer::map_overwriting(&event).unwrap();
    event.set_enabled(true).unwrap();
    let counter = ring.counter().unwrap();
    println!("{:#06x} is on counter {counter:#x}", attr.config);
    counter
}

#[test]
#[ignore = "needs a PMU"]
fn intel_pseudo_encodings_land_on_their_fixed_counters() {
    let rig = Rig::new();
    for (bits, config, number) in [(0x100, 0x00c0, 0), (0x200, 0x003c, 1), (0x300, 0x0300, 2)] {
        let attr = attributes(&rig.host().machine, rig.source.guest, bits);
        assert_eq!((attr.config, counter_of(attr)), (config, FIXED + number));
    }
}

/// Linux knows 0x0100 on just the processors that have slots.
#[test]
#[ignore = "needs a PMU"]
fn intel_slots_and_precise_instructions_land_on_their_fixed_counters() {
    let rig = Rig::new();
    let machine = &rig.host().machine;
    let slots = attributes(machine, machine.identity, 0x400);
    assert_eq!((slots.config, counter_of(slots)), (0x0400, FIXED + 3));
    let mut precise = attributes(machine, machine.identity, 0x100);
    precise.config = 0x0100;
    assert_eq!(counter_of(precise), FIXED);

    let event = machine.translate(machine.identity, &program(machine.identity, 0x400));
    let mut group = PerfCounter::open(machine, &event.unwrap(), rig.guest.thread()).unwrap();
    group.set_enabled(true).unwrap();
    assert!(group.read().is_some(), "the metrics got no counter");
}

#[test]
#[ignore = "needs a PMU"]
fn intel_constraints_promise_no_more_counters_than_the_driver_gives() {
    let rig = Rig::new();
    let machine = &rig.host().machine;
    let mut attr = attributes(machine, rig.source.guest, BRANCHES);
    let _first = PerfEvent::open(attr, 0, None).unwrap();
    let mut promised = Vec::new();
    for bits in (0x101..=0x1ff).chain([0x04a3, 0x08a3, 0x04a4, 0x08a4, 0x02cd, 0x05d0]) {
        let selector = program(machine.identity, bits).event.selector;
        let needs = machine.generation().constraint(selector);
        let ours = (needs.counters & ((1 << rig.host().general) - 1)).count_ones();
        // The driver refuses the member that would not fit with the rest of its group.
        attr.config = bits;
        attr.set_pinned(0);
        let mut group = Vec::new();
        while let Ok(member) = PerfEvent::open(attr, 0, group.first()) {
            group.push(member);
            if group.len() as u32 == ours {
                break;
            }
        }
        // Under `exact`, the MSR that such an event needs is hidden.
        let is_hidden = needs.extra.is_some() && group.is_empty();
        if (group.len() as u32) < ours && !is_hidden {
            promised.push(format!("{bits:#06x}: {ours}, not {}", group.len()));
        }
    }
    assert_eq!(promised, [""; 0]);
}
