// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds out what the host's counters do for a guest, by counting a known one.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use super::counter::{HostCounter, PerfCounter, Thread};
use super::encode::HostEvent;
use super::fault::{Fault, MEDIATED_CURE, PERMISSION_CURE};
use super::machine::Machine;
use super::policy::{EVENTS, EventPolicy};
use crate::device::{Backing, Feature, Topdown};
use crate::sample::{CounterId, Rings};
use crate::spec::event::{BranchClass, EventKind};
use crate::spec::identity::{Identity, Vendor};
use crate::spec::intel::fixed;

/// The turns of the known guest's loop, which is one branch and one other instruction in ring 3.
pub(crate) const LAP: u32 = 10_000;

/// The general counters that every efficient core of a hybrid processor has.
const HYBRID_COUNTERS: u8 = 6;

/// Why the host's counters are of no use.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unusable {
    #[error("this host has no PMU")]
    NoPmu,
    #[error("the host denies perf events: {PERMISSION_CURE}")]
    Denied,
    #[error("the host opens no events that count guests: {MEDIATED_CURE}")]
    Mediated,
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

/// What the host's counters were seen to do.
#[derive(Clone, Debug)]
pub(crate) struct HostPmu {
    pub(crate) machine: Machine,
    /// Whether the guest's kernel may be counted.
    pub(super) kernel: bool,
    /// The events that fit on the general counters alone.
    pub(super) general: u8,
    /// The same, while the events of Intel's fixed counters are counted too.
    pub(super) beside_fixed: u8,
    /// The events that do not work, and why.
    pub(super) broken: BTreeMap<Feature, &'static str>,
}

/// Opens events on the calling thread.
struct Bench<'a>(&'a Machine);

impl Bench<'_> {
    fn event(&self, kind: EventKind, rings: Rings) -> Option<HostEvent> {
        Some(HostEvent {
            selector: self.0.encode(kind, true)?,
            rings,
            metrics: u8::from(kind == EventKind::Slots) * self.0.generation().metrics,
        })
    }

    fn start(&self, event: &HostEvent) -> io::Result<PerfCounter> {
        let mut counter = PerfCounter::open(self.0, event, Thread::current(None))?;
        counter.set_enabled(true)?;
        Ok(counter)
    }

    /// Starts `kind`, if it gets a counter.
    fn hold(&self, kind: EventKind) -> Option<PerfCounter> {
        let mut counter = self.start(&self.event(kind, Rings::USER)?).ok()?;
        counter.read().map(|_| counter)
    }

    /// Counts one lap. Returns why `kind` does not work, if it does not.
    fn fault(
        &self,
        kind: EventKind,
        lap: &mut dyn FnMut() -> io::Result<()>,
    ) -> Result<Option<&'static str>, Unusable> {
        let Some(event) = self.event(kind, Rings::USER) else {
            return Ok(Some("the host's processor has no such event"));
        };
        let Ok(mut counter) = self.start(&event) else {
            return Ok(Some("the host's kernel does not accept the event"));
        };
        lap().map_err(|error| Unusable::Failed(error.to_string()))?;
        Ok(match (counter.read(), counter.read()) {
            (Some(first), Some(second)) if first.slots != second.slots => {
                Some("the host's counter does not tell the guest from the VMM")
            }
            (Some(count), Some(_)) => (!is_plausible(kind, &count))
                .then_some("the host's counter missed the work of a known guest"),
            _ => Some(NO_COUNTER),
        })
    }

    /// The general counters that are left while `others` are counted.
    fn room_beside(&self, others: &[EventKind]) -> u8 {
        let _held: Vec<_> = others.iter().map(|kind| self.hold(*kind)).collect();
        let branches = |_| self.hold(EventKind::Branches(BranchClass::All));
        Vec::from_iter((0..CounterId::MAX_GENERAL).map_while(branches)).len() as u8
    }
}

fn is_plausible(kind: EventKind, count: &Topdown) -> bool {
    match kind {
        EventKind::Instructions => count.slots >= LAP.into(),
        EventKind::Branches(_) => count.slots >= u64::from(LAP / 2),
        EventKind::Cycles | EventKind::RefCycles => count.slots != 0,
        // The first four metrics share out all the slots.
        EventKind::Slots => count.metrics[..4].iter().sum::<u64>() > count.slots / 2,
        // A small loop need cause none of these.
        _ => true,
    }
}

impl HostPmu {
    /// `lap` runs the known guest once, on the calling thread.
    pub(crate) fn probe(lap: &mut dyn FnMut() -> io::Result<()>) -> Result<Self, Unusable> {
        use EventKind::{Cycles, Instructions, RefCycles};
        let sys = Path::new("/sys");
        let machine = Machine::find(sys).filter(|_| !Machine::lacks_pmu(sys));
        let machine = machine.ok_or(Unusable::NoPmu)?;
        let bench = Bench(&machine);
        let cycles = |rings| bench.event(Cycles, rings).ok_or(Unusable::NoPmu);
        bench.start(&cycles(Rings::USER)?)?;
        let mut broken = BTreeMap::new();
        for (feature, kind) in EVENTS {
            broken.extend(bench.fault(kind, lap)?.map(|why| (feature, why)));
            if let Some(why) = broken.get(&Feature::Cycles) {
                return Err(Unusable::Cycles(why));
            }
        }
        // The probe sees only the kind of core that it happens to run on.
        let general = bench.room_beside(&[]);
        let unseen = u8::from(machine.is_hybrid()) * general.saturating_sub(HYBRID_COUNTERS);
        let beside_fixed = bench.room_beside(&[Instructions, Cycles, RefCycles]);
        Ok(Self {
            kernel: bench.start(&cycles(Rings::ALL)?).is_ok(),
            general: general - unseen,
            beside_fixed: beside_fixed.saturating_sub(unseen),
            broken,
            machine,
        })
    }

    #[cfg(test)]
    pub(crate) fn flawless(identity: Identity) -> Self {
        let pmus = vec![4; 1 + usize::from(identity.is_hybrid())];
        Self {
            machine: Machine { identity, pmus },
            kernel: true,
            general: 6,
            beside_fixed: 6,
            broken: BTreeMap::new(),
        }
    }

    /// The counters that the guest's events can have, laid out as in IA32_PERF_GLOBAL_CTRL.
    pub(super) fn available(&self) -> u64 {
        let general = (1 << self.general) - 1;
        if self.machine.identity.vendor != Vendor::Intel {
            return general;
        }
        // What holds a fixed counter for long is the NMI watchdog, which counts cycles.
        let cycles = u64::from(self.beside_fixed >= self.general) * fixed(1);
        general | fixed(0) | cycles | fixed(2) | fixed(3)
    }

    /// Why `guest` cannot have `feature`, if that is an event and it cannot.
    pub(crate) fn why_not(
        &self,
        feature: Feature,
        guest: Identity,
        policy: &EventPolicy,
    ) -> Option<&'static str> {
        let (_, kind) = EVENTS.iter().find(|event| event.0 == feature)?;
        let shallow = self.machine.generation().metrics < guest.generation().metrics;
        if let Some(why) = self.broken.get(&feature) {
            Some(why)
        } else if feature == Feature::Topdown && shallow {
            Some("the host's processor has fewer top-down metrics than this model")
        } else {
            (!policy.allows_kind(*kind)).then_some("the event policy leaves it out")
        }
    }

    /// What the counters and the tracer back for `guest`.
    pub(crate) fn backing(&self, guest: Identity, policy: &EventPolicy) -> Backing {
        let works = |feature: &Feature| self.why_not(*feature, guest, policy).is_none();
        let events = EVENTS.iter().map(|event| event.0).filter(works);
        Backing {
            features: events.chain([Feature::Precise, Feature::Lbr]).collect(),
            general_counters: match guest.vendor {
                Vendor::Intel => self.beside_fixed,
                Vendor::Amd => self.general,
            },
        }
    }

    /// What a reader of `guest`'s numbers has to know.
    pub(crate) fn notes(&self, guest: Identity, policy: &EventPolicy) -> Vec<String> {
        let mut notes = vec![
            format!("an event outside the policy `{policy}` reads zero"),
            "precise memory events are paced by all loads or stores, or else by cycles".into(),
        ];
        if !self.kernel {
            notes.push(format!("only ring 3 is counted: {PERMISSION_CURE}"));
        }
        if !self.machine.shares_codes_with(guest) {
            notes.push("the host's cores are not this model's, so its own events read zero".into());
        }
        notes
    }
}
