// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the probe makes of counters with faults that no guest of ours has.

use std::cell::{Cell, RefCell};

use super::*;
use crate::counting::hardware::correction::Excess;
use crate::device::Feature;
use crate::spec::event::BranchClass::{All, Conditional, Far};
use crate::spec::event::EventKind::{Branches, CacheMisses, Cycles, Instructions};
use crate::sys::Log;

thread_local! {
    /// Each event that was opened, and its count while it is enabled.
    static EVENTS: RefCell<Vec<(HostEvent, Option<u64>)>> = const { RefCell::new(Vec::new()) };
    /// The kind of event that never interrupts.
    static MUTE: Cell<Option<EventKind>> = const { Cell::new(None) };
}

/// A place in [`EVENTS`].
struct Fake(usize);

impl HostCounter for Fake {
    fn open(_: &Machine, event: &HostEvent, _: Thread) -> io::Result<Self> {
        EVENTS.with_borrow_mut(|events| events.push((*event, None)));
        Ok(Self(EVENTS.with_borrow(Vec::len) - 1))
    }

    fn set_enabled(&mut self, enabled: bool) -> io::Result<()> {
        EVENTS.with_borrow_mut(|events| events[self.0].1 = enabled.then_some(0));
        Ok(())
    }

    fn set_period(&mut self, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn read(&mut self) -> Option<Topdown> {
        let (slots, metrics) = (EVENTS.with_borrow(|events| events[self.0].1)?, [0; 8]);
        Some(Topdown { slots, metrics })
    }

    fn has_overflowed(&self) -> bool {
        false
    }

    fn take_log(&mut self) -> Option<Log> {
        let kind = EVENTS.with_borrow(|events| events[self.0].0.kind);
        let (overflows, throttles) = ((MUTE.get() != Some(kind)).into(), 0);
        Some(Log {
            overflows,
            throttles,
        })
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        self.set_enabled(false).unwrap();
    }
}

/// Takes the number of a counter, its event, the lap and the true count, and gives the host's.
struct Guest<F>(F);

impl<F: Fn(usize, &HostEvent, Lap, u64) -> u64> KnownGuest for Guest<F> {
    fn run(&mut self, lap: Lap) -> io::Result<Option<u64>> {
        EVENTS.with_borrow_mut(|events| {
            let counting = events.iter_mut().filter_map(|e| Some((e.0, e.1.as_mut()?)));
            for (number, (event, count)) in counting.enumerate() {
                let known = lap.retires(event.kind).unwrap_or(lap.rounds);
                *count += self.0(number, &event, lap, known * u64::from(event.rings.user));
            }
        });
        Ok(Some(entries(lap)))
    }
}

/// KVM intercepts an RDPMC, and then our breakpoint.
fn entries(lap: Lap) -> u64 {
    1 + match lap.of {
        Loop::Plain | Loop::Mishaps => 0,
        Loop::Cpuid => lap.rounds,
        Loop::Rdpmc => 2 * lap.rounds,
    }
}

fn probe(count: impl Fn(usize, &HostEvent, Lap, u64) -> u64) -> Result<HostPmu, Unusable> {
    HostPmu::probe_with::<Fake>(machine(Model::Zen4.identity()), &mut Guest(count))
}

fn why_not(host: &HostPmu, feature: Feature) -> &'static str {
    let why = host.why_not(feature, Model::Zen4.identity(), &EventPolicy::default());
    why.unwrap_or("it works")
}

#[test]
fn an_event_is_offered_only_after_a_plausible_count() {
    let host = probe(|_, event, _, known| match event.kind {
        CacheMisses => 0,
        Instructions => 3 * known,
        Branches(Conditional) => known * 2 / 3,
        _ => known,
    });
    let host = host.unwrap();
    assert!(why_not(&host, Feature::CacheMisses).contains("missed the work"));
    assert!(why_not(&host, Feature::Instructions).contains("saw more"));
    assert!(host.broken[&Branches(Conditional)].contains("missed the work"));
    for feature in [
        Feature::Branches,
        Feature::BranchMisses,
        Feature::CacheReferences,
    ] {
        assert_eq!(why_not(&host, feature), "it works");
    }
}

#[test]
fn an_event_is_offered_only_after_an_interrupt() {
    MUTE.set(Some(Instructions));
    let host = probe(|_, _, _, known| known).unwrap();
    assert!(why_not(&host, Feature::Instructions).contains("does not interrupt"));
    MUTE.set(Some(Cycles));
    let refusal = probe(|_, _, _, known| known).unwrap_err();
    assert!(
        refusal.to_string().contains("does not interrupt"),
        "{refusal}"
    );
}

#[test]
fn a_counter_that_stands_still_is_not_offered() {
    let host = probe(|number, _, _, known| known * u64::from(number != 5)).unwrap();
    assert_eq!((host.general, host.beside_fixed), (5, 2));
}

#[test]
fn the_excess_of_entries_and_of_traps_is_measured_for_each_ring() {
    // VMRUN is an instruction and a branch of ring 0, and the #GP a far branch of ring 3.
    let host = probe(|_, event, lap, known| {
        let vmruns = matches!(event.kind, Instructions | Branches(All)) && event.rings.kernel;
        let faults = matches!(event.kind, Branches(All | Far)) && event.rings.user;
        known
            + entries(lap) * u64::from(vmruns)
            + lap.rounds * u64::from(faults && lap.of == Loop::Rdpmc)
    });
    let host = host.unwrap();
    for (kind, rings, excess) in &host.corrections.0 {
        let entry = (matches!(kind, Instructions | Branches(All)) && rings.kernel).into();
        let rdpmc = (matches!(kind, Branches(All | Far)) && rings.user).into();
        assert_eq!(*excess, Excess { entry, rdpmc }, "{kind:?} in {rings:?}");
    }
    assert!(host.needs_entries());
    assert!(!probe(|_, _, _, known| known).unwrap().needs_entries());
}
