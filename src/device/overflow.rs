// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serving overflows: records, reloads and interrupts.

use super::counters::MODULUS;
use super::pebs::{Appended, Contents, DebugStore};
use super::registers::flag;
use super::{Device, Overflow, Source};
use crate::guest::Vcpu;
use crate::sample::{CounterId, CounterSet, Request, Sample};
use crate::spec::event::{Event, EventKind};
use crate::spec::intel::{
    DEBUGCTL_FREEZE_LBRS_ON_PMI, DEBUGCTL_FREEZE_PERFMON_ON_PMI, GLOBAL_COUNTERS_FROZEN,
    GLOBAL_LBR_FROZEN, GLOBAL_PEBS_THRESHOLD,
};
use crate::spec::pebs::{DATA_CFG_LBR, DATA_CFG_MEMORY, DATA_CFG_REGISTERS, DATA_CFG_XMM};

/// Whether `sample` passes the latency threshold of `event`, which only a measured latency can
/// fail.
fn qualifies(event: &Event, sample: &Sample) -> bool {
    let latency = sample.memory.and_then(|access| access.cache_latency);
    match (event.kind, event.selector.extra, latency) {
        (EventKind::LoadLatency, Some(threshold), Some(latency)) => u64::from(latency) >= threshold,
        _ => true,
    }
}

impl Device {
    /// The running counters whose overflow awaits [`overflow`](Self::overflow).
    pub(crate) fn due(&self) -> CounterSet {
        self.counters
            .matching(|counter| counter.is_running() && counter.progress().due.is_some())
    }

    /// What `counter` counts, and what the guest wants to know when it overflows.
    pub(crate) fn describe(&self, counter: CounterId) -> Option<Overflow> {
        let setting = self.counters[counter].setting();
        let program = setting.program()?;
        let groups = flag(program.precise, self.groups(CounterSet::of(counter)));
        // A record without groups leaves the branches to be read from the registers.
        let shows_branches = match (program.precise, setting.adaptive) {
            (true, true) => groups & DATA_CFG_LBR != 0,
            (true, false) => counter != CounterId::IBS_OP,
            (false, _) => setting.interrupts,
        };
        let request = Request {
            precise: program.precise,
            memory: groups & DATA_CFG_MEMORY != 0,
            registers: groups & DATA_CFG_REGISTERS != 0,
            xmm: groups & DATA_CFG_XMM != 0,
            branches: self.branch_filter().filter(|_| shows_branches),
        };
        Some(Overflow { program, request })
    }

    /// What a record holds beyond its address, for `counters`, as in MSR_PEBS_DATA_CFG.
    fn groups(&self, counters: CounterSet) -> u64 {
        let adaptive = |id| self.counters[id].setting().adaptive;
        match self.profile.pebs() {
            Some(pebs) if pebs.format.is_adaptive() => {
                flag(counters.iter().any(adaptive), self.controls.pebs_data_cfg)
            }
            Some(_) => DATA_CFG_MEMORY | DATA_CFG_REGISTERS,
            // IBS.
            None => DATA_CFG_MEMORY,
        }
    }

    /// Serves those of `counters` that are due, whether they still run or not.
    ///
    /// The precise ones share one record of `sample`. Without a sample they lose that record, and
    /// go on sampling.
    pub(crate) fn overflow(
        &mut self,
        counters: CounterSet,
        sample: Option<&Sample>,
        vcpu: &dyn Vcpu,
        source: &mut dyn Source,
    ) {
        let (mut precise, mut plain) = (CounterSet::default(), CounterSet::default());
        for id in counters.iter() {
            self.counters[id].sync(source);
            match self.counters[id].progress().due {
                Some(due) if due.precise => precise.insert(id),
                Some(_) => plain.insert(id),
                None => {}
            }
        }
        if precise.is_empty() && plain.is_empty() {
            return;
        }
        if let Some(stack) = sample.and_then(|sample| sample.branches.as_ref()) {
            self.replace_branches(stack);
        }
        for id in plain.iter() {
            self.counters[id].announce(source);
            self.tally_sample(true);
        }
        if let Some(format) = self.profile.ibs().filter(|_| !precise.is_empty()) {
            self.serve_ibs(format, sample, source);
        }
        let threshold = !precise.is_empty() && self.serve_pebs(precise, sample, vcpu, source);
        if threshold || !plain.is_empty() {
            self.raise_pmi(flag(threshold, GLOBAL_PEBS_THRESHOLD), source);
        }
    }

    /// Returns whether the buffer has reached its threshold.
    fn serve_pebs(
        &mut self,
        counters: CounterSet,
        sample: Option<&Sample>,
        vcpu: &dyn Vcpu,
        source: &mut dyn Source,
    ) -> bool {
        let Some(pebs) = self.profile.pebs() else {
            return false;
        };
        let store = DebugStore {
            memory: vcpu.linear(),
            address: self.controls.ds_area,
        };
        let event = |id| self.counters[id].setting().event;
        let applicable: CounterSet = counters
            .iter()
            .filter(|&id| {
                event(id)
                    .zip(sample)
                    .is_some_and(|(event, sample)| qualifies(&event, sample))
            })
            .collect();
        let appended = sample
            .filter(|_| !applicable.is_empty())
            .and_then(|sample| {
                let contents = Contents {
                    pebs,
                    groups: self.groups(applicable),
                    counters: applicable,
                    samples_stores: applicable
                        .iter()
                        .filter_map(event)
                        .any(|event| event.kind == EventKind::StoreSampling),
                    sample,
                    tsc: sample.tsc.or_else(|| vcpu.tsc()),
                    branches: &self.branches,
                };
                store.append(&contents.encode()).ok()
            });
        let Appended { written, interrupt } = appended.unwrap_or_default();
        for id in counters.iter() {
            let written = written && applicable.contains(id);
            // With a reset value of zero the guest restarts the counter when it finds the record.
            match store.reset_value(pebs.format, id) {
                Some(reset) if written || reset % MODULUS != 0 => {
                    self.counters[id].reload(reset, source);
                }
                _ => self.counters[id].retry(source),
            }
            self.tally_sample(written);
        }
        interrupt
    }

    pub(super) fn tally_sample(&mut self, served: bool) {
        self.tally.samples += u64::from(served);
        self.tally.dropped += u64::from(!served);
    }

    fn raise_pmi(&mut self, cause: u64, source: &mut dyn Source) {
        let asks = |bit| self.controls.debug & bit != 0;
        let frozen = flag(asks(DEBUGCTL_FREEZE_LBRS_ON_PMI), GLOBAL_LBR_FROZEN)
            | flag(asks(DEBUGCTL_FREEZE_PERFMON_ON_PMI), GLOBAL_COUNTERS_FROZEN);
        self.set_flags(self.flags | cause | frozen & self.status_flags(), source);
        self.pmi_pending = true;
    }
}
