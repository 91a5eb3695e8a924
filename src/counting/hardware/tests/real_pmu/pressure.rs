// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Whatever else the host does, a count is right or its loss is declared.

use super::*;
use crate::sys::PerfEvent;
use crate::testing::stand_in::{set_capable, spin};

impl Rig {
    /// Other users' events on the guest's CPU, each of which needs a general counter.
    fn rivals(&self, number: u8, pinned: bool) -> Vec<PerfEvent> {
        let machine = &self.host().machine;
        let event = machine.translate(self.source.guest, &program(self.source.guest, BRANCHES));
        let mut attr = leader(machine, &event.unwrap());
        attr.set_pinned(pinned.into());
        attr.set_disabled(0);
        attr.set_exclude_host(0);
        // `exact` would have to follow every process.
        attr.set_exclude_user(1);
        Vec::from_iter((0..number).map(|_| PerfEvent::open_on(attr, -1, 0, None).unwrap()))
    }
}

#[test]
#[ignore = "needs a PMU"]
fn every_counter_that_is_offered_counts_beside_rivals_that_take_turns() {
    let mut rig = Rig::new();
    let _rivals = rig.rivals(2 * CounterId::MAX_GENERAL, false);
    rig.fill(rig.host().beside_fixed);
    rig.assert_all_right();
}

#[test]
#[ignore = "needs a PMU"]
fn events_beyond_the_counters_wait_and_say_so() {
    let mut rig = Rig::new();
    // A guest can ask for at most eight events, so the host has to have fewer counters.
    let _rivals = rig.rivals(3, true);
    rig.probe_again().unwrap();
    let room = usize::from(rig.host().general);
    (0..=room).for_each(|number| rig.count(general(number), BRANCHES));
    let (losses, faults) = rig.losses();
    assert_eq!((losses, faults.crowded, faults.lost), (1, 1, 0));

    rig.source.configure(rig.kinds.remove(0).0, None);
    rig.retry();
    rig.assert_all_right();
}

#[test]
#[ignore = "needs a PMU"]
fn a_pinned_rival_takes_a_counter_only_while_it_lasts() {
    let mut rig = Rig::new();
    let number = rig.host().general;
    (0..number.into()).for_each(|number| rig.count(general(number), BRANCHES));
    rig.assert_all_right();
    let rival = rig.rivals(1, true);
    for _ in 0..2 {
        let (losses, faults) = rig.losses();
        assert!(losses == 1 && faults.lost != 0, "{losses}: {faults:?}");
        rig.retry();
    }
    drop(rival);
    rig.losses();
    rig.retry();
    rig.assert_all_right();
}

/// A vCPU's events are on its own thread, where Linux schedules them as soon as they are enabled.
#[test]
#[ignore = "needs a PMU"]
fn intel_asking_again_for_a_lost_counter_costs_no_other() {
    let (mut rig, fixed) = (Rig::new(), CounterId::fixed(0).unwrap());
    pin(0, 0);
    let _rivals = rig.rivals(2 * CounterId::MAX_GENERAL, true);
    rig.source = Rig::source(rig.host().clone(), Thread::standing_in(0, None));
    rig.now = rig.source.now;
    rig.count(general(0), BRANCHES);
    rig.count(fixed, 0x100);
    rig.retry();
    let before = rig.source.total(fixed);
    spin(10_000);
    rig.source.exited(rig.now);
    assert!(rig.source.total(fixed) - before >= 20_000);
    assert!(rig.source.total(general(0)) == 0 && rig.faults().lost != 0);
}

#[test]
#[ignore = "needs a PMU"]
fn the_nmi_watchdog_costs_a_counter_and_no_count() {
    let mut rig = Rig::new();
    let free = rig.host().beside_fixed;
    let fill = |rig: &mut Rig| {
        rig.fill(rig.host().beside_fixed);
        // These take their counters, and have no known count.
        for (number, bits) in [(1, 0x200), (2, 0x300)] {
            rig.count(CounterId::fixed(number).unwrap(), bits);
            rig.kinds.pop();
        }
        // A host may lack reference cycles.
        rig.faults();
    };
    fill(&mut rig);
    rig.assert_all_right();

    // It starts after the probe.
    let _on = Setting::change(WATCHDOG, 1);
    rig.run(LAP);
    rig.source.total(CounterId::fixed(1).unwrap());
    rig.source.total(CounterId::fixed(2).unwrap());
    let (_, faults) = rig.losses();
    // Some processors have more counters than a guest can use.
    let spare = free == CounterId::MAX_GENERAL && faults.lost == 0;
    assert!(faults.lost != 0 || spare, "{faults:?}");

    // It runs before the probe.
    rig.probe_again().unwrap();
    assert_eq!(rig.host().beside_fixed, free - u8::from(!spare));
    fill(&mut rig);
    rig.assert_all_right();
}

#[test]
#[ignore = "needs a PMU"]
fn each_paranoid_level_counts_what_it_allows_and_declares_the_rest() {
    let mut rig = Rig::new();
    for level in [-1, 0, 1, 2, 3] {
        let _level = Setting::change("/proc/sys/kernel/perf_event_paranoid", level);
        set_capable(false);
        rig.restart(rig.host().clone());
        let probed = if level > 0 { rig.probe_again() } else { Ok(()) };
        // Level 3 is a patch of Debian's. Other kernels take it for 2.
        let is_shut = level == 3 && probed.is_err();
        assert_eq!(probed.err(), is_shut.then_some(Unusable::Denied));
        assert_eq!(rig.host().kernel, level < 2);

        rig.count(general(0), BRANCHES);
        let (losses, faults) = rig.losses();
        assert_eq!((losses != 0, faults.denied != 0), (is_shut, is_shut));
        rig.count_in(general(0), BRANCHES, Rings::ALL);
        let (count, faults) = (rig.run(LAP)[0], rig.faults());
        assert_eq!(faults.denied != 0, level >= 2, "level {level}");
        let known = LAP.retires(Branches(All)).unwrap();
        assert_eq!(count > known || is_right(count, known), !is_shut, "{count}");
        set_capable(true);
    }
}

#[test]
#[ignore = "needs a PMU"]
fn throttling_is_declared_and_ends() {
    let (mut rig, id) = (Rig::new(), general(0));
    // Linux keeps the rate as it is while the percentage is 0 or 100.
    let _percent = Setting::change("/proc/sys/kernel/perf_cpu_time_max_percent", 25);
    let rate = Setting::change("/proc/sys/kernel/perf_event_max_sample_rate", 1);
    rig.count(id, BRANCHES);
    rig.set_period(id, 1000);
    rig.guest.start(LAP, CODE[0], DATA[0]);
    assert_eq!(rig.enter(), Exit::Kick);
    assert_eq!(rig.faults().throttled, 1);
    drop(rate);
    rig.source.overflow_at(id, None);
    rig.assert_all_right();
}

#[test]
#[ignore = "needs a PMU and two CPUs"]
fn counts_go_on_when_their_cpu_goes_offline() {
    let (mut rig, id) = (Rig::new(), general(0));
    let pid = rig.guest.tracee.pid();
    rig.fill(2);
    pin(pid, 1);
    rig.assert_all_right();

    // The CPU goes in the middle of a lap.
    let before = rig.source.total(id);
    rig.set_period(id, 50_000);
    rig.guest.start(LAP, CODE[0], DATA[0]);
    assert_eq!(rig.enter(), Exit::Kick);
    rig.source.overflow_at(id, None);
    let offline = Setting::change("/sys/devices/system/cpu/cpu1/online", 0);
    while rig.enter() != Exit::Out {}
    let count = rig.source.total(id) - before;
    assert!(
        is_right(count, LAP.retires(Branches(All)).unwrap()),
        "{count}"
    );

    drop(offline);
    pin(pid, 1);
    rig.assert_all_right();
}
