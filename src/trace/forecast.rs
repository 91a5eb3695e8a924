// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The steps that a vCPU is expected to take, and how far along them it has been seen.

use super::fingerprint::Fingerprint;
use super::interpret::Interpreter;
use super::route::{Route, Trigger};
use super::step::{Step, Touch};
use crate::guest::{Cpu, Linear};
use crate::spec::x86::RFLAGS_RF;

/// The most steps in a forecast.
const LONGEST: usize = 12_288;
const SHORTEST: usize = 256;
/// About as many steps take as long to interpret as one exit takes.
const STEPS_PER_EXIT: usize = 64;
/// Single steps after a rejection, as whatever spoilt that forecast may spoil the next.
const STEPS_AFTER_REJECTION: u32 = 256;

/// The way to the next stop.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hop {
    pub(super) end: usize,
    pub(super) trigger: Trigger,
}

/// A list of steps. Position `n` is the state after `n` of them.
pub(super) struct Forecast {
    interpreter: Option<Interpreter>,
    route: Route,
    steps: Vec<Step>,
    /// The registers after each step.
    marks: Vec<Fingerprint>,
    /// The position at which the vCPU was last seen, and the stops that it took to get there.
    position: usize,
    hops: usize,
    /// Whether the steps end only because there are enough of them.
    open_ended: bool,
    budget: usize,
    wary_for: u32,
}

impl Forecast {
    /// Without `look_ahead`, each forecast is one step that the caller supplies.
    pub(super) fn new(look_ahead: bool) -> Self {
        let capacity = if look_ahead { LONGEST } else { 2 };
        Self {
            interpreter: look_ahead.then(Interpreter::new),
            route: Route::new(capacity),
            steps: Vec::with_capacity(capacity),
            marks: Vec::with_capacity(capacity),
            position: 0,
            hops: 0,
            open_ended: false,
            budget: LONGEST,
            wary_for: 0,
        }
    }

    pub(super) fn clear(&mut self) {
        if self.steps.len() > SHORTEST / 2 {
            // In a loop that takes a stop for each round, looking far ahead is wasted work.
            let paid_off = self.position >= self.hops * STEPS_PER_EXIT;
            let wanted = if paid_off { LONGEST } else { 2 * self.position };
            self.budget = wanted.clamp(SHORTEST, LONGEST);
        }
        self.steps.clear();
        self.marks.clear();
        self.route.clear();
        (self.position, self.hops, self.open_ended) = (0, 0, false);
    }

    /// The vCPU did not do as forecast.
    pub(super) fn reject(&mut self) {
        self.wary_for = STEPS_AFTER_REJECTION;
        self.clear();
    }

    /// Whether there is more to it than what the real registers tell.
    pub(super) fn looks_ahead(&self) -> bool {
        self.steps.len() > 1 && self.marks[0] != Fingerprint::default()
    }

    /// Interprets from `cpu` on, up to a step that `is_last`. It may find no step at all.
    pub(super) fn look_ahead(
        &mut self,
        cpu: &Cpu,
        memory: &Linear,
        is_last: &mut dyn FnMut(&Step) -> bool,
    ) {
        self.clear();
        self.wary_for = self.wary_for.saturating_sub(1);
        let Some(interpreter) = self.interpreter.as_mut().filter(|_| self.wary_for == 0) else {
            return;
        };
        interpreter.start(cpu);
        while let Some(step) = interpreter.step(memory) {
            let touched = interpreter.touched();
            // A wider access may be masked, or be cut short.
            let narrow = touched.iter().all(|range| range.end - range.start <= 8);
            self.route
                .push(step.next, watched(&step).filter(|_| narrow), touched);
            self.steps.push(step);
            self.marks.push(interpreter.known().fingerprint());
            if is_last(&step) {
                break;
            }
            if self.steps.len() == self.budget {
                self.open_ended = true;
                break;
            }
        }
        self.route.finish();
    }

    /// Gives `steps` to a forecast that has none. The vCPU can stop only after the last.
    pub(super) fn in_one_hop(&mut self, steps: &[Step], trigger: Trigger) {
        self.route.in_one_hop(steps.len() as u16, trigger);
        self.steps.extend(steps);
        self.marks.resize(steps.len(), Fingerprint::default());
    }

    pub(super) fn final_step(&self) -> Option<&Step> {
        self.steps.last()
    }

    /// Whether the rest of the steps start at `cpu`, and are better than a new look.
    pub(super) fn goes_on_from(&self, cpu: &Cpu) -> bool {
        let Some(hop) = self.next_hop().filter(|_| self.position > 0) else {
            return false;
        };
        // A new look may see the end of a loop that this one stops in.
        let stalls = self.open_ended
            && hop.end - self.position < STEPS_PER_EXIT
            && self.position >= self.hops * STEPS_PER_EXIT;
        !stalls && self.is_at(self.position, cpu)
    }

    pub(super) fn next_hop(&self) -> Option<Hop> {
        (self.position < self.steps.len()).then(|| {
            let (end, trigger) = self.route.hop(self.position);
            Hop { end, trigger }
        })
    }

    /// A hop to the nearest place where the vCPU can stop.
    pub(super) fn shortest_hop(&self) -> Hop {
        Hop {
            end: if self.looks_ahead() {
                self.position + 1
            } else {
                self.steps.len()
            },
            trigger: Trigger::Code,
        }
    }

    pub(super) fn last_step(&self, hop: Hop) -> &Step {
        &self.steps[hop.end - 1]
    }

    /// Whether `cpu` is in the state forecast for `position`, which is not the first.
    pub(super) fn is_at(&self, position: usize, cpu: &Cpu) -> bool {
        self.steps[position - 1].next == cpu.pc()
            && self.marks[position - 1].matches(&cpu.registers)
    }

    /// The positions on `hop`, after its start, whose state `cpu` is in.
    pub(super) fn fitting(&self, hop: Hop, cpu: &Cpu) -> impl Iterator<Item = usize> {
        (self.position + 1..=hop.end).filter(|position| self.is_at(*position, cpu))
    }

    /// The position of `cpu`, which set out from `start` on `hop`, if exactly one fits.
    pub(super) fn locate(&self, start: &Cpu, hop: Hop, cpu: &Cpu) -> Option<usize> {
        let unmoved = cpu.pc() == start.pc() && cpu.registers.general == start.registers.general;
        // The resume flag lasts until the first instruction is done. That instruction may also be a
        // repeated one, which changes registers before it is.
        let first = self.steps[self.position];
        let repeats =
            cpu.pc() == first.pc && hop.end == self.position + 1 && first.next != first.pc;
        if repeats || unmoved && cpu.registers.rflags & RFLAGS_RF != 0 {
            return Some(self.position);
        }
        let later = self.fitting(hop, cpu);
        let mut fits = unmoved.then_some(self.position).into_iter().chain(later);
        match (fits.next(), fits.next()) {
            (Some(only), None) => Some(only),
            // With the flag clear, the breakpoint at the start would have fired at once.
            (Some(_), Some(end)) if end == hop.end && hop.trigger == Trigger::Code => Some(end),
            (Some(_), Some(_)) => None,
            (None, _) => {
                // In the middle of a repeated instruction, only its address is as forecast.
                let positions = self.position..hop.end;
                let mut at = positions.filter(|position| self.steps[*position].pc == cpu.pc());
                let interrupted = cpu.registers.rflags & RFLAGS_RF != 0;
                at.next().filter(|_| interrupted && at.next().is_none())
            }
        }
    }

    /// Whether the vCPU may have come to `position` by another way, as memory has changed under it.
    pub(super) fn is_spoilt(&self, position: usize, memory: &Linear) -> bool {
        let steps = self.position..position;
        let outdated = |interpreter: &Interpreter| interpreter.is_outdated(memory, steps.clone());
        self.looks_ahead() && !steps.is_empty() && self.interpreter.as_ref().is_some_and(outdated)
    }

    /// Moves on to `position`, and returns the steps in between.
    pub(super) fn advance(&mut self, position: usize) -> &[Step] {
        self.hops += 1;
        &self.steps[std::mem::replace(&mut self.position, position)..position]
    }
}

/// The address on which a watchpoint stops the vCPU after `step`.
pub(super) fn watched(step: &Step) -> Option<u64> {
    match (step.load, step.store) {
        (Touch::At(address), _) | (_, Touch::At(address)) => Some(address),
        _ => None,
    }
}
