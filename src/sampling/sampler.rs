// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Takes each overflow from "due" to "delivered" or "dropped".

use std::time::{Duration, Instant};

use super::provider::{Answer, Provider, Stop, Stopped};
use super::rate_limit::RateLimiter;
use crate::device::{Device, Overflow};
use crate::sample::{CounterId, CounterSet, Sample};
use crate::stats::Stats;

/// The time between a source's kicks while a host record, which brings its own, is awaited.
const RECORD_POLL: Duration = Duration::from_millis(1);

/// Due counters that want the same sample.
#[derive(Clone, Copy)]
struct Job {
    counters: CounterSet,
    overflow: Overflow,
    started: Instant,
}

#[derive(Clone, Copy)]
enum State {
    /// No counter is being served, although some may be due.
    Idle,
    /// The guest runs until the host has a record of it.
    AwaitingRecord(Job),
    /// The guest runs from breakpoint to breakpoint.
    Tracing(Job),
}

/// Serves one vCPU's overflows, one at a time.
///
/// It asks its records first, if it has any, and then the tracer that the source lends it. An
/// overflow that neither answers stays due, and is dropped if the guest rewrites the counter.
pub(crate) struct Sampler {
    state: State,
    records: Option<Box<dyn Provider>>,
    limiter: RateLimiter,
    /// The counter that was last served, so that they take turns.
    turn: Option<CounterId>,
}

impl Sampler {
    pub(crate) fn new(records: Option<Box<dyn Provider>>, limiter: RateLimiter) -> Self {
        Self {
            state: State::Idle,
            records,
            limiter,
            turn: None,
        }
    }

    /// Call it at every stop. A sample may start only for the counters to which the stop is `fair`:
    /// a kick whose moment their count alone has chosen.
    ///
    /// Returns how long the source is to wait before its next kick, if it is. Zero says that the
    /// vCPU was in the wrong place for a sample.
    pub(crate) fn stopped(
        &mut self,
        fair: CounterSet,
        guest: &mut Stopped,
        tracer: &mut dyn Provider,
    ) -> Option<Duration> {
        let handled = self.limiter.stopped(guest);
        let started = match self.state {
            State::Idle => !fair.is_empty() && self.start(fair, guest, tracer),
            State::AwaitingRecord(job) => {
                self.ask_records(job, guest, tracer);
                true
            }
            State::Tracing(job) => {
                self.ask_tracer(job, guest, tracer);
                true
            }
        };
        match self.state {
            State::Idle => (started || handled).then(|| self.limiter.pause(guest.now)),
            State::AwaitingRecord(_) => Some(RECORD_POLL),
            State::Tracing(_) => None,
        }
    }

    /// Call it at every stop in place of [`stopped`](Self::stopped), for a source that knows the
    /// very instruction of each overflow.
    pub(crate) fn observe(&mut self, guest: &mut Stopped) {
        self.limiter.stopped(guest);
    }

    /// Serves all counters that are due, from providers that never answer later.
    pub(crate) fn serve_all(&mut self, guest: &mut Stopped, tracer: &mut dyn Provider) {
        guest.device.sync(guest.source);
        let mut due = guest.device.due();
        while let Some(job) = self.next_job(due, guest) {
            job.counters.iter().for_each(|id| due.remove(id));
            self.ask_records(job, guest, tracer);
        }
    }

    /// Gives up the sample under way. Its counters stay due.
    pub(crate) fn cancel(&mut self, device: &mut Device, tracer: &mut dyn Provider) {
        match (
            std::mem::replace(&mut self.state, State::Idle),
            &mut self.records,
        ) {
            (State::AwaitingRecord(_), Some(records)) => records.cancel(device),
            (State::Tracing(_), _) => tracer.cancel(device),
            _ => {}
        }
    }

    /// What has been tallied since the last call.
    pub(crate) fn take_stats(&mut self) -> Stats {
        let stats = self.records.as_mut().map(|records| records.take_stats());
        stats.unwrap_or_default()
    }

    /// Starts on a `fair` counter that counts the vCPU's ring. Returns whether any counter was due.
    fn start(&mut self, fair: CounterSet, guest: &mut Stopped, tracer: &mut dyn Provider) -> bool {
        guest.device.sync(guest.source);
        let (due, ring) = (guest.device.due(), guest.vcpu.cpu().ring);
        let suits = |id: &CounterId| {
            fair.contains(*id)
                && (guest.device.describe(*id)).is_some_and(|o| o.program.rings.contains(ring))
        };
        if self.limiter.pause(guest.now).is_zero()
            && let Some(job) = self.next_job(due.iter().filter(suits).collect(), guest)
        {
            self.ask_records(job, guest, tracer);
        }
        !due.is_empty()
    }

    fn next_job(&mut self, due: CounterSet, guest: &Stopped) -> Option<Job> {
        let next = due.iter().find(|id| Some(*id) > self.turn);
        let counter = next.or(due.iter().next())?;
        self.turn = Some(counter);
        let overflow = guest.device.describe(counter)?;
        // Sharing a record would give two counters the same number of copies.
        let shares = |id: &CounterId| {
            *id == counter
                || !overflow.request.precise && guest.device.describe(*id) == Some(overflow)
        };
        Some(Job {
            counters: due.iter().filter(shares).collect(),
            overflow,
            started: guest.now,
        })
    }

    fn ask_records(&mut self, job: Job, guest: &mut Stopped, tracer: &mut dyn Provider) {
        let awaited = matches!(self.state, State::AwaitingRecord(_));
        let records = self.records.as_mut();
        match records.map_or(Answer::Pass, |records| records.ask(&job.overflow, guest)) {
            Answer::Later => self.state = State::AwaitingRecord(job),
            // The guest's access to its PMU is no place for a sample.
            Answer::Pass if awaited && guest.why != Stop::Kick => self.state = State::Idle,
            Answer::Pass => self.ask_tracer(job, guest, tracer),
            Answer::Nothing => {
                guest.device.break_branches();
                self.deliver(job, None, guest);
            }
            Answer::Sample(sample) => self.deliver(job, Some(sample), guest),
        }
    }

    fn ask_tracer(&mut self, job: Job, guest: &mut Stopped, tracer: &mut dyn Provider) {
        match tracer.ask(&job.overflow, guest) {
            Answer::Later => self.state = State::Tracing(job),
            Answer::Pass => {
                self.state = State::Idle;
                self.limiter.missed(job.started, guest.now);
            }
            Answer::Nothing => self.deliver(job, None, guest),
            Answer::Sample(sample) => self.deliver(job, Some(sample), guest),
        }
    }

    fn deliver(&mut self, job: Job, sample: Option<Sample>, guest: &mut Stopped) {
        self.state = State::Idle;
        let repeats = sample.as_ref().is_some_and(|sample| sample.repeatable)
            && job.overflow.request.precise
            && !job.counters.contains(CounterId::IBS_OP);
        for counter in job.counters.iter() {
            self.limiter.serving(counter, job.started, repeats, guest);
        }
        (guest.device).overflow(job.counters, sample.as_ref(), guest.vcpu, guest.source);
        self.limiter
            .served(job.counters, job.started, repeats, guest);
    }
}
