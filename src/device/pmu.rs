// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One vCPU's PMU: its state, and how its counters follow its control registers.

use super::counters::{Counter, Counters, Setting};
use super::lbr::Stack;
use super::metrics::Metrics;
use super::profile::Profile;
use super::registers::{Control, Controls, global_bit};
use super::source::{Program, Source};
use super::unmeasured::{Unmeasured, UnmeasuredSet};
use super::{amd, intel};
use crate::guest::{Linear, PmuAccess};
use crate::sample::{CounterId, CounterSet, Request};
use crate::spec::ibs::LVT_MASKED;
use crate::spec::identity::Vendor;
use crate::spec::intel::{GLOBAL_COUNTERS_FROZEN, GLOBAL_PERF_METRICS, IA32_DEBUGCTL};
use crate::spec::pebs::DS_PEBS_BUFFER;

/// The guest's access faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GeneralProtection;

/// An interrupt for the local APIC to deliver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pmi {
    /// As the APIC's performance counter entry says.
    Lvtpc {
        /// Whether delivery masks the entry, as on Intel.
        mask: bool,
    },
    /// As this value of IBS's extended LVT entry says, which may be masked.
    Entry(u32),
}

/// What a counter counts, and what the guest wants to know of its overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Overflow {
    pub(crate) program: Program,
    pub(crate) request: Request,
}

/// What became of overflows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    /// Those that gave the guest a record or an interrupt.
    pub(crate) samples: u64,
    /// Periods for which it got a copy of a later record.
    pub(crate) repeated: u64,
    /// Periods for which it got nothing.
    pub(crate) dropped: u64,
}

/// One vCPU's PMU.
#[derive(Debug)]
pub(crate) struct Device {
    pub(super) profile: Profile,
    pub(super) controls: Controls,
    pub(super) counters: Counters,
    /// The bits of the global status that belong to no counter.
    pub(super) flags: u64,
    pub(super) metrics: Metrics,
    pub(super) branches: Stack,
    pub(super) pmi_pending: bool,
    pub(super) ibs_pending: bool,
    /// The hypervisor's bits of DEBUGCTL, as it was last told them.
    forwarded: u64,
    pub(super) tally: Tally,
    pub(super) unmeasured: UnmeasuredSet,
    /// Whether the IBS registers describe an access that nothing measured.
    pub(super) ibs_unmeasured: bool,
}

impl Device {
    /// A PMU as it is after a reset.
    pub(crate) fn new(profile: Profile) -> Self {
        Self {
            profile,
            controls: Controls {
                // Software that knows no global control finds the general counters released.
                global: profile.general_bits(),
                ibs_lvt: LVT_MASKED,
                ..Controls::default()
            },
            counters: Counters::new(),
            flags: 0,
            metrics: Metrics::default(),
            branches: Stack::new(profile.lbr().map_or(1, |format| format.depth().into())),
            pmi_pending: false,
            ibs_pending: false,
            forwarded: 0,
            tally: Tally::default(),
            unmeasured: UnmeasuredSet::default(),
            ibs_unmeasured: false,
        }
    }

    pub(crate) fn reset(&mut self, source: &mut dyn Source) {
        for counter in self.counters.iter_mut() {
            counter.apply(Setting::default(), source);
        }
        *self = Self {
            tally: self.take_tally(),
            forwarded: self.forwarded,
            ..Self::new(self.profile)
        };
    }

    /// Makes the counters follow the control registers.
    pub(super) fn refresh(&mut self, source: &mut dyn Source) {
        self.refresh_counters(CounterId::all().collect(), source);
    }

    /// The same after a write to `control`. Linux writes some of them at every timer tick.
    pub(super) fn refresh_after(&mut self, control: Control, source: &mut dyn Source) {
        let affected = match control {
            Control::Select(number) => CounterId::general(number.into()).into_iter().collect(),
            // A disabled counter catches up when the guest enables it.
            Control::Global | Control::PebsEnable => self.enabled(),
            _ => CounterId::all().collect(),
        };
        self.refresh_counters(affected, source);
    }

    fn refresh_counters(&mut self, counters: CounterSet, source: &mut dyn Source) {
        for id in counters.iter() {
            let mut setting = match self.profile.vendor() {
                Vendor::Intel => intel::setting(&self.profile, &self.controls, id),
                Vendor::Amd => amd::setting(&self.profile, &self.controls, id),
            };
            if let Some(refusal) = setting.refusal {
                self.unmeasured.insert_if(setting.enabled, refusal);
            }
            setting.released &= self.flags & GLOBAL_COUNTERS_FROZEN == 0 || id == CounterId::IBS_OP;
            if Some(id) == self.slots_counter() {
                self.refresh_slots(id, setting, source);
            } else {
                self.counters[id].apply(setting, source);
            }
        }
        self.unmeasured
            .insert_if(self.lacks_call_stacks(), Unmeasured::CallStacks);
    }

    /// The metrics accumulate while their counter runs, and a new program starts new totals.
    fn refresh_slots(&mut self, id: CounterId, setting: Setting, source: &mut dyn Source) {
        let enabled = self.controls.global & GLOBAL_PERF_METRICS != 0;
        if !enabled || setting != *self.counters[id].setting() {
            self.metrics.stop(source);
        }
        self.counters[id].apply(setting, source);
        if enabled && self.counters[id].is_running() {
            self.metrics.start(source);
        }
    }

    /// The counter behind the top-down metrics.
    pub(super) fn slots_counter(&self) -> Option<CounterId> {
        self.profile.fixed(3)
    }

    /// Brings the running counters up to date.
    pub(crate) fn sync(&mut self, source: &mut dyn Source) {
        for counter in self.counters.iter_mut() {
            counter.sync(source);
        }
    }

    /// The counters that have something to count, and are enabled both locally and globally.
    pub(crate) fn running(&self) -> CounterSet {
        self.counters.matching(Counter::is_running)
    }

    /// Whether `counter` is enabled globally, but not locally.
    pub(crate) fn is_left_off(&self, counter: CounterId) -> bool {
        self.controls.global & global_bit(counter) != 0 && !self.counters[counter].setting().enabled
    }

    /// Whether any counter is enabled locally.
    pub(crate) fn in_use(&self) -> bool {
        !self.enabled().is_empty()
    }

    fn enabled(&self) -> CounterSet {
        self.counters.matching(|counter| counter.setting().enabled)
    }

    /// Whether the guest has a DS area, and has not given up its PEBS buffer. With its last event
    /// Linux unmaps the buffer, but leaves IA32_DS_AREA as it is.
    pub(crate) fn has_buffer(&self, memory: &Linear) -> bool {
        let area = self.controls.ds_area;
        let base = || memory.read_words(area.wrapping_add(DS_PEBS_BUFFER));
        area != 0 && !base().is_ok_and(|[base]| memory.read_words::<1>(base).is_err())
    }

    /// The next of the things that the guest has asked for since the last call, and that nothing
    /// measured.
    pub(crate) fn take_unmeasured(&mut self) -> Option<Unmeasured> {
        self.unmeasured.pop()
    }

    /// Whether an interrupt waits for [`take_pmi`](Self::take_pmi).
    pub(crate) fn has_pmi(&self) -> bool {
        self.pmi_pending || self.ibs_pending
    }

    /// The next interrupt to deliver.
    pub(crate) fn take_pmi(&mut self) -> Option<Pmi> {
        if std::mem::take(&mut self.pmi_pending) {
            let mask = self.profile.vendor() == Vendor::Intel;
            return Some(Pmi::Lvtpc { mask });
        }
        std::mem::take(&mut self.ibs_pending).then_some(Pmi::Entry(self.controls.ibs_lvt as u32))
    }

    /// An MSR write to pass on to the hypervisor, because it changed bits that are not the PMU's.
    pub(crate) fn take_forwarded(&mut self) -> Option<(u32, u64)> {
        let bits = self.controls.debug & self.forwarded_bits();
        (std::mem::replace(&mut self.forwarded, bits) != bits).then_some((IA32_DEBUGCTL, bits))
    }

    /// Whether `access` is the PMU's, and no concern of the hypervisor's.
    pub(crate) fn serves_alone(&self, access: PmuAccess) -> bool {
        match access {
            PmuAccess::Rdpmc(_) => true,
            PmuAccess::Wrmsr(IA32_DEBUGCTL, v) if v & self.forwarded_bits() != self.forwarded => {
                false
            }
            PmuAccess::Rdmsr(index) | PmuAccess::Wrmsr(index, _) => self.profile.owns_msr(index),
        }
    }

    fn forwarded_bits(&self) -> u64 {
        match self.profile.vendor() {
            Vendor::Intel => intel::DEBUGCTL_FORWARDED,
            Vendor::Amd => amd::DEBUGCTL_FORWARDED,
        }
    }

    /// What became of the overflows since the last call.
    pub(crate) fn take_tally(&mut self) -> Tally {
        let mut tally = std::mem::take(&mut self.tally);
        for counter in self.counters.iter_mut() {
            tally.dropped = tally.dropped.saturating_add(counter.take_dropped());
        }
        tally
    }
}
