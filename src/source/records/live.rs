// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The host's records of a running guest.
//!
//! A host event runs only from an overflow to the first record that answers it. So a sample falls
//! one fixed period after its overflow, no record is stale, and between samples nothing is spent.

use std::collections::VecDeque;

use super::{Answer, Channel, Fields, Order, Records, Sampler, Samplers, filter, recorded};
use crate::device::{Feature, Features, Overflow};
use crate::guest::Vcpu;
use crate::sample::{Branch, BranchFilter, MemoryAccess, MemoryOp, Ring, Rings, Sample};
use crate::source::Kick;
use crate::spec::event::EventKind;
use crate::stats::Stats;

/// The most events that a vCPU keeps open.
const CHANNELS: usize = 4;
/// Room for eight of the largest records. It is locked memory, and each record is read at once.
const RING_PAGES: usize = 2;

/// What the probe saw each sampler get right.
#[derive(Clone, Debug, Default)]
pub(crate) struct Trust {
    pub(crate) samplers: Samplers,
    /// Those that get instruction addresses right, the best first.
    pub(crate) proven: Vec<(Sampler, Fields)>,
}

impl Trust {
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
    pub(super) fn order(&self, overflow: &Overflow) -> Option<(Order, Fields)> {
        let Overflow { program, request } = overflow;
        // Only a stack of every kind of branch shows where the VMM's own begin.
        let whole = |filter: BranchFilter| {
            filter.rings == Rings::USER
                && filter.kinds == BranchFilter::ALL_KINDS
                && !filter.call_stack
        };
        let suffices = |(sampler, fields): &&(Sampler, Fields)| {
            let kind = match sampler {
                Sampler::Lbr => !request.precise && request.branches.is_some(),
                Sampler::Ibs | Sampler::Pebs => request.precise,
            };
            kind && program.rings.user
                && !request.xmm
                && (fields.address || !request.memory)
                && (fields.registers || !request.registers)
                && (request.branches).is_none_or(|filter| fields.branches && whole(filter))
        };
        let mut able = self.proven.iter().filter(suffices);
        able.find_map(|&(sampler, fields)| {
            let order = Order {
                registers: request.registers,
                branches: request.branches.is_some(),
                ..self.samplers.order(sampler, &program.event)?
            };
            Some((order, fields))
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
    (sampler, fields): (Sampler, Fields),
    mut sample: Sample,
    overflow: &Overflow,
    vcpu: &dyn Vcpu,
) -> Result<Sample, Refusal> {
    let wanted = match overflow.program.event.kind {
        _ if sampler == Sampler::Lbr => None,
        EventKind::Loads | EventKind::LoadLatency => Some(MemoryOp::Load),
        EventKind::Stores | EventKind::StoreSampling => Some(MemoryOp::Store),
        _ => None,
    };
    if let (Sampler::Pebs, Some(op), Some(access)) = (sampler, wanted, &mut sample.memory) {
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
pub(crate) struct Live {
    trust: Trust,
    kick: Kick,
    /// The last used comes last. `None` where the host refused the event.
    channels: VecDeque<(Order, Option<Channel>)>,
    /// Whether the last channel runs.
    running: bool,
    stats: Stats,
}

impl Live {
    /// Only the thread that `kick` names may use it.
    pub(crate) fn new(trust: Trust, kick: Kick) -> Self {
        Self {
            trust,
            kick,
            channels: VecDeque::new(),
            running: false,
            stats: Stats::default(),
        }
    }

    fn open(&self, order: Order) -> Option<Channel> {
        Channel::open(&self.trust.samplers, order, RING_PAGES)
            .and_then(|channel| channel.with_kick(self.kick))
            .inspect_err(|error| {
                warn_once!("the tracer serves an event that the host will not sample: {error}");
            })
            .ok()
    }

    fn start(&mut self, order: Order) -> bool {
        let place = self.channels.iter().position(|open| open.0 == order);
        let known = place.and_then(|place| self.channels.remove(place));
        let mut channel = known.map_or_else(|| self.open(order), |(_, channel)| channel);
        self.running = channel.as_mut().is_some_and(|c| c.start().is_ok());
        if self.channels.len() == CHANNELS {
            self.channels.pop_front();
        }
        self.channels.push_back((order, channel));
        self.running
    }
}

impl Records for Live {
    fn serves(&self, overflow: &Overflow) -> bool {
        self.trust.order(overflow).is_some()
    }

    fn ask(&mut self, overflow: &Overflow, vcpu: &dyn Vcpu) -> Answer {
        let Some((order, fields)) = self.trust.order(overflow) else {
            self.cancel();
            return Answer::Trace;
        };
        let Some((_, Some(channel))) = self.channels.back_mut().filter(|_| self.running) else {
            // The ring of the overflow decides, so each ring keeps its share of the samples.
            let started = vcpu.cpu().ring == Ring::User && self.start(order);
            return if started {
                Answer::Later
            } else {
                Answer::Trace
            };
        };
        let (mut latest, mut foreign) = (None, 0);
        channel.drain(&mut self.stats, |sample| {
            match adopt((order.sampler, fields), sample, overflow, vcpu) {
                Ok(sample) => latest = Some(Box::new(sample)),
                Err(refusal) => foreign += u64::from(refusal == Refusal::Foreign),
            }
        });
        self.stats.records_withheld += foreign;
        latest.map_or(Answer::Later, |sample| {
            self.cancel();
            Answer::Sample(sample)
        })
    }

    fn cancel(&mut self) {
        if std::mem::take(&mut self.running)
            && let Some((_, channel)) = self.channels.back_mut()
        {
            // An event that cannot be stopped is closed.
            channel.take_if(|channel| channel.stop().is_err());
        }
    }

    fn take_stats(&mut self) -> Stats {
        std::mem::take(&mut self.stats)
    }
}
