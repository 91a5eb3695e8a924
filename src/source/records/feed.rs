// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves due counters from records, one at a time, and leaves the rest to the tracer.

use std::time::{Duration, Instant};

use super::{Answer, Records};
use crate::device::{Device, Overflow, Source};
use crate::guest::Vcpu;
use crate::sample::{CounterId, CounterSet};
use crate::stats::Stats;

/// How long a record may take. The next kick after that ends the wait.
const PATIENCE: Duration = Duration::from_millis(20);

/// What became of due counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// One has been served. The others are still due.
    Served,
    /// One awaits its record.
    Waiting,
    /// These are for the tracer.
    Trace(CounterSet),
}

struct Wait {
    counter: CounterId,
    overflow: Overflow,
    since: Instant,
}

/// A vCPU's records, if it has any.
#[derive(Default)]
pub(crate) struct Feed {
    records: Option<Box<dyn Records>>,
    wait: Option<Wait>,
    /// The counter whose turn it last was.
    turn: Option<CounterId>,
    /// Counters whose last record never came, so that the tracer gets their next overflow.
    starved: CounterSet,
    used: u64,
}

impl Feed {
    pub(crate) fn new(records: impl Records + 'static) -> Self {
        Self {
            records: Some(Box::new(records)),
            ..Self::default()
        }
    }

    /// Takes the next of `due` in turn.
    pub(crate) fn offer(
        &mut self,
        due: CounterSet,
        now: Instant,
        vcpu: &dyn Vcpu,
        device: &mut Device,
        source: &mut dyn Source,
    ) -> Outcome {
        let Some(records) = &self.records else {
            return Outcome::Trace(due);
        };
        let served = |id| device.describe(id).filter(|o| records.serves(o));
        let mut traced: CounterSet = due.iter().filter(|id| served(*id).is_none()).collect();
        self.turn = (due.iter().find(|id| Some(*id) > self.turn)).or(due.iter().next());
        let Some((counter, overflow)) = self.turn.and_then(|id| Some((id, served(id)?))) else {
            return Outcome::Trace(traced);
        };
        if self.starved.contains(counter) {
            self.starved.remove(counter);
        } else {
            self.wait = Some(Wait {
                counter,
                overflow,
                since: now,
            });
            if let Some(outcome) = self.poll(now, vcpu, device, source) {
                return outcome;
            }
        }
        traced.insert(counter);
        Outcome::Trace(traced)
    }

    /// Serves every due counter that can be, from records that never have to be awaited.
    pub(crate) fn serve_all(
        &mut self,
        vcpu: &dyn Vcpu,
        device: &mut Device,
        source: &mut dyn Source,
    ) {
        if self.records.is_some() {
            for counter in device.due().iter() {
                self.offer(
                    CounterSet::of(counter),
                    Instant::now(),
                    vcpu,
                    device,
                    source,
                );
            }
        }
    }

    /// Looks for the awaited record. `None` if none is awaited any more, and none was served.
    pub(crate) fn poll(
        &mut self,
        now: Instant,
        vcpu: &dyn Vcpu,
        device: &mut Device,
        source: &mut dyn Source,
    ) -> Option<Outcome> {
        let (wait, records) = (self.wait.as_ref()?, self.records.as_mut()?);
        let counters = CounterSet::of(wait.counter);
        let sample = match records.ask(&wait.overflow, vcpu) {
            Answer::Sample(sample) => Some(sample),
            Answer::Nothing => None,
            Answer::Later if now - wait.since <= PATIENCE => return Some(Outcome::Waiting),
            Answer::Later => {
                self.cancel();
                return None;
            }
            Answer::Trace => {
                self.wait = None;
                return None;
            }
        };
        self.wait = None;
        self.used += u64::from(sample.is_some());
        device.break_branches();
        device.overflow(counters, sample.as_deref(), vcpu, source);
        Some(Outcome::Served)
    }

    /// Ends a wait. Its counter stays due.
    pub(crate) fn cancel(&mut self) {
        if let Some((wait, records)) = self.wait.take().zip(self.records.as_mut()) {
            records.cancel();
            self.starved.insert(wait.counter);
        }
    }

    /// What has been tallied since the last call.
    pub(crate) fn take_stats(&mut self) -> Stats {
        let stats = self.records.as_mut().map(|records| records.take_stats());
        Stats {
            records: std::mem::take(&mut self.used),
            ..stats.unwrap_or_default()
        }
    }
}
