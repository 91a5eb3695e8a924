// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The samples of a `perf.data` file, each of which one vCPU gets, once.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use super::fields::{Fields, recorded};
use super::filter::confirm;
use crate::device::Overflow;
use crate::sample::{Branch, BranchFilter, BranchKind, MemoryOp, Ring, Rings, Sample};
use crate::sampling::perf::file::{self, PerfData, Place, ReplayError};
use crate::sampling::provider::{Answer, Provider, Stopped};
use crate::spec::event::EventKind;
use crate::spec::lbr::LbrFormat;
use crate::stats::Stats;
use crate::warnings::Warnings;

/// Samples that the same guest events may have.
#[derive(Debug)]
struct Queue {
    op: Option<MemoryOp>,
    ring: Ring,
    /// Times and places, the latest first.
    samples: Vec<(u64, Place)>,
}

impl Queue {
    fn suits(&self, overflow: &Overflow) -> bool {
        let wanted = match overflow.program.event.kind {
            _ if !overflow.request.precise => None,
            EventKind::Loads | EventKind::LoadLatency => Some(MemoryOp::Load),
            EventKind::Stores | EventKind::StoreSampling => Some(MemoryOp::Store),
            EventKind::LoadLatencyAux => return false,
            // IBS tags operations of every kind.
            EventKind::IbsOp { .. } => self.op,
            _ => None,
        };
        self.op == wanted && overflow.program.rings.contains(self.ring)
    }
}

/// A recording. Its clones share what is left of it.
#[derive(Clone, Debug)]
pub(crate) struct Replay {
    file: Arc<PerfData>,
    queues: Arc<Mutex<Vec<Queue>>>,
    /// Those that any of its samples has.
    pub(crate) fields: Fields,
    pub(crate) samples: usize,
}

impl Fields {
    fn include(&mut self, sample: &Sample) {
        let access = sample.memory.unwrap_or_default();
        self.address |= access.address.is_some();
        self.levels |= access.level.is_some();
        self.registers |= sample.registers.is_some();
        for branch in sample.branches.iter().flat_map(|b| b.youngest_first()) {
            self.branches = true;
            self.mispredictions |= branch.mispredicted.is_some();
            self.cycles |= branch.cycles.is_some();
        }
    }
}

impl Replay {
    pub(crate) fn open(path: &Path) -> Result<Self, ReplayError> {
        Self::parse(file::read(path)?)
    }

    /// Takes any bytes, and parses every sample in them.
    pub(crate) fn parse(bytes: Vec<u8>) -> Result<Self, ReplayError> {
        let file = PerfData::parse(bytes)?;
        let (mut queues, mut fields, mut samples) = (Vec::<Queue>::new(), Fields::default(), 0);
        file.scan(|place, host| {
            let access = host.sample.memory.filter(|_| host.names_op);
            let (op, ring) = (access.map(|access| access.op), host.sample.ring);
            let entry = (host.time, place);
            match queues.iter_mut().find(|q| (q.op, q.ring) == (op, ring)) {
                Some(queue) => queue.samples.push(entry),
                None => queues.push(Queue {
                    op,
                    ring,
                    samples: vec![entry],
                }),
            }
            fields.include(&host.sample);
            samples += 1;
        })?;
        if samples == 0 {
            return Err(ReplayError::NoSamples);
        }
        for queue in &mut queues {
            queue.samples.sort_unstable_by(|a, b| b.cmp(a));
        }
        Ok(Self {
            file: Arc::new(file),
            queues: Arc::new(Mutex::new(queues)),
            fields,
            samples,
        })
    }

    pub(super) fn next(&self, overflow: &Overflow) -> Option<Sample> {
        let mut queues = self.queues.lock().unwrap_or_else(PoisonError::into_inner);
        let (_, place) = (queues.iter_mut())
            .filter(|queue| !queue.samples.is_empty() && queue.suits(overflow))
            .min_by_key(|queue| queue.samples.last().copied())?
            .samples
            .pop()?;
        Some(self.file.sample(place)?.sample)
    }
}

/// One vCPU's share of a recording.
pub(crate) struct Replaying {
    replay: Replay,
    warnings: Warnings,
    stats: Stats,
}

impl Replaying {
    pub(crate) fn new(replay: Replay, warnings: Warnings) -> Self {
        let stats = Stats::default();
        Self {
            replay,
            warnings,
            stats,
        }
    }

    /// `branch` with a kind, if it has none and the guest would drop it for that.
    ///
    /// Linux takes a branch's kind from Arch LBR, or else from its own copy of the code. A file's
    /// addresses are seldom the guest's.
    fn typed(&self, branch: Branch, filter: BranchFilter, guest: &Stopped) -> Branch {
        if branch.kind.is_some() {
            return branch;
        }
        let format = guest.device.lbr_format();
        confirm(branch, guest.vcpu).unwrap_or_else(|| match format {
            Some(LbrFormat::Architectural) if filter.kinds == BranchFilter::ALL_KINDS => {
                self.warnings.once(
                    "the recording has no branch types, so perf shows them as COND; \
                     perf record -j any,save_type would have saved them",
                );
                let kind = Some(BranchKind::Conditional);
                Branch { kind, ..branch }
            }
            Some(LbrFormat::Legacy) if filter.rings == Rings::ALL => branch,
            _ => {
                self.warnings.once(
                    "the guest drops replayed branches that are not in its own code; they reach \
                     perf record -b under a Config::model with Arch LBR, such as srf",
                );
                branch
            }
        })
    }
}

impl Provider for Replaying {
    /// The tracer gets no overflow that it would add to, so that no profile mixes the guest's
    /// samples with the file's.
    fn ask(&mut self, overflow: &Overflow, guest: &mut Stopped) -> Answer {
        let request = overflow.request;
        if !request.precise && request.branches.is_none() {
            return Answer::Pass;
        }
        // An interrupt without a record can show only the branches.
        let shows = request.precise || self.replay.fields.branches;
        let Some(mut sample) = shows.then(|| self.replay.next(overflow)).flatten() else {
            self.warnings.once(
                "the recording has nothing left for an event that the guest samples: it gives \
                 each sample once, and loads and stores only to memory events",
            );
            return Answer::Nothing;
        };
        let stack = sample.branches.take().unwrap_or_default();
        sample.branches = request.branches.map(|filter| {
            let branches = stack.youngest_first().iter();
            recorded(
                &branches
                    .map(|branch| self.typed(*branch, filter, guest))
                    .collect(),
                filter,
            )
        });
        self.stats.records += 1;
        Answer::Sample(sample)
    }

    fn take_stats(&mut self) -> Stats {
        std::mem::take(&mut self.stats)
    }
}
