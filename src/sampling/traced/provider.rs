// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Leads the vCPU from a kick to its sample.

use std::time::{Duration, Instant};

use super::retired::Retired;
use super::risk::Risk;
use super::search::{Goal, SPREAD, Search};
use crate::device::{Device, Overflow};
use crate::sampling::provider::{Answer, Provider, Stop, Stopped};
use crate::spec::event::EventKind;
use crate::spec::x86::RFLAGS_IF;
use crate::stats::Stats;
use crate::trace::{Plan, Resumed, Step, Stuck, TRACE_TIMEOUT, Tracer, Watch, straight_line};

/// When its cycles are up, IBS tags one of the operations that are dispatched together next.
const DISPATCH_WIDTH: u32 = 6;

/// How long a trace waits for the kernel to return. Interrupts are open meanwhile.
const KERNEL_TIMEOUT: Duration = Duration::from_millis(100);

/// A trace under way.
struct Trace {
    search: Search,
    /// Where the kick found the vCPU, and whether with its interrupts closed.
    origin: u64,
    closed: bool,
    /// Whether it has run on although no forecast reached the sample.
    ran_on: bool,
    /// When the vCPU was last seen to make progress.
    progressed: Instant,
    /// The instruction that left the vCPU's registers as they are.
    last: Option<Step>,
}

/// What a new forecast holds for a search.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outlook {
    /// It reaches the sample.
    Found,
    /// It reaches the limit of the trace first.
    Spent,
    /// It ends before either.
    Open,
    /// It enters or leaves the kernel, which may run another task next.
    ChangesRing,
}

/// The tracer as a provider of samples.
pub(crate) struct Traced {
    tracer: Tracer,
    trace: Option<Trace>,
    risk: Risk,
    rng: fastrand::Rng,
}

impl Traced {
    pub(crate) fn new(look_ahead: bool) -> Self {
        Self {
            tracer: Tracer::new(look_ahead),
            trace: None,
            risk: Risk::new(),
            rng: fastrand::Rng::with_seed(0),
        }
    }

    /// Whether the vCPU runs only as far as a breakpoint, with interrupts blocked.
    pub(crate) fn is_running(&self) -> bool {
        self.tracer.is_running()
    }

    pub(crate) fn is_tracing(&self) -> bool {
        self.trace.is_some()
    }

    pub(crate) fn take_watch(&mut self) -> Option<Watch> {
        self.tracer.take_watch()
    }

    fn start(&mut self, overflow: &Overflow, guest: &mut Stopped) -> Trace {
        let spread = match overflow.program.event.kind {
            // The group ends with a branch, so the sample stays in the function.
            EventKind::IbsOp {
                counts_cycles: true,
            } => straight_line(guest.vcpu, DISPATCH_WIDTH),
            _ => SPREAD,
        };
        let origin = guest.vcpu.cpu().pc();
        guest.device.break_branches();
        Trace {
            search: Search::new(*overflow, origin, self.rng.u32(..spread)),
            origin,
            closed: guest.vcpu.cpu().registers.rflags & RFLAGS_IF == 0,
            ran_on: false,
            progressed: guest.now,
            last: None,
        }
    }

    /// Takes in what the vCPU has done, and sends it on.
    fn follow(&mut self, trace: &mut Trace, guest: &mut Stopped) -> Answer {
        let timeout = match self.tracer.is_running() {
            true => TRACE_TIMEOUT,
            false => KERNEL_TIMEOUT,
        };
        let overdue = match guest.why {
            Stop::Kick if guest.now - trace.progressed <= timeout => return Answer::Later,
            Stop::Kick => true,
            Stop::Breakpoint => false,
            Stop::GuestTrap | Stop::Msr | Stop::Pause => return self.abandon(trace, guest.device),
        };
        let Some(sighting) = self.tracer.observe(guest.vcpu, overdue) else {
            return Answer::Later;
        };
        let mut found = false;
        for step in sighting.steps {
            if let Some(branch) = step.branch() {
                guest.device.record_branch(&branch, guest.source);
            }
            found = trace.search.retire(step);
            trace.progressed = guest.now;
        }
        trace.last = sighting.steps.last().copied().filter(|_| !sighting.faulted);
        let unseen_fault = sighting.faulted && sighting.fault.is_none();
        if sighting.lost || overdue || trace.search.follows_kernel() && unseen_fault {
            return self.abandon(trace, guest.device);
        }
        if let Some(fault) = sighting.fault {
            guest.device.record_branch(&fault, guest.source);
        }
        match trace.last {
            Some(_) if found => self.take(trace, guest),
            _ if trace.search.is_spent() => self.skid(trace, guest),
            _ => self.proceed(trace, guest),
        }
    }

    /// Sends the vCPU towards the sample, or takes the sample where it stands.
    fn proceed(&mut self, trace: &mut Trace, guest: &mut Stopped) -> Answer {
        let mut planned = self.plan(&trace.search, guest);
        // A switch of tasks would have touched the LBR, so a signal handler starts or ends.
        if let (Ok((Resumed::Elsewhere, _)), Goal::Instruction(_)) = (&planned, trace.search.goal) {
            guest.device.break_branches();
            trace.search.settle_at = 0;
            planned = self.plan(&trace.search, guest);
        }
        let (outlook, candidate) = match planned {
            Ok((Resumed::Elsewhere, _)) => return self.abandon(trace, guest.device),
            Ok((_, None)) => return Answer::Later,
            Ok((_, Some(forecast))) => forecast,
            Err(Stuck) => (Outlook::Spent, trace.search.candidate),
        };
        let search = &mut trace.search;
        let runs_on = match (outlook, search.goal) {
            (Outlook::Found, _) | (Outlook::Open, Goal::Event(_)) => return Answer::Later,
            (Outlook::Spent, _) => false,
            (Outlook::Open | Outlook::ChangesRing, _) => {
                self.risk.allows(trace.origin, trace.closed)
            }
        };
        let stands = search.seen == 0 || trace.last.is_some();
        match candidate.filter(|_| !runs_on) {
            Some(position) if position == search.seen && stands => self.take(trace, guest),
            Some(position) if position > search.seen => {
                search.settle_at = position;
                match self.plan(search, guest) {
                    Ok(_) => Answer::Later,
                    Err(Stuck) => self.abandon(trace, guest.device),
                }
            }
            _ if outlook == Outlook::Spent => self.skid(trace, guest),
            _ => {
                trace.ran_on = true;
                Answer::Later
            }
        }
    }

    /// Has the tracer choose the next stop. If that took a new forecast, also returns its outlook,
    /// and the search's last candidate in it.
    #[allow(clippy::type_complexity, reason = "the caller takes it apart at once")]
    fn plan(
        &mut self,
        search: &Search,
        guest: &Stopped,
    ) -> Result<(Resumed, Option<(Outlook, Option<u32>)>), Stuck> {
        let (mut trial, mut outlook) = (search.clone(), None);
        let plan = Plan {
            kernel: search.follows_kernel(),
            interruptible: false,
            is_last: &mut |step| {
                let now = match trial.retire(step) {
                    true => Outlook::Found,
                    false if trial.is_spent() => Outlook::Spent,
                    false if step.ring != step.next_ring => Outlook::ChangesRing,
                    false => Outlook::Open,
                };
                *outlook.insert(now) != Outlook::Open
            },
        };
        let resumed = self.tracer.proceed(guest.vcpu, plan)?;
        Ok((resumed, outlook.map(|outlook| (outlook, trial.candidate))))
    }

    /// Takes the fair sample at which the vCPU stands.
    fn take(&mut self, trace: &Trace, guest: &Stopped) -> Answer {
        self.risk.found(trace.origin, trace.ran_on);
        Self::answer(trace, guest)
    }

    /// The fair instruction has not come back, so the sample skids to where the vCPU stands.
    fn skid(&mut self, trace: &Trace, guest: &mut Stopped) -> Answer {
        if !trace.last.is_some_and(|step| trace.search.allows(&step)) {
            return self.abandon(trace, guest.device);
        }
        self.risk.lost(trace.origin);
        Self::answer(trace, guest)
    }

    fn answer(trace: &Trace, guest: &Stopped) -> Answer {
        let sample = |step| Retired(step).sample(&trace.search.overflow, guest.vcpu);
        trace
            .last
            .map(sample)
            .map_or(Answer::Nothing, Answer::Sample)
    }

    fn abandon(&mut self, trace: &Trace, device: &mut Device) -> Answer {
        self.risk.lost(trace.origin);
        device.break_branches();
        Answer::Pass
    }
}

impl Provider for Traced {
    fn ask(&mut self, overflow: &Overflow, guest: &mut Stopped) -> Answer {
        let (answer, mut trace) = match self.trace.take() {
            Some(mut trace) => (self.follow(&mut trace, guest), trace),
            None if !overflow.request.precise && overflow.request.branches.is_none() => {
                return Answer::Nothing;
            }
            None if !guest.vcpu.is_traceable() => return Answer::Pass,
            None => {
                let mut trace = self.start(overflow, guest);
                (self.proceed(&mut trace, guest), trace)
            }
        };
        if trace.progressed == guest.now {
            // The time that a forecast takes is not the vCPU's.
            trace.progressed = guest.now.max(Instant::now());
        }
        match answer {
            Answer::Later => self.trace = Some(trace),
            _ => self.tracer.stop(),
        }
        answer
    }

    fn cancel(&mut self, device: &mut Device) {
        self.trace = None;
        self.tracer.stop();
        device.break_branches();
    }

    fn take_stats(&mut self) -> Stats {
        self.tracer.take_stats()
    }
}
