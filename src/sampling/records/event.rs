// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! One sampling event of the host's, and its ring.

use std::io;

use perf_event_open_sys::bindings::*;

use super::ibs::{self, Errata};
use super::samplers::{EventSpec, HostSampler, HostSamplers};
use crate::sample::Sample;
use crate::sampling::perf::record::{GENERAL_REGISTERS, HostSample, Layout, ring_of};
use crate::stats::Stats;
use crate::sys::Kick;
use crate::sys::{PerfEvent, RingBuffer};

impl EventSpec {
    /// No physical address is asked for, and nothing of ring 0 where that can be left out.
    pub(super) fn attr(&self) -> perf_event_attr {
        let mut attr = perf_event_attr {
            type_: self.pmu,
            config: self.config,
            ..perf_event_attr::default()
        };
        attr.sample_period = self.period;
        attr.config1 = self.threshold;
        // This also keeps PEBS from gathering records before it interrupts.
        attr.wakeup_events = 1;
        attr.set_disabled(self.leader.is_none().into());
        // IBS refuses every exclusion.
        attr.set_exclude_kernel((self.sampler != HostSampler::Ibs).into());
        let mut fields = PERF_SAMPLE_IP;
        match self.sampler {
            HostSampler::Ibs => fields |= PERF_SAMPLE_RAW,
            HostSampler::Lbr => attr.set_exclude_host(1),
            // Never with `exclude_host`: some kernels then let PEBS write into the guest.
            HostSampler::Pebs => {
                attr.set_precise_ip(2);
                fields |= PERF_SAMPLE_ADDR | PERF_SAMPLE_DATA_SRC | PERF_SAMPLE_WEIGHT_STRUCT;
                fields |= PERF_SAMPLE_REGS_INTR;
                attr.sample_regs_intr = match self.registers {
                    true => GENERAL_REGISTERS,
                    false => 1 << PERF_REG_X86_IP,
                };
            }
        }
        if self.branches {
            fields |= PERF_SAMPLE_BRANCH_STACK;
            attr.branch_sample_type = (PERF_SAMPLE_BRANCH_ANY | PERF_SAMPLE_BRANCH_USER).into();
        }
        attr.sample_type = fields.into();
        attr
    }

    fn leader_attr(&self) -> Option<perf_event_attr> {
        let mut attr = perf_event_attr {
            type_: PERF_TYPE_RAW,
            config: self.leader?,
            ..perf_event_attr::default()
        };
        attr.set_disabled(1);
        attr.set_exclude_kernel(1);
        Some(attr)
    }
}

/// The instruction that `host` describes, if the host takes it for a guest's.
///
/// A guest's sample states where the interrupt landed, so the precise address is elsewhere.
pub(super) fn interpret(sampler: HostSampler, host: HostSample, errata: Errata) -> Option<Sample> {
    match sampler {
        _ if !host.in_guest => None,
        HostSampler::Ibs => ibs::decode(host.raw, errata),
        HostSampler::Pebs => {
            let ip = host.register_ip.filter(|_| host.sample.exact)?;
            Some(Sample {
                ip,
                ring: ring_of(ip),
                ..host.sample
            })
        }
        HostSampler::Lbr => Some(Sample {
            exact: false,
            ..host.sample
        }),
    }
}

/// An open event on the calling thread. It starts out stopped.
#[derive(Debug)]
pub(crate) struct SamplingEvent {
    spec: EventSpec,
    samplers: HostSamplers,
    ring: RingBuffer,
    event: PerfEvent,
    leader: Option<PerfEvent>,
}

impl SamplingEvent {
    pub(crate) fn open(samplers: &HostSamplers, spec: EventSpec, pages: usize) -> io::Result<Self> {
        let thread = 0;
        #[cfg(test)]
        let thread = samplers.stand_in.unwrap_or(thread);
        let leader = spec.leader_attr().map(|a| PerfEvent::open(a, thread, None));
        let leader = leader.transpose()?;
        let event = PerfEvent::open(spec.attr(), thread, leader.as_ref())?;
        Ok(Self {
            spec,
            samplers: *samplers,
            ring: RingBuffer::map(&event, pages)?,
            event,
            leader,
        })
    }

    /// Makes each record send `kick`.
    pub(super) fn with_kick(self, kick: Kick) -> io::Result<Self> {
        self.event.kick_on_overflow(kick).map(|()| self)
    }

    /// Forgets what was recorded, and starts a whole period.
    pub(crate) fn start(&mut self) -> io::Result<()> {
        self.ring.drain(|_| {});
        self.event.set_period(self.spec.period)?;
        self.leader
            .as_ref()
            .unwrap_or(&self.event)
            .set_enabled(true)
    }

    pub(crate) fn stop(&self) -> io::Result<()> {
        self.leader
            .as_ref()
            .unwrap_or(&self.event)
            .set_enabled(false)
    }

    /// Hands `visit` each new sample that is marked as a guest's. None has passed the filter.
    ///
    /// Returns whether the host has throttled the event meanwhile.
    pub(crate) fn drain(&mut self, stats: &mut Stats, mut visit: impl FnMut(Sample)) -> bool {
        let mut throttled = false;
        let layout = Layout::of(&self.spec.attr());
        let whole = self.ring.drain(|record| {
            stats.records_lost = stats.records_lost.saturating_add(record.lost());
            throttled |= record.header.kind == PERF_RECORD_THROTTLE;
            if let Some(host) = layout.parse(record) {
                #[cfg(test)]
                let host = HostSample {
                    in_guest: host.in_guest || self.samplers.stand_in.is_some(),
                    ..host
                };
                match interpret(self.spec.sampler, host, self.samplers.errata) {
                    Some(sample) => visit(sample),
                    None => stats.records_withheld += 1,
                }
            }
        });
        stats.records_lost = stats.records_lost.saturating_add((!whole).into());
        throttled
    }
}
