// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! What the host's counters can do for a guest.

use std::collections::HashMap;

use super::correction::Corrections;
use super::fault::PERMISSION_CURE;
use super::machine::Machine;
use super::policy::{EVENTS, EventPolicy};
use crate::device::{Backing, Feature};
use crate::spec::event::EventKind;
use crate::spec::identity::{Identity, Vendor};
use crate::spec::intel::fixed;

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
    pub(super) broken: HashMap<EventKind, &'static str>,
    pub(super) corrections: Corrections,
}

impl HostPmu {
    #[cfg(test)]
    pub(crate) fn flawless(identity: Identity) -> Self {
        let pmus = vec![4; 1 + usize::from(identity.is_hybrid())];
        Self {
            machine: Machine { identity, pmus },
            kernel: true,
            general: 6,
            beside_fixed: 6,
            broken: HashMap::new(),
            corrections: Corrections::default(),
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

    /// Whether the source has to know how often the processor enters the guest.
    pub(crate) fn needs_entries(&self) -> bool {
        self.corrections.raised_by_entries().next().is_some()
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
        if let Some(why) = self.broken.get(kind) {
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
        notes.push("an instruction that KVM emulates, such as CPUID, is not counted".into());
        let raised = self.corrections.raised_by_entries();
        let raised = Vec::from_iter(raised.filter_map(EventKind::name)).join(", ");
        if !raised.is_empty() {
            notes.push(format!("each entry to the guest is taken off its {raised}"));
        }
        if !self.kernel {
            notes.push(format!("only ring 3 is counted: {PERMISSION_CURE}"));
        }
        if !self.machine.shares_codes_with(guest) {
            notes.push("the host's cores are not this model's, so its own events read zero".into());
        }
        notes
    }
}
