// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's records of a running guest.
//!
//! A host event runs only from an overflow to the first record that answers it. So a sample falls
//! one fixed period after its overflow, no record is stale, and between samples nothing is spent.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::event::SamplingEvent;
use super::fields::{Fields, recorded};
use super::filter;
use super::samplers::{EventSpec, HostSampler, HostSamplers};
use crate::device::{Device, Feature, Features, Overflow};
use crate::guest::Vcpu;
use crate::sample::{Branch, BranchFilter, MemoryAccess, MemoryOp, Ring, Rings, Sample};
use crate::sampling::provider::{Answer, Provider, Stop, Stopped};
use crate::spec::event::EventKind;
use crate::stats::Stats;
use crate::sys::Kick;
use crate::warnings::Warnings;

/// The most events that a vCPU keeps open.
const MOST_EVENTS: usize = 4;
/// Room for eight of the largest records. It is locked memory, and each record is read at once.
const RING_PAGES: usize = 2;

/// How long a record may take. The next kick after that ends the wait.
const RECORD_TIMEOUT: Duration = Duration::from_millis(20);

/// What the probe saw each sampler get right.
#[derive(Clone, Debug, Default)]
pub(crate) struct ProvenSamplers {
    pub(crate) samplers: HostSamplers,
    /// Those that get instruction addresses right, the best first.
    pub(crate) proven: Vec<(HostSampler, Fields)>,
}

impl ProvenSamplers {
    pub(crate) fn features(&self) -> Features {
        let each = self.proven.iter().map(|(_, fields)| fields.features());
        each.fold(Features::default(), Features::union)
    }

    /// Leaves out the fields that a guest with these features is not to see.
    pub(crate) fn limit(&mut self, features: Features) {
        for (_, fields) in &mut self.proven {
            fields.levels &= features.contains(Feature::MemoryLevels);
            fields.mispredictions &= features.contains(Feature::LbrMispredict);
            fields.cycles &= features.contains(Feature::LbrCycles);
        }
    }

    /// The event whose records hold all that `overflow` asks for.
    pub(super) fn spec_for(&self, overflow: &Overflow) -> Option<(EventSpec, Fields)> {
        let Overflow { program, request } = overflow;
        // Only a stack of every kind of branch shows where the VMM's own begin.
        let whole = |filter: BranchFilter| {
            filter.rings == Rings::USER
                && filter.kinds == BranchFilter::ALL_KINDS
                && !filter.call_stack
        };
        let suffices = |(sampler, fields): &&(HostSampler, Fields)| {
            let kind = match sampler {
                HostSampler::Lbr => !request.precise && request.branches.is_some(),
                HostSampler::Ibs | HostSampler::Pebs => request.precise,
            };
            kind && program.rings.user
                && !request.xmm
                && (fields.address || !request.memory)
                && (fields.registers || !request.registers)
                && (request.branches).is_none_or(|filter| fields.branches && whole(filter))
        };
        let mut able = self.proven.iter().filter(suffices);
        able.find_map(|&(sampler, fields)| {
            let spec = EventSpec {
                registers: request.registers,
                branches: request.branches.is_some(),
                ..self.samplers.spec_for(sampler, &program.event)?
            };
            Some((spec, fields))
        })
    }
}

impl Fields {
    /// `sample` with no other fields than these.
    fn keep(self, sample: Sample) -> Sample {
        let access = |access: MemoryAccess| match self.levels {
            true => access,
            false => MemoryAccess {
                op: access.op,
                address: access.address,
                ..MemoryAccess::default()
            },
        };
        let branch = |branch: &Branch| Branch {
            mispredicted: branch.mispredicted.filter(|_| self.mispredictions),
            cycles: branch.cycles.filter(|_| self.cycles),
            ..*branch
        };
        let stack = sample.branches.filter(|_| self.branches);
        Sample {
            registers: sample.registers.filter(|_| self.registers),
            xmm: None,
            memory: sample.memory.filter(|_| self.address).map(access),
            branches: stack.map(|stack| stack.youngest_first().iter().map(branch).collect()),
            ..sample
        }
    }
}

/// Why a record is not used.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// It may be the host's own.
    Foreign,
    /// It is of another event, or another moment.
    Unsuited,
}

/// Makes the guest's sample of one of `sampler`'s records.
pub(super) fn adopt(
    (sampler, fields): (HostSampler, Fields),
    mut sample: Sample,
    overflow: &Overflow,
    vcpu: &dyn Vcpu,
) -> Result<Sample, Refusal> {
    let wanted = match overflow.program.event.kind {
        _ if sampler == HostSampler::Lbr => None,
        EventKind::Loads | EventKind::LoadLatency => Some(MemoryOp::Load),
        EventKind::Stores | EventKind::StoreSampling => Some(MemoryOp::Store),
        _ => None,
    };
    if let (HostSampler::Pebs, Some(op), Some(access)) = (sampler, wanted, &mut sample.memory) {
        // On efficiency cores, Linux calls every access a load.
        access.op = op;
    }
    let op = sample.memory.map(|access| access.op);
    let mut sample = filter::admit(fields.keep(sample), vcpu).ok_or(Refusal::Foreign)?;
    // Without a precise record, the guest takes the sample's address from its own interrupt.
    if wanted.is_some() && op != wanted || !sample.exact && sample.ip != vcpu.cpu().pc() {
        return Err(Refusal::Unsuited);
    }
    let stack = sample.branches.take().zip(overflow.request.branches);
    sample.branches = stack.map(|(stack, filter)| recorded(&stack, filter));
    Ok(sample)
}

/// The host's records for one vCPU.
pub(crate) struct HostRecords {
    host: ProvenSamplers,
    kick: Kick,
    /// The last used comes last. `None` where the host refused the event.
    events: VecDeque<(EventSpec, Option<SamplingEvent>)>,
    /// When the last event was started, if it runs.
    started: Option<Instant>,
    /// An overflow whose last record never came, so that the tracer gets the next one.
    unanswered: Option<Overflow>,
    warnings: Warnings,
    stats: Stats,
}

impl HostRecords {
    /// Only the thread that `kick` names may use it.
    pub(crate) fn new(host: ProvenSamplers, kick: Kick, warnings: Warnings) -> Self {
        Self {
            host,
            kick,
            events: VecDeque::new(),
            started: None,
            unanswered: None,
            warnings,
            stats: Stats::default(),
        }
    }

    fn open(&self, spec: EventSpec) -> Option<SamplingEvent> {
        SamplingEvent::open(&self.host.samplers, spec, RING_PAGES)
            .and_then(|event| event.with_kick(self.kick))
            .inspect_err(|error| {
                self.warnings.once(format_args!(
                    "the tracer serves an event that the host will not sample: {error}"
                ));
            })
            .ok()
    }

    fn start(&mut self, spec: EventSpec) -> bool {
        let place = self.events.iter().position(|open| open.0 == spec);
        let known = place.and_then(|place| self.events.remove(place));
        let mut event = known.map_or_else(|| self.open(spec), |(_, event)| event);
        let running = event.as_mut().is_some_and(|c| c.start().is_ok());
        if self.events.len() == MOST_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back((spec, event));
        running
    }

    fn stop(&mut self) {
        if self.started.take().is_some()
            && let Some((_, event)) = self.events.back_mut()
        {
            // An event that cannot be stopped is closed.
            event.take_if(|event| event.stop().is_err());
        }
    }

    /// The newest record that answers `overflow`.
    fn collect(
        &mut self,
        (sampler, fields): (HostSampler, Fields),
        overflow: &Overflow,
        vcpu: &dyn Vcpu,
    ) -> Option<Sample> {
        let (mut latest, mut foreign) = (None, 0);
        let event = self.events.back_mut()?.1.as_mut()?;
        let throttled = event.drain(&mut self.stats, |sample| {
            match adopt((sampler, fields), sample, overflow, vcpu) {
                Ok(sample) => latest = Some(sample),
                Err(refusal) => foreign += u64::from(refusal == Refusal::Foreign),
            }
        });
        if throttled {
            self.warnings.once(
                "the host throttles its samples, so the tracer has to serve some: raise \
                 kernel.perf_event_max_sample_rate",
            );
        }
        self.stats.records_withheld += foreign;
        latest
    }
}

impl Provider for HostRecords {
    fn ask(&mut self, overflow: &Overflow, guest: &mut Stopped) -> Answer {
        let Some((spec, fields)) = self.host.spec_for(overflow) else {
            return Answer::Pass;
        };
        let Some(started) = self.started else {
            // The ring of the overflow decides, so each ring keeps its share of the samples.
            let starts = self
                .unanswered
                .take_if(|unanswered| unanswered == overflow)
                .is_none()
                && guest.vcpu.cpu().ring == Ring::User
                && self.start(spec);
            self.started = starts.then_some(guest.now);
            return if starts { Answer::Later } else { Answer::Pass };
        };
        let answer = match guest.why {
            Stop::Breakpoint => return Answer::Later,
            Stop::Kick => match self.collect((spec.sampler, fields), overflow, guest.vcpu) {
                Some(sample) => {
                    self.stats.records += 1;
                    let repeatable = !overflow.program.event.kind.is_access();
                    Answer::Sample(Sample {
                        repeatable,
                        ..sample
                    })
                }
                None if guest.now - started <= RECORD_TIMEOUT => return Answer::Later,
                None => Answer::Pass,
            },
            Stop::GuestTrap | Stop::Msr | Stop::Pause => {
                self.unanswered = Some(*overflow);
                Answer::Pass
            }
        };
        self.stop();
        answer
    }

    fn cancel(&mut self, _: &mut Device) {
        self.stop();
    }

    fn take_stats(&mut self) -> Stats {
        std::mem::take(&mut self.stats)
    }
}
