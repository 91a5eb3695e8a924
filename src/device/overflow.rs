// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serving overflows: records, reloads and interrupts.

use super::backlog::Backlog;
use super::counters::MODULUS;
use super::pebs::{Appended, Contents, DebugStore};
use super::pmu::{Device, Overflow};
use super::registers::flag;
use super::source::Source;
use super::unmeasured::Unmeasured;
use crate::guest::Vcpu;
use crate::sample::{CounterId, CounterSet, Request, Sample};
use crate::spec::event::{Event, EventKind};
use crate::spec::intel::{
    DEBUGCTL_FREEZE_LBRS_ON_PMI, DEBUGCTL_FREEZE_PERFMON_ON_PMI, GLOBAL_COUNTERS_FROZEN,
    GLOBAL_LBR_FROZEN, GLOBAL_PEBS_THRESHOLD,
};
use crate::spec::pebs::{
    DATA_CFG_LBR, DATA_CFG_MEMORY, DATA_CFG_REGISTERS, DATA_CFG_XMM, MemoryFormat,
};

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
            .matching(|counter| counter.is_running() && counter.is_due())
    }

    /// The periods of `counter` since its last sample, as of the last [`sync`](Self::sync).
    pub(crate) fn backlog(&self, counter: CounterId) -> &Backlog {
        self.counters[counter].backlog()
    }

    /// Makes `counter` due only once in `stride` periods, or else in each.
    pub(crate) fn set_stride(
        &mut self,
        counter: CounterId,
        stride: Option<f64>,
        source: &mut dyn Source,
    ) {
        self.counters[counter].set_stride(stride, source);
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
                None => continue,
            }
            self.note_unmeasured(id, sample);
        }
        if precise.is_empty() && plain.is_empty() {
            return;
        }
        if let Some(stack) = sample.and_then(|sample| sample.branches.as_ref()) {
            self.replace_branches(stack);
        }
        for id in plain.iter() {
            self.counters[id].announce(source);
            self.tally.samples += 1;
        }
        if let Some(format) = self.profile.ibs().filter(|_| !precise.is_empty()) {
            self.serve_ibs(format, sample, source);
        }
        let threshold = !precise.is_empty() && self.serve_pebs(precise, sample, vcpu, source);
        if threshold || !plain.is_empty() {
            self.raise_pmi(flag(threshold, GLOBAL_PEBS_THRESHOLD), source);
        }
    }

    /// Notes the fields that the guest will show for `counter`, and that `sample` lacks.
    fn note_unmeasured(&mut self, counter: CounterId, sample: Option<&Sample>) {
        let Some(Overflow { program, request }) = self.describe(counter) else {
            return;
        };
        let stack = sample.and_then(|sample| sample.branches.as_ref());
        let predicted = stack.is_some_and(|stack| {
            (stack.youngest_first().iter()).all(|branch| branch.mispredicted.is_some())
        });
        let shows_flags = request.branches.is_some_and(|filter| !filter.call_stack);
        let notes = &mut self.unmeasured;
        notes.insert_if(shows_flags && !predicted, Unmeasured::Mispredictions);

        let (Some(sample), Some(pebs)) = (sample, self.profile.pebs()) else {
            return;
        };
        let (kind, access) = (program.event.kind, sample.memory.unwrap_or_default());
        // For any other event Linux shows the data source as N/A.
        let shows_level = match kind {
            EventKind::LoadLatency | EventKind::StoreSampling => true,
            EventKind::Stores => pebs.memory != MemoryFormat::Crestmont,
            _ => false,
        };
        let no_address = kind.is_access() && access.address.is_none();
        let no_level = shows_level && access.level.is_none();
        notes.insert_if(request.memory && no_address, Unmeasured::DataAddress);
        notes.insert_if(request.memory && no_level, Unmeasured::Levels);
        notes.insert_if(
            request.registers && sample.registers.is_none(),
            Unmeasured::Registers,
        );
        notes.insert_if(request.xmm && sample.xmm.is_none(), Unmeasured::Xmm);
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
        let sample = sample.filter(|_| !applicable.is_empty());
        let tsc = sample.and_then(|sample| sample.tsc.or_else(|| vcpu.tsc()));
        let appended = sample.and_then(|sample| {
            let contents = Contents {
                pebs,
                groups: self.groups(applicable),
                counters: applicable,
                samples_stores: applicable
                    .iter()
                    .filter_map(event)
                    .any(|event| event.kind == EventKind::StoreSampling),
                sample,
                tsc,
                branches: &self.branches,
            };
            let owed = applicable.iter().filter(|_| sample.repeatable).map(|id| {
                let reset = store.reset_value(pebs.format, id).unwrap_or(0);
                self.counters[id].records_owed(reset)
            });
            store
                .append(&contents.encode(), owed.min().unwrap_or(1))
                .ok()
        });
        let Appended {
            written,
            capacity,
            interrupt,
        } = appended.unwrap_or_default();
        self.unmeasured
            .insert_if(written != 0 && tsc.is_none(), Unmeasured::Time);
        for id in counters.iter() {
            self.counters[id].set_capacity(capacity);
            let records = flag(applicable.contains(id), written);
            // With a reset value of zero the guest restarts the counter when it finds the record.
            match store.reset_value(pebs.format, id) {
                Some(reset) if records != 0 || reset % MODULUS != 0 => {
                    self.counters[id].reload(reset, records, source);
                }
                _ => self.counters[id].retry(source),
            }
            self.tally.samples += records.min(1);
            self.tally.repeated += records.saturating_sub(1);
        }
        interrupt
    }

    fn raise_pmi(&mut self, cause: u64, source: &mut dyn Source) {
        let asks = |bit| self.controls.debug & bit != 0;
        let frozen = flag(asks(DEBUGCTL_FREEZE_LBRS_ON_PMI), GLOBAL_LBR_FROZEN)
            | flag(asks(DEBUGCTL_FREEZE_PERFMON_ON_PMI), GLOBAL_COUNTERS_FROZEN);
        self.set_flags(self.flags | cause | frozen & self.status_flags(), source);
        self.pmi_pending = true;
    }
}
