// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Follows a vCPU from breakpoint to breakpoint.

use std::time::Duration;

use super::breakpoints::{due, may_fire_after, nearest};
use super::forecast::{Forecast, Hop, watched};
use super::predict::{Prediction, Predictor, sets_resume_flag};
use super::returns::Returns;
use super::route::Trigger;
use super::step::Step;
use super::watch::Watch;
use crate::guest::{Cpu, Frame, Vcpu};
use crate::sample::{Branch, BranchKind, Ring};
use crate::spec::x86::{PTE_ADDRESS, VECTOR_GP};
use crate::stats::Stats;

/// How long a traced vCPU may miss its breakpoint. The next kick after that ends the wait.
pub(crate) const TRACE_TIMEOUT: Duration = Duration::from_millis(20);

/// How the tracer is to go on.
pub(crate) struct Plan<'a> {
    /// Follow ring 0 too, rather than wait for its return.
    pub(crate) kernel: bool,
    /// Let pending interrupts in first. Only ring 3 can do that.
    pub(crate) interruptible: bool,
    /// Says, for each step in turn, whether the vCPU has to stop after it.
    pub(crate) is_last: &'a mut dyn FnMut(&Step) -> bool,
}

/// How the steps to come relate to those before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resumed {
    /// Nothing ran in between, or nothing has resumed yet.
    Directly,
    /// Only the kernel ran in between, and it returns to where ring 3 left.
    AfterKernel,
    Elsewhere,
}

/// The tracer cannot tell where the vCPU goes next.
#[derive(Debug)]
pub(crate) struct Stuck;

/// What the vCPU did since it was last seen.
#[derive(Debug, Default)]
pub(crate) struct Sighting<'a> {
    /// What retired. The vCPU's registers are as the last step left them, unless `faulted`.
    pub(crate) steps: &'a [Step],
    /// The instruction after `steps` took the vCPU into a fault handler.
    pub(crate) faulted: bool,
    /// That transfer, if the vCPU is still at the handler's entry.
    pub(crate) fault: Option<Branch>,
    /// The vCPU left the predicted path, and ran unseen.
    pub(crate) lost: bool,
}

/// A stretch that the vCPU runs with interrupts blocked.
#[derive(Clone, Copy, Debug)]
struct Leg {
    from: Cpu,
    /// The kernel's last instruction, if that has to run first.
    via: Option<u64>,
    /// `None` if a fault is expected, or if the vCPU only has to reach `from`.
    hop: Option<Hop>,
    /// The handler of an expected fault.
    handler: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "a box would allocate at every step"
)]
enum Phase {
    Idle,
    /// Stopped, and yet to be sent on.
    Seen,
    /// Interrupts are open. Nothing in ring 3 can run before a breakpoint fires.
    Waiting {
        parked: bool,
    },
    Running(Leg),
}

/// Where a vCPU is found, on a [`Leg`].
enum Found {
    Underway,
    /// At its start, or further on at this position of the forecast.
    OnPath(Option<usize>),
    OffPath,
}

/// Follows one vCPU.
pub(crate) struct Tracer {
    predictor: Predictor,
    forecast: Forecast,
    returns: Returns,
    phase: Phase,
    /// The address and address space at which ring 3 is expected to resume.
    resume: Option<(u64, u64)>,
    seen_compat: bool,
    watch: Option<Watch>,
    stats: Stats,
}

impl Tracer {
    pub(crate) fn new(look_ahead: bool) -> Self {
        Self {
            predictor: Predictor::new(),
            forecast: Forecast::new(look_ahead),
            returns: Returns::default(),
            phase: Phase::Idle,
            resume: None,
            seen_compat: false,
            watch: None,
            stats: Stats::default(),
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    pub(crate) fn is_waiting_for_return(&self) -> bool {
        matches!(self.phase, Phase::Waiting { parked: false })
    }

    /// Whether the vCPU runs with interrupts blocked.
    pub(crate) fn is_running(&self) -> bool {
        matches!(self.phase, Phase::Running(_))
    }

    /// Whether `cpu` is in a state that the stretch under way passes through.
    pub(crate) fn is_on_course(&self, cpu: &Cpu) -> bool {
        matches!(self.phase, Phase::Running(Leg { hop: Some(hop), .. })
            if self.forecast.fitting(hop, cpu).next().is_some())
    }

    /// The breakpoints to use from the vCPU's present state on, if they were just chosen.
    pub(crate) fn take_watch(&mut self) -> Option<Watch> {
        self.watch.take()
    }

    pub(crate) fn take_stats(&mut self) -> Stats {
        std::mem::take(&mut self.stats)
    }

    pub(crate) fn stop(&mut self) {
        (self.phase, self.resume) = (Phase::Idle, None);
        self.forecast.clear();
        self.watch = Some(Watch::default());
    }

    /// Looks at the vCPU, which a breakpoint has stopped unless it has to `settle` where it is.
    /// `None` says that it is still on its way, which is never the answer in the second case.
    pub(crate) fn observe(&mut self, vcpu: &dyn Vcpu, settle: bool) -> Option<Sighting<'_>> {
        let Phase::Running(leg) = self.phase else {
            return Some(Sighting::default());
        };
        let mut sighting = Sighting::default();
        let spoilt = |position| self.forecast.is_spoilt(position, &vcpu.linear());
        let position = match self.find(&leg, vcpu, settle, &mut sighting) {
            Found::Underway => return None,
            Found::OnPath(position) if !position.is_some_and(spoilt) => position,
            Found::OnPath(_) | Found::OffPath => {
                self.stats.traces_lost += 1;
                self.stats.forecasts_rejected += u64::from(self.forecast.looks_ahead());
                self.forecast.reject();
                (self.resume, sighting.lost) = (None, true);
                None
            }
        };
        self.phase = Phase::Seen;
        sighting.steps = position.map_or(&[], |position| self.forecast.advance(position));
        self.stats.instructions_traced += sighting.steps.len() as u64;
        if let Some(step) = sighting.steps.last() {
            let resume = match step.next_ring {
                Ring::User => step.next,
                Ring::Kernel => step.pc.wrapping_add(step.len.into()),
            };
            self.resume = Some((resume, leg.from.paging.cr3 & PTE_ADDRESS));
        }
        Some(sighting)
    }

    fn find(&self, leg: &Leg, vcpu: &dyn Vcpu, settle: bool, sighting: &mut Sighting) -> Found {
        let (cpu, memory) = (vcpu.cpu(), vcpu.linear());
        let here = |address| Some(cpu.pc()) == address;
        let locate = |cpu: &Cpu| match leg.hop {
            _ if Some(cpu.pc()) == leg.via => Found::OnPath(None),
            Some(hop) => (self.forecast.locate(&leg.from, hop, cpu))
                .map_or(Found::OffPath, |position| Found::OnPath(Some(position))),
            None if cpu.pc() == leg.from.pc() => Found::OnPath(None),
            None => Found::OffPath,
        };
        let last_step = leg.hop.map(|hop| self.forecast.last_step(hop));
        // After a return, a branch to itself has run only if the registers show that.
        if leg.via.is_some()
            && here(Some(leg.from.pc()))
            && cpu.registers.general == leg.from.registers.general
            && here(last_step.map(|step| step.next))
        {
            return Found::OnPath(None);
        }
        if here(last_step.map(|step| step.next)) || here(leg.via) || here(Some(leg.from.pc())) {
            // Only a repeated instruction, or a stray breakpoint, stops a vCPU short of its goal.
            return match (leg.hop, locate(cpu)) {
                (Some(hop), _) if !settle && self.forecast.is_at(hop.end, cpu) => {
                    Found::OnPath(Some(hop.end))
                }
                (_, found) => found,
            };
        }
        let faults = [self.returns.page_fault, cpu.handler(&memory, VECTOR_GP)];
        if here(leg.handler) || faults.into_iter().any(here) {
            let frame = Frame::of_fault(&memory, cpu);
            let before = frame.and_then(|frame| cpu.after_return(&memory, &frame));
            let before = before.filter(|_| faults.into_iter().any(here));
            sighting.faulted = true;
            sighting.fault = Some(Branch {
                from: before.unwrap_or(leg.from).pc(),
                to: cpu.pc(),
                kind: Some(BranchKind::Far),
                ..Branch::default()
            });
            return before.map_or(Found::OnPath(None), |before| locate(&before));
        }
        if cpu.ring == Ring::Kernel && leg.from.ring == Ring::User {
            if !settle && !here(self.returns.iret) {
                return Found::Underway;
            }
            // Some other exception came. Only after a single step is it clear where.
            sighting.faulted = true;
            let single = leg.hop.is_some() && !self.forecast.looks_ahead();
            return if single {
                Found::OnPath(None)
            } else {
                Found::OffPath
            };
        }
        locate(cpu)
    }

    /// Chooses where the vCPU stops next.
    pub(crate) fn proceed(&mut self, vcpu: &dyn Vcpu, plan: Plan) -> Result<Resumed, Stuck> {
        self.wake(vcpu);
        let cpu = vcpu.cpu();
        let (from, via) = match cpu.ring {
            Ring::User if plan.interruptible => return self.wait(Some(cpu)),
            Ring::Kernel if !plan.kernel => match self.returns.user_state(vcpu) {
                Some(user) => (user, Some(cpu.pc())),
                None => return self.wait(None),
            },
            _ => (*cpu, None),
        };
        self.seen_compat |= from.bitness != 64;
        let mut leg = Leg {
            from,
            via,
            hop: None,
            handler: None,
        };
        if via.is_some() || !self.forecast.goes_on_from(&from) {
            leg.handler = self.look_ahead(vcpu, &from, plan)?;
        }
        leg.hop = self.forecast.next_hop().map(|hop| {
            // QEMU drops the resume flag in a return, so a breakpoint where that lands may fire at
            // once. The registers need not tell that from the end of a round.
            let lands_on_it = via.is_some()
                && hop.trigger == Trigger::Code
                && self.forecast.last_step(hop).next == from.pc();
            match lands_on_it {
                true => self.forecast.shortest_hop(),
                false => hop,
            }
        });
        let (code, data) = leg.hop.map_or((leg.handler, None), |hop| {
            let step = self.forecast.last_step(hop);
            match hop.trigger {
                Trigger::Code => (Some(step.next), None),
                Trigger::Data => (None, watched(step)),
            }
        });
        let breakpoints = vcpu.breakpoints();
        let due = due(&breakpoints, &from);
        self.phase = Phase::Running(leg);
        self.watch = Some(Watch {
            needed: [code, self.returns.page_fault, None],
            data,
            wanted: [self.returns.iret.filter(|_| from.ring == Ring::User), None],
            guests_first: due.or_else(|| nearest(&breakpoints, self.forecast.final_step()?)),
            block_interrupts: true,
            stop_here: due.is_some() && via.is_none(),
        });

        Ok(self.resume_at(&from, via.is_some()))
    }

    fn resume_at(&mut self, from: &Cpu, after_kernel: bool) -> Resumed {
        let position = Some((from.pc(), from.paging.cr3 & PTE_ADDRESS));
        match std::mem::replace(&mut self.resume, position) {
            _ if !after_kernel => Resumed::Directly,
            expected if expected == position => Resumed::AfterKernel,
            _ => Resumed::Elsewhere,
        }
    }

    /// The state of the program that the vCPU runs, or to which its next instruction returns.
    pub(crate) fn program(&mut self, vcpu: &dyn Vcpu) -> Option<Cpu> {
        self.wake(vcpu);
        match vcpu.cpu().ring {
            Ring::User => Some(*vcpu.cpu()),
            Ring::Kernel => self.returns.user_state(vcpu),
        }
    }

    /// Lets another follow that `program` for a while.
    pub(crate) fn hand_over(&mut self, vcpu: &dyn Vcpu, program: &Cpu) -> Resumed {
        self.phase = Phase::Seen;
        self.forecast.clear();
        self.resume_at(program, vcpu.cpu().ring == Ring::Kernel)
    }

    /// That while is over, and the program's next instruction is at `pc`.
    pub(crate) fn take_over(&mut self, pc: u64) {
        self.resume = self.resume.map(|(_, root)| (pc, root));
    }

    /// The guest may have started another kernel while it was not followed.
    fn wake(&mut self, vcpu: &dyn Vcpu) {
        if self.is_idle() {
            self.returns.refresh(vcpu);
        }
    }

    /// Makes a new forecast. If the next instruction will fault instead, returns its handler.
    fn look_ahead(&mut self, vcpu: &dyn Vcpu, cpu: &Cpu, plan: Plan) -> Result<Option<u64>, Stuck> {
        let memory = vcpu.linear();
        let (is_last, breakpoints) = (plan.is_last, vcpu.breakpoints());
        self.forecast.look_ahead(cpu, &memory, &mut |step| {
            is_last(step) | may_fire_after(&breakpoints, step)
        });
        self.stats.forecasts += u64::from(self.forecast.looks_ahead());
        if self.forecast.next_hop().is_some() {
            return Ok(None);
        }
        match self.predictor.predict(vcpu, cpu) {
            Prediction::Step(step) => {
                is_last(&step);
                let trigger = match sets_resume_flag(&memory, cpu, &step) {
                    true => Trigger::Data,
                    false => Trigger::Code,
                };
                self.forecast.in_one_hop(&[step], trigger);
                Ok(None)
            }
            Prediction::Pair(first, second) => {
                _ = is_last(&first) | is_last(&second);
                self.forecast.in_one_hop(&[first, second], Trigger::Code);
                Ok(None)
            }
            Prediction::Fault(vector) => cpu.handler(&memory, vector).map(Some).ok_or(Stuck),
            Prediction::Unknown => Err(Stuck),
        }
    }

    /// Lets the vCPU, which is in the kernel or about to enter it, run until it returns to ring 3.
    pub(crate) fn wait_for_return(&mut self, vcpu: &dyn Vcpu) -> Result<(), Stuck> {
        self.wake(vcpu);
        self.wait(None).map(drop)
    }

    /// Opens interrupts until the kernel returns, or until `parked` is about to run on.
    fn wait(&mut self, parked: Option<&Cpu>) -> Result<Resumed, Stuck> {
        let returns = self.returns;
        let iret = Some(returns.iret.ok_or(Stuck)?);
        let compat = returns.compat_sysret;
        self.phase = Phase::Waiting {
            parked: parked.is_some(),
        };
        self.watch = Some(Watch {
            needed: match parked {
                Some(cpu) if cpu.bitness == 64 => [iret, returns.sysret, Some(cpu.pc())],
                Some(cpu) => [iret, compat, Some(cpu.pc())],
                None => [iret, returns.sysret, compat.filter(|_| self.seen_compat)],
            },
            data: None,
            wanted: [compat, None],
            guests_first: None,
            block_interrupts: false,
            stop_here: parked.is_some(),
        });
        Ok(Resumed::Directly)
    }
}
