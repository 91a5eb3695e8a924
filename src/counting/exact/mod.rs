// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts what ring 3 executes, by following all of it.
//!
//! The vCPU runs ring 3 with interrupts blocked, from one breakpoint to the next, so whatever it
//! retires has been seen. Interrupts come in only while it is parked on a breakpoint at its own next
//! instruction. The kernel runs freely, up to a breakpoint on its way back.
//!
//! Until an overflow is near, the vCPU runs the translator's copy between two such stops instead.

mod counts;
mod interrupts;
#[cfg(test)]
mod tests;

use std::time::Instant;

use counts::{Counts, Totals};
use interrupts::{Interrupts, Occasion};

use super::driver::Driver;
use super::unmeasured::EventWarnings;
use crate::device::{Backing, Device, Feature, Source};
use crate::guest::{Context, Cpu, Detour, Vcpu};
use crate::sample::{CounterId, Ring};
use crate::sampling::{Retired, Sampler, Stop, Stopped};
use crate::spec::event::EventKind;
use crate::stats::Stats;
use crate::trace::{Plan, Resumed, Step, Stuck, TRACE_TIMEOUT, Tracer, Watch};
use crate::translate::{Ending, Left, Needs, Start, Translator};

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

/// The `exact` source of one vCPU.
pub(crate) struct Exact {
    counts: Counts,
    sampler: Sampler,
    tracer: Tracer,
    translator: Option<Translator>,
    /// The way into the copy, until the adapter takes it.
    detour: Option<Detour>,
    /// How the vCPU has come out of the copy, until that stop is served.
    left: Option<Left>,
    interrupts: Interrupts,
    /// When the vCPU was last sent on.
    sent: Option<Instant>,
    /// Whether it has been given more time since.
    reprieved: bool,
    stats: Stats,
}

impl Exact {
    pub(crate) fn new(sampler: Sampler, look_ahead: bool, warnings: EventWarnings) -> Self {
        Self {
            counts: Counts {
                totals: Totals::default(),
                warnings,
            },
            sampler,
            tracer: Tracer::new(look_ahead),
            translator: None,
            detour: None,
            left: None,
            interrupts: Interrupts::new(),
            sent: None,
            reprieved: false,
            stats: Stats::default(),
        }
    }

    pub(crate) fn with_translator(self, translator: Option<Translator>) -> Self {
        Self { translator, ..self }
    }

    fn lose(&mut self, device: &mut Device) {
        self.distrust();
        device.break_branches();
        self.counts.warnings.log.once(
            "the guest ran code that the exact source could not follow, so its counts are too low; \
             one cause is threads that race on memory, which one vCPU rules out",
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

    fn distrust(&mut self) {
        if let Some(translator) = &mut self.translator {
            translator.distrust();
        }
    }

    /// Takes in what the vCPU has done in the copy, besides counting. Returns a step that ended that.
    fn come_back(&mut self, left: Left, device: &mut Device) -> Option<Step> {
        if let Some(history) = left.history {
            device.keep_branches(history.kept);
            for branch in &history.added {
                device.record_branch(branch, &mut self.counts);
            }
        }
        let step = match left.ending {
            Ending::SystemCall(step) => Some(step),
            Ending::Program | Ending::Kernel => None,
            Ending::Strayed => {
                self.stats.traces_lost += 1;
                self.lose(device);
                None
            }
        };
        self.tracer
            .take_over(left.pc + step.map_or(0, |step| step.len.into()));
        self.stats.instructions_in_copies += u64::from(step.is_some());
        step
    }

    /// Counts what has retired, under the tracer or as the `last` step in the copy. Returns whether an
    /// overflow was served, or `None` if the vCPU is still on its way.
    fn count(
        &mut self,
        (why, now): (Stop, Instant),
        last: Option<Step>,
        vcpu: &dyn Vcpu,
        device: &mut Device,
    ) -> Option<bool> {
        let sighting = self.tracer.observe(vcpu, why != Stop::Breakpoint)?;
        let recording = device.branch_filter().is_some();
        let mut overflowed = None;
        for step in sighting.steps.iter().chain(&last) {
            if self.counts.totals.retire(step) {
                overflowed = Some(*step);
            }
            if let Some(branch) = step.branch().filter(|_| recording) {
                device.record_branch(&branch, &mut self.counts);
            }
        }
        if let Some(translator) = &mut self.translator {
            translator.follow(sighting.steps);
        }
        if sighting.lost {
            self.lose(device);
        }
        let Some(step) = overflowed else {
            return Some(false);
        };
        let source = &mut self.counts;
        let guest = &mut Stopped {
            why,
            now,
            vcpu,
            device,
            source,
        };
        self.sampler.serve_all(guest, &mut Retired(step));
        Some(true)
    }

    /// Readies the copy, if the vCPU may go on there.
    fn try_copy(&mut self, vcpu: &dyn Vcpu, device: &Device) -> Option<(Start, Cpu)> {
        // The copy does not know the events between two branches.
        let translator = self.translator.as_mut().filter(|_| !device.logs_counts())?;
        let (program, totals) = (self.tracer.program(vcpu)?, &self.counts.totals);
        let mut needs = Needs {
            branches: device.branch_filter(),
            ..Needs::default()
        };
        for (index, kind) in totals.running_kinds() {
            needs.counters[index] = Some((kind, totals.until_overflow(index)));
        }
        Some((translator.start(vcpu, &program, &needs), program))
    }

    /// Sends the vCPU on. If it is to `park`, interrupts come in first.
    fn proceed(
        &mut self,
        why: Stop,
        park: bool,
        vcpu: &dyn Vcpu,
        device: &mut Device,
    ) -> Result<(), Stuck> {
        if self.interrupts.in_handler && !park && self.tracer.program(vcpu).is_some() {
            self.interrupts.returning(vcpu);
        }
        let parks_next = self.interrupts.come_in_next();
        // The VMM may look at a vCPU that it has stopped, so only a breakpoint leads into the copy.
        let may_copy = why == Stop::Breakpoint && !park && !parks_next;
        let start = may_copy.then(|| self.try_copy(vcpu, device)).flatten();
        let resumed = if let Some((Start::Copy(detour), program)) = start {
            self.detour = Some(detour);
            self.tracer.hand_over(vcpu, &program)
        } else {
            let one_step = parks_next
                || matches!(start, Some((Start::AfterOneStep, _)))
                || why != Stop::Breakpoint && self.translator.is_some();
            let mut rehearsal = self.counts.totals;
            let plan = Plan {
                kernel: false,
                interruptible: park,
                is_last: &mut |step| rehearsal.retire(step) || one_step,
            };
            self.tracer.proceed(vcpu, plan)?
        };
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
        &mut self.counts
    }

    fn entering(&mut self, now: Instant) -> std::io::Result<()> {
        self.sent.get_or_insert(now);
        Ok(())
    }

    fn stopped(&mut self, why: Stop, now: Instant, vcpu: &dyn Vcpu, device: &mut Device) {
        let was_in_copy = self.left.is_some();
        let last = self
            .left
            .take()
            .and_then(|left| self.come_back(left, device));
        if matches!(why, Stop::Msr | Stop::Pause) {
            self.distrust();
        }
        let was_running = self.tracer.is_running() || was_in_copy;
        let active = !self.counts.totals.running.is_empty();
        let source = &mut self.counts;
        self.sampler.observe(&mut Stopped {
            why,
            now,
            vcpu,
            device,
            source,
        });
        let uneventful = match why {
            Stop::Kick => !was_in_copy && (!was_running || self.may_run_on(now, vcpu)),
            Stop::Msr => self.tracer.is_waiting_for_return(),
            _ => false,
        };
        if uneventful || !active && self.tracer.is_idle() {
            return;
        }
        let Some(served) = self.count((why, now), last, vcpu, device) else {
            return;
        };
        self.interrupts.in_handler |= served && device.has_pmi();
        let is_limited = |counter| device.backlog(counter).skips_periods();
        let occasion = Occasion {
            now,
            in_ring_3: vcpu.cpu().ring == Ring::User,
            was_blocked: was_running,
            is_urgent: served || why != Stop::Breakpoint,
            is_crowded: served && device.running().iter().any(is_limited)
                || was_in_copy && why == Stop::Kick,
        };
        let park = self.interrupts.come_in(&occasion, &self.counts.totals);

        // Counters stop for every interrupt handler, so breakpoints stay until ring 3 is next.
        let result = match why {
            Stop::Breakpoint | Stop::Pause if !active => return self.tracer.stop(),
            Stop::Msr | Stop::GuestTrap => self.tracer.wait_for_return(vcpu),
            _ => self.proceed(why, park, vcpu, device),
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
        if !self.counts.totals.running.is_empty() {
            self.stats.traces_lost += 1;
            self.lose(device);
        }
        self.tracer.stop();
    }

    fn take_watch(&mut self) -> Option<Watch> {
        self.tracer.take_watch()
    }

    fn take_detour(&mut self) -> Option<Detour> {
        self.detour.take()
    }

    fn extend_detour(&mut self, vcpu: &dyn Vcpu) -> Option<(u64, u64)> {
        self.translator.as_mut()?.go_on(vcpu)
    }

    fn end_detour(&mut self, vcpu: &dyn Vcpu) -> Option<Context> {
        let translator = self.translator.as_mut()?;
        let Some(left) = translator.leave(vcpu) else {
            // An INIT or the VMM has given the vCPU another state, whose interrupts must not wait.
            self.stats.traces_lost += 1;
            self.tracer.stop();
            return None;
        };
        let context = self.left.insert(left).context;
        let totals = &mut self.counts.totals;
        for (index, kind) in totals.running_kinds() {
            totals.totals[index] += translator.counted(kind);
        }
        self.stats.instructions_in_copies += translator.counted(EventKind::Instructions);
        Some(context)
    }

    fn take_stats(&mut self) -> Stats {
        self.stats += self.tracer.take_stats();
        self.stats += self.sampler.take_stats();
        std::mem::take(&mut self.stats)
    }
}
