// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts what ring 3 executes, by following all of it.
//!
//! The vCPU runs ring 3 with interrupts blocked, from one breakpoint to the next, so whatever it
//! retires has been seen. Interrupts come in only while it is parked on a breakpoint at its own next
//! instruction. The kernel runs freely, up to a breakpoint on its way back.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use super::brake::Brake;
use super::driver::TRACE_TIMEOUT;
use super::records::Feed;
use super::{Driver, Stop, sample_of};
use crate::device::{Backing, Device, Feature, Program, Source};
use crate::guest::Vcpu;
use crate::sample::{CounterId, CounterSet, Ring};
use crate::spec::event::EventKind;
use crate::stats::Stats;
use crate::trace::{Plan, Resumed, Step, Stuck, Tracer, Watch};

/// How long the guest's interrupts wait for the next chance to come in.
const PARK_INTERVAL: Duration = Duration::from_millis(2);
/// They also wait for this many stops, so that a slow host still gets the program somewhere.
const PARK_STOPS: u32 = 16;
/// Counters that have stood still for this long are taken to start a new profile.
const PAUSE: Duration = Duration::from_millis(50);

/// What the exact source backs.
pub(crate) fn backing() -> Backing {
    use Feature::{
        Branches, Cycles, Instructions, Lbr, LbrCallStack, LbrCounters, Precise, RefCycles,
    };
    let features = [
        Cycles,
        RefCycles,
        Instructions,
        Branches,
        Precise,
        Lbr,
        LbrCallStack,
        LbrCounters,
    ];
    Backing {
        features: features.into_iter().collect(),
        general_counters: CounterId::MAX_GENERAL,
    }
}

/// Each counter's events.
#[derive(Clone, Debug, Default)]
struct Totals {
    /// `None` for a counter that never advances.
    kinds: [Option<EventKind>; CounterId::COUNT],
    totals: [u64; CounterId::COUNT],
    targets: [u64; CounterId::COUNT],
    /// The counters that run and can advance.
    running: CounterSet,
    /// What each was last set to count.
    programs: [Option<Program>; CounterId::COUNT],
    brake: Brake,
}

impl Totals {
    /// Counts `step`, and returns whether it overflows a counter.
    fn retire(&mut self, step: &Step) -> bool {
        let mut overflows = false;
        for index in self.running.iter().map(CounterId::index) {
            if self.kinds[index].and_then(|kind| step.causes(kind)) == Some(true) {
                self.totals[index] += 1;
                overflows |= self.totals[index] >= self.targets[index];
            }
        }
        overflows
    }

    /// Those of `due` whose overflow may be served.
    fn ripe(&self, due: CounterSet) -> CounterSet {
        let held = |counter: CounterId| self.brake.holds(counter, self.totals[counter.index()]);
        due.iter().filter(|counter| !held(*counter)).collect()
    }

    fn served(&mut self, counters: CounterSet) {
        for counter in counters.iter() {
            let index = counter.index();
            (self.brake).served(counter, self.totals[index], self.targets[index]);
        }
    }
}

impl Source for Totals {
    fn configure(&mut self, counter: CounterId, program: Option<&Program>) {
        let backed = |program: &&Program| {
            let kind = program.event.kind;
            // Which loads are slow is not known, so all of them can only be offered as samples.
            let seen = Step::default().causes(kind).is_some()
                && (kind != EventKind::LoadLatency || program.precise);
            if !seen && kind != EventKind::LoadLatencyAux {
                warn_once!(
                    "the guest counts an event that the exact source cannot see, so it reads zero: \
                     use the hardware source"
                );
            }
            seen && program.rings.user
        };
        self.kinds[counter.index()] = program.filter(backed).map(|program| program.event.kind);
        // Linux disables the selector at every timer tick, and enables it again as it was.
        if let Some(program) = program
            && self.programs[counter.index()].replace(*program) != Some(*program)
        {
            self.brake.release(counter);
        }
    }

    fn total(&mut self, counter: CounterId) -> u64 {
        self.totals[counter.index()]
    }

    fn overflow_at(&mut self, counter: CounterId, total: Option<u64>) {
        self.running.remove(counter);
        let index = counter.index();
        if let (Some(target), Some(_)) = (total, self.kinds[index]) {
            let precise = self.programs[index].is_some_and(|program| program.precise);
            self.targets[index] = (self.brake).delay(counter, precise, self.totals[index], target);
            self.running.insert(counter);
        }
    }
}

/// The `exact` source of one vCPU.
pub(crate) struct Exact {
    totals: Totals,
    feed: Feed,
    tracer: Tracer,
    /// When interrupts were last open, and the stops since.
    opened: Instant,
    stops: u32,
    /// When the vCPU was last sent on.
    sent: Option<Instant>,
    /// Whether it has been given more time since.
    reprieved: bool,
    /// When a counter was last seen running.
    counted: Instant,
    stats: Stats,
}

impl Exact {
    pub(crate) fn new(look_ahead: bool, feed: Feed) -> Self {
        let now = Instant::now();
        Self {
            totals: Totals::default(),
            feed,
            tracer: Tracer::new(look_ahead),
            opened: now,
            stops: 0,
            sent: None,
            reprieved: false,
            counted: now,
            stats: Stats::default(),
        }
    }

    fn lose(&mut self, device: &mut Device) {
        device.break_branches();
        warn_once!(
            "the guest ran code that the exact source could not follow, so its counts are too low; \
             one cause is threads that race on memory, which one vCPU rules out"
        );
    }

    /// Whether a kick leaves the vCPU to run on to its breakpoint.
    fn may_run_on(&mut self, now: Instant, vcpu: &dyn Vcpu) -> bool {
        if self.sent.is_none_or(|sent| now - sent < TRACE_TIMEOUT) {
            return true;
        }
        // A busy host may have held it up in a loop whose rounds the registers do not tell apart.
        let reprieve = !self.reprieved && self.tracer.is_on_course(vcpu.cpu());
        if reprieve {
            (self.sent, self.reprieved) = (None, true);
        }
        reprieve
    }

    /// Counts what has retired. Returns whether an overflow was served, or `None` if the vCPU is
    /// still on its way.
    fn count(&mut self, settle: bool, vcpu: &dyn Vcpu, device: &mut Device) -> Option<bool> {
        let sighting = self.tracer.observe(vcpu, settle)?;
        let recording = device.branch_filter().is_some();
        let mut overflowed = None;
        for step in sighting.steps {
            if self.totals.retire(step) {
                overflowed = Some(*step);
            }
            if let Some(branch) = step.branch().filter(|_| recording) {
                device.record_branch(&branch, &mut self.totals);
            }
        }
        if sighting.lost {
            self.lose(device);
        }
        let Some(step) = overflowed else {
            return Some(false);
        };
        device.sync(&mut self.totals);
        let ripe = self.totals.ripe(device.due());
        self.feed.serve_all(vcpu, device, &mut self.totals);
        let sample = sample_of(&step, self.totals.ripe(device.due()), vcpu, device);
        device.overflow(sample.counters, Some(&sample), vcpu, &mut self.totals);
        self.totals.served(ripe);
        Some(true)
    }

    fn proceed(&mut self, park: bool, vcpu: &dyn Vcpu, device: &mut Device) -> Result<(), Stuck> {
        let mut rehearsal = self.totals.clone();
        let plan = Plan {
            kernel: false,
            interruptible: park,
            is_last: &mut |step| rehearsal.retire(step),
        };
        let resumed = self.tracer.proceed(vcpu, plan)?;
        let gap = device.branch_filter().is_some_and(|filter| match resumed {
            Resumed::Directly => false,
            // The guest saves and restores a task's call stack itself.
            _ if filter.call_stack => false,
            Resumed::AfterKernel => filter.rings.kernel,
            Resumed::Elsewhere => true,
        });
        if gap {
            device.break_branches();
        }
        Ok(())
    }
}

impl Driver for Exact {
    fn source(&mut self) -> &mut dyn Source {
        &mut self.totals
    }

    fn entering(&mut self, now: Instant) -> std::io::Result<()> {
        self.sent.get_or_insert(now);
        Ok(())
    }

    fn stopped(&mut self, why: Stop, now: Instant, vcpu: &dyn Vcpu, device: &mut Device) {
        let was_running = self.tracer.is_running();
        let active = !self.totals.running.is_empty();
        if active {
            self.counted = now;
        } else if now - self.counted > PAUSE {
            self.totals.brake = Brake::default();
        }
        let uneventful = match why {
            Stop::Kick => !was_running || self.may_run_on(now, vcpu),
            Stop::Msr => self.tracer.is_waiting_for_return(),
            _ => false,
        };
        if uneventful || !active && self.tracer.is_idle() {
            return;
        }
        let Some(served) = self.count(why != Stop::Breakpoint, vcpu, device) else {
            return;
        };
        if !was_running {
            (self.opened, self.stops) = (now, 0);
        }
        self.stops += 1;

        // Counters stop for every interrupt handler, so breakpoints stay until ring 3 is next.
        let result = match why {
            Stop::Breakpoint | Stop::Pause if !active => return self.tracer.stop(),
            Stop::Msr | Stop::GuestTrap => self.tracer.wait_for_return(vcpu),
            _ => {
                let overdue = now - self.opened > PARK_INTERVAL && self.stops > PARK_STOPS;
                let interrupt_waits = served || overdue;
                let user = vcpu.cpu().ring == Ring::User;
                self.proceed(
                    user && (interrupt_waits || why != Stop::Breakpoint),
                    vcpu,
                    device,
                )
            }
        };
        if result.is_err() {
            self.stats.traces_lost += 1;
            self.lose(device);
            if self.tracer.wait_for_return(vcpu).is_err() {
                self.tracer.stop();
            }
        }
        (self.sent, self.reprieved) = (None, false);
    }

    fn suspend(&mut self, device: &mut Device) {
        if !self.totals.running.is_empty() {
            self.stats.traces_lost += 1;
            self.lose(device);
        }
        self.tracer.stop();
    }

    fn take_watch(&mut self) -> Option<Watch> {
        self.tracer.take_watch()
    }

    fn take_stats(&mut self) -> Stats {
        self.stats += self.tracer.take_stats();
        self.stats += self.feed.take_stats();
        std::mem::take(&mut self.stats)
    }
}
