// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds out what the host's counters do for a guest, by counting a known one.
//!
//! That an event opens proves nothing. Where the host is itself a guest, its counters may stand
//! still, count the hypervisor below as well, or never interrupt.

use std::collections::HashMap;
use std::io;
use std::marker::PhantomData;
use std::path::Path;

use super::correction::{AFFECTED, Corrections, Excess, per_trap};
use super::counter::{HostCounter, PerfCounter};
use super::encode::HostEvent;
use super::fault::{Fault, MEDIATED_CURE, PERMISSION_CURE};
use super::host::HostPmu;
use super::known::{KnownGuest, Lap, Loop};
use super::machine::Machine;
use super::policy::EVENTS;
use super::pool::SAFE_PERIOD;
use crate::sample::{CounterId, Rings};
use crate::spec::event::{BranchClass, EventKind};

/// The general counters that every efficient core of a hybrid processor has.
const HYBRID_COUNTERS: u8 = 6;
/// The laps in which an event has to interrupt. Each is several periods long.
const INTERRUPT_LAPS: u32 = 16;
/// The traps in a lap that measures their excess.
const TRAPS: u64 = 8;

/// The events with a neutral meaning that are not features.
const FURTHER_EVENTS: [EventKind; 9] = [
    EventKind::Branches(BranchClass::Conditional),
    EventKind::Branches(BranchClass::ConditionalTaken),
    EventKind::Branches(BranchClass::ConditionalNotTaken),
    EventKind::Branches(BranchClass::Taken),
    EventKind::Branches(BranchClass::Calls),
    EventKind::Branches(BranchClass::Returns),
    EventKind::Branches(BranchClass::Far),
    EventKind::Loads,
    EventKind::Stores,
];

/// Why the host's counters are of no use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unusable {
    #[error("this host has no PMU")]
    NoPmu,
    #[error("the host denies perf events: {PERMISSION_CURE}")]
    Denied,
    #[error("the host opens no events that count guests: {MEDIATED_CURE}")]
    Mediated,
    #[error(
        "the PMUs of this hybrid processor cannot be found, so a vCPU would stop counting on an \
         efficient core: let the VMM read /sys/bus/event_source/devices while it probes"
    )]
    Hybrid,
    #[error("cannot count cycles: {0}")]
    Cycles(&'static str),
    #[error("cannot count a known guest: {0}")]
    Failed(String),
}

impl From<io::Error> for Unusable {
    fn from(error: io::Error) -> Self {
        if let Some(libc::ENOENT | libc::ENODEV | libc::ENOSYS) = error.raw_os_error() {
            return Self::NoPmu;
        }
        match Fault::from(error) {
            Fault::Denied => Self::Denied,
            Fault::Mediated => Self::Mediated,
            Fault::Failed(error) => Self::Failed(error.to_string()),
            _ => Self::Cycles(NO_COUNTER),
        }
    }
}

const NO_COUNTER: &str = "other users of the host's PMU leave no counter for it";

/// Counts the known guest.
struct Bench<'a, C> {
    machine: &'a Machine,
    guest: &'a mut dyn KnownGuest,
    laps: u64,
    counter: PhantomData<C>,
}

impl<C: HostCounter> Bench<'_, C> {
    fn event(&self, kind: EventKind, rings: Rings) -> Option<HostEvent> {
        Some(HostEvent {
            kind,
            selector: self.machine.encode(kind, true)?,
            rings,
            metrics: u8::from(kind == EventKind::Slots) * self.machine.generation().metrics,
        })
    }

    fn start(&self, event: &HostEvent) -> io::Result<C> {
        let mut counter = C::open(self.machine, event, self.guest.thread())?;
        counter.set_enabled(true)?;
        Ok(counter)
    }

    fn try_start(&self, kind: EventKind, rings: Rings) -> Option<C> {
        self.start(&self.event(kind, rings)?).ok()
    }

    fn run(&mut self, lap: Lap) -> Result<Option<u64>, Unusable> {
        self.laps += 1;
        let seed = self.laps;
        (self.guest.run(Lap { seed, ..lap })).map_err(|error| Unusable::Failed(error.to_string()))
    }

    /// Why `kind` does not work, if it does not.
    fn fault(&mut self, kind: EventKind) -> Result<Option<&'static str>, Unusable> {
        let Some(event) = self.event(kind, Rings::USER) else {
            return Ok(Some("the host's processor has no such event"));
        };
        let Ok(mut counter) = self.start(&event) else {
            return Ok(Some("the host's kernel does not accept the event"));
        };
        let (lap, plausible) = Lap::proving(kind);
        self.run(lap)?;
        let (Some(count), Some(again)) = (counter.read(), counter.read()) else {
            return Ok(Some(NO_COUNTER));
        };
        // The first four metrics share out all the slots.
        let unshared =
            kind == EventKind::Slots && count.metrics[..4].iter().sum::<u64>() <= count.slots / 2;
        // A group has no period, and no loop has a far branch.
        let can_overflow = event.metrics == 0 && *plausible.start() != 0;
        Ok(if count.slots != again.slots {
            Some("the host's counter does not tell the guest from the VMM")
        } else if count.slots < *plausible.start() || unshared {
            Some("the host's counter missed the work of a known guest")
        } else if count.slots > *plausible.end() {
            Some("the host's counter saw more than the work of a known guest")
        } else if can_overflow && !self.interrupts(&mut counter, lap, count.slots)? {
            Some("the host's counter does not interrupt when it overflows")
        } else {
            None
        })
    }

    /// Whether `counter`, which advances by `events` in `lap`, interrupts.
    fn interrupts(&mut self, counter: &mut C, lap: Lap, events: u64) -> Result<bool, Unusable> {
        if counter.set_period(SAFE_PERIOD.max(events / 2)).is_ok() {
            for _ in 0..INTERRUPT_LAPS {
                self.run(lap)?;
                // Without a log there is nothing to hold against it.
                if counter.take_log().is_none_or(|log| log.overflows != 0) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// The general counters that count, while `others` are counted too.
    fn room_beside(&mut self, others: &[EventKind], kind: EventKind) -> Result<u8, Unusable> {
        let start = |kind: &EventKind| self.try_start(*kind, Rings::USER);
        let _held = Vec::from_iter(others.iter().map(start));
        let mut counters = Vec::from_iter((0..CounterId::MAX_GENERAL).map_while(|_| start(&kind)));
        let (lap, plausible) = Lap::proving(kind);
        self.run(lap)?;
        // Linux hands out the lowest counter first, so none beyond a dead one can be relied on.
        let counts = counters.iter_mut().map_while(C::read);
        Ok(counts.take_while(|c| plausible.contains(&c.slots)).count() as u8)
    }

    /// The events of `kind` in a lap of traps that did not retire in it, and its entries.
    fn surplus(&mut self, of: Loop, kind: EventKind, rings: Rings) -> Result<[u64; 2], Unusable> {
        let Some(mut counter) = self.try_start(kind, rings) else {
            return Ok([0; 2]);
        };
        let lap = Lap::new(of, TRAPS);
        let entries = self.run(lap)?.unwrap_or(0);
        let retired = lap.retires(kind).filter(|_| rings.user).unwrap_or(0);
        let count = counter.read().map_or(0, |count| count.slots);
        Ok([count.saturating_sub(retired), entries])
    }

    fn excess(&mut self, kind: EventKind, rings: Rings) -> Result<Excess, Unusable> {
        // KVM does not say in which ring it has entered the guest, so ring 3's own count keeps
        // whatever the entries add to it.
        let mut entry = 0;
        if rings.kernel {
            let [surplus, entries] = self.surplus(Loop::Cpuid, kind, rings)?;
            entry = per_trap(surplus, entries);
        }
        let [surplus, entries] = self.surplus(Loop::Rdpmc, kind, rings)?;
        let rdpmc = per_trap(surplus.saturating_sub(entry * entries), TRAPS);
        Ok(Excess { entry, rdpmc })
    }
}

impl HostPmu {
    /// Probes the counters of this machine.
    pub(crate) fn probe(guest: &mut dyn KnownGuest) -> Result<Self, Unusable> {
        let sys = Path::new("/sys");
        let machine = Machine::find(sys).filter(|_| !Machine::lacks_pmu(sys));
        let machine = machine.ok_or(Unusable::NoPmu)?;
        if Machine::hides_cores(sys, crate::sys::is_hybrid()) {
            return Err(Unusable::Hybrid);
        }
        Self::probe_with::<PerfCounter>(machine, guest)
    }

    pub(super) fn probe_with<C: HostCounter>(
        machine: Machine,
        guest: &mut dyn KnownGuest,
    ) -> Result<Self, Unusable> {
        use EventKind::{Branches, Cycles, Instructions, RefCycles};
        let mut bench = Bench::<C> {
            machine: &machine,
            guest,
            laps: 0,
            counter: PhantomData,
        };
        // It stays open, as Linux is slow to open the first event and to close the last.
        let cycles = bench.event(Cycles, Rings::USER).ok_or(Unusable::NoPmu)?;
        let _first = C::open(&machine, &cycles, bench.guest.thread())?;
        let mut broken = HashMap::new();
        for kind in EVENTS.iter().map(|event| event.1).chain(FURTHER_EVENTS) {
            broken.extend(bench.fault(kind)?.map(|why| (kind, why)));
            if let Some(why) = broken.get(&Cycles) {
                return Err(Unusable::Cycles(why));
            }
        }
        let works = |kind: &EventKind| !broken.contains_key(kind);

        // Cycles may take a fixed counter, but they are all that is sure to work.
        let filler = Some(Branches(BranchClass::All)).filter(works);
        let beside_fixed =
            bench.room_beside(&[Instructions, Cycles, RefCycles], filler.unwrap_or(Cycles))?;
        let general = filler.map_or(Ok(beside_fixed), |kind| bench.room_beside(&[], kind))?;
        // The probe sees only the kind of core that it happens to run on.
        let unseen = u8::from(machine.is_hybrid()) * general.saturating_sub(HYBRID_COUNTERS);

        let kernel = bench.try_start(Cycles, Rings::ALL).is_some();
        let mut corrections = Corrections::default();
        for kind in AFFECTED.into_iter().filter(works) {
            for (kernel, user) in [(false, true), (true, false), (true, true)] {
                let rings = Rings { kernel, user };
                corrections
                    .0
                    .push((kind, rings, bench.excess(kind, rings)?));
            }
        }
        Ok(Self {
            kernel,
            general: general - unseen,
            beside_fixed: beside_fixed.saturating_sub(unseen),
            broken,
            corrections,
            machine,
        })
    }
}
