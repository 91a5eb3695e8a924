// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Serves the overflows of a source that kicks the vCPU: the clock, or the host's counters.

use std::io;
use std::time::{Duration, Instant};

use super::driver::TRACE_TIMEOUT;
use super::floor::Floor;
use super::hunt::{Hunt, Lead};
use super::records::{Feed, Outcome};
use super::{Driver, Stop, sample_of};
use crate::device::{Device, Source};
use crate::guest::Vcpu;
use crate::sample::{CounterSet, Ring};
use crate::stats::Stats;
use crate::trace::{Plan, Resumed, Step, Stuck, Tracer, Watch};

/// The time between a source's kicks while a record, which brings its own, is awaited.
const WAITING: Duration = Duration::from_millis(1);

/// A source that kicks the vCPU when a counter overflows.
pub(crate) trait Counting: Source + Send {
    /// The vCPU is about to run. While it is `traced`, its time is the tracer's.
    fn entering(&mut self, now: Instant, traced: bool) -> io::Result<()>;

    fn exited(&mut self, now: Instant);

    /// A kick, perhaps for something else, found the vCPU in `ring`. Returns whether this is a
    /// moment that the source chose, and so a fair one to sample.
    fn kicked(&mut self, ring: Ring) -> bool;

    /// Asks for no kick during the next `wait`. An overflow that is still unserved after that has
    /// to kick again.
    fn defer(&mut self, wait: Duration);

    /// What has been tallied since the last call.
    fn take_stats(&mut self) -> Stats {
        Stats::default()
    }
}

/// A trace under way.
struct Trace {
    hunt: Hunt,
    started: Instant,
    /// When the vCPU was last seen to make progress.
    progressed: Instant,
    /// The instruction that left the vCPU's registers as they are.
    last: Option<Step>,
}

/// Turns a [`Counting`] source's kicks into samples.
pub(crate) struct Paced<C> {
    counts: C,
    feed: Feed,
    tracer: Tracer,
    trace: Option<Trace>,
    floor: Floor,
    lead: Lead,
    /// The last trace was cut short, so the next is not to wait for a system call.
    hurried: bool,
}

impl<C: Counting> Paced<C> {
    pub(crate) fn new(counts: C, look_ahead: bool, feed: Feed) -> Self {
        Self {
            counts,
            feed,
            tracer: Tracer::new(look_ahead),
            trace: None,
            floor: Floor::default(),
            lead: Lead::new(),
            hurried: false,
        }
    }

    fn kicked(&mut self, now: Instant, vcpu: &dyn Vcpu, device: &mut Device) {
        let ring = vcpu.cpu().ring;
        let fair = self.counts.kicked(ring);
        match self.feed.poll(now, vcpu, device, &mut self.counts) {
            Some(Outcome::Waiting) => return self.counts.defer(WAITING),
            Some(_) => return self.rest(now, now),
            None if !fair => return,
            None => {}
        }
        device.sync(&mut self.counts);
        if device.due().is_empty() {
            return;
        }
        let in_ring = |id: &_| {
            device
                .describe(*id)
                .is_some_and(|o| o.program.rings.contains(ring))
        };
        let due: CounterSet = device.due().iter().filter(in_ring).collect();
        let early = self.floor.left(now);
        if due.is_empty() || !early.is_zero() {
            return self.counts.defer(early);
        }
        let due = match self.feed.offer(due, now, vcpu, device, &mut self.counts) {
            Outcome::Served => return self.rest(now, now),
            Outcome::Waiting => return self.counts.defer(WAITING),
            Outcome::Trace(due) => due,
        };
        let hunt = Hunt::new(due, device, &self.lead, self.hurried);
        if hunt.needs_trace() && vcpu.is_diverted() {
            return self.counts.defer(Duration::ZERO);
        }
        if !hunt.needs_trace() {
            device.overflow(due, None, vcpu, &mut self.counts);
            return self.rest(now, now);
        }
        device.break_branches();
        self.trace = Some(Trace {
            hunt,
            started: now,
            progressed: now,
            last: None,
        });
        self.proceed(now, vcpu, device);
    }

    /// Takes in what the traced vCPU has done, and sends it on.
    fn follow(&mut self, settle: bool, now: Instant, vcpu: &dyn Vcpu, device: &mut Device) {
        let (Some(trace), Some(sighting)) = (&mut self.trace, self.tracer.observe(vcpu, settle))
        else {
            return;
        };
        let mut answered = CounterSet::default();
        for step in sighting.steps {
            if let Some(branch) = step.branch() {
                device.record_branch(&branch, &mut self.counts);
            }
            answered = trace.hunt.retire(step);
            trace.progressed = now;
        }
        trace.last = sighting.steps.last().copied().filter(|_| !sighting.faulted);
        if sighting.lost
            || settle
            || trace.hunt.kernel && sighting.faulted && sighting.fault.is_none()
        {
            return self.abandon(now, device);
        }
        if let Some(fault) = sighting.fault {
            device.record_branch(&fault, &mut self.counts);
        }
        if !self.serve(answered, now, vcpu, device) {
            self.proceed(now, vcpu, device);
        }
    }

    /// Gives `counters` the last step as their sample. Returns whether that ends the trace.
    fn serve(
        &mut self,
        counters: CounterSet,
        now: Instant,
        vcpu: &dyn Vcpu,
        device: &mut Device,
    ) -> bool {
        let Some(trace) = &mut self.trace else {
            return true;
        };
        let Some(step) = trace.last.filter(|_| !counters.is_empty()) else {
            return false;
        };
        let sample = sample_of(&step, counters, vcpu, device);
        device.overflow(counters, Some(&sample), vcpu, &mut self.counts);
        counters
            .iter()
            .for_each(|id| trace.hunt.counters.remove(id));
        let frozen = trace.hunt.filter != device.branch_filter() && trace.hunt.filter.is_some();
        let done = trace.hunt.counters.is_empty() || frozen;
        if done {
            self.lead.learn(&trace.hunt);
            self.hurried = false;
            self.end(now);
        }
        done
    }

    fn proceed(&mut self, now: Instant, vcpu: &dyn Vcpu, device: &mut Device) {
        let Some(trace) = &self.trace else { return };
        let mut rehearsal = trace.hunt.clone();
        let mut blocked = trace.hunt.is_spent();
        let mut first = true;
        let plan = Plan {
            kernel: trace.hunt.kernel,
            interruptible: false,
            is_last: &mut |step| {
                blocked |= first && rehearsal.ends_before(step.ring, step.next_ring);
                first = false;
                !rehearsal.retire(step).is_empty() || rehearsal.is_spent()
            },
        };
        match self.tracer.proceed(vcpu, plan) {
            Ok(Resumed::Elsewhere) if !blocked => device.break_branches(),
            Ok(_) if !blocked => {}
            Ok(_) | Err(Stuck) => {
                // The trace ends here, with a short stack, for whichever counters can take it.
                let answered = trace.last.map(|step| trace.hunt.answered_by(&step));
                if !self.serve(answered.unwrap_or_default(), now, vcpu, device) {
                    self.abandon(now, device);
                }
            }
        }
    }

    /// Ends a trace whose counters stay due.
    fn abandon(&mut self, now: Instant, device: &mut Device) {
        device.break_branches();
        self.hurried = true;
        self.end(now);
    }

    fn end(&mut self, now: Instant) {
        self.tracer.stop();
        if let Some(trace) = self.trace.take() {
            self.rest(trace.started, now);
        }
    }

    fn rest(&mut self, started: Instant, now: Instant) {
        self.floor.served(started, now);
        self.counts.defer(self.floor.left(now));
    }
}

impl<C: Counting> Driver for Paced<C> {
    fn source(&mut self) -> &mut dyn Source {
        &mut self.counts
    }

    fn entering(&mut self, now: Instant) -> io::Result<()> {
        self.counts.entering(now, self.tracer.is_running())
    }

    fn exited(&mut self, now: Instant) {
        self.counts.exited(now);
    }

    fn stopped(&mut self, why: Stop, now: Instant, vcpu: &dyn Vcpu, device: &mut Device) {
        let overdue = self
            .trace
            .as_ref()
            .map(|t| now - t.progressed > TRACE_TIMEOUT);
        match (why, overdue) {
            (Stop::Kick, None) => self.kicked(now, vcpu, device),
            (Stop::Kick, Some(false)) => {}
            (Stop::Kick | Stop::Breakpoint, Some(_)) => {
                self.follow(why == Stop::Kick, now, vcpu, device);
            }
            (_, Some(_)) => self.abandon(now, device),
            (Stop::Breakpoint, None) => {}
            (_, None) => self.feed.cancel(),
        }
        if why == Stop::Msr && self.floor.accessed(now, !device.running().is_empty()) {
            self.counts.defer(self.floor.left(now));
        }
    }

    fn suspend(&mut self, device: &mut Device) {
        self.feed.cancel();
        if self.trace.is_some() {
            self.abandon(Instant::now(), device);
        }
    }

    fn take_watch(&mut self) -> Option<Watch> {
        self.tracer.take_watch()
    }

    fn take_stats(&mut self) -> Stats {
        let mut stats = self.counts.take_stats();
        stats += self.tracer.take_stats();
        stats += self.feed.take_stats();
        stats
    }
}
