// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Takes one vCPU into the copy of its address space, and brings it back.

use zerocopy::IntoBytes;

use super::layout::{self, BASE, BUDGETS, RESUME, linear};
use super::marks::Reason;
use super::memory::TranslatorMemory;
use super::outcome::{Ending, Left, Needs, Start};
use super::pages::Guest;
use super::spaces::{Doubt, Spaces};
use super::stay::Stay;
use super::tally::{Allowance, KINDS, number_of};
use super::{flags, history};
use crate::guest::{Context, Cpu, Linear, SystemCalls, Vcpu};
use crate::sample::{BranchKind, Ring};
use crate::spec::event::EventKind;
use crate::spec::x86::{RAX, RDI, RFLAGS_AC, RFLAGS_TF};
use crate::trace::Step;

/// Linux's system calls that write to the descriptor in RDI: `write`, `pwrite64`, `writev`, `pwritev`
/// and `pwritev2`.
const WRITES: [u64; 5] = [1, 18, 20, 296, 328];
const STANDARD_ERROR: u64 = 2;
/// The debug registers that the RDPMC trap and the end of a stay leave to the guest.
const MOST_WATCHPOINTS: usize = 2;

pub(crate) struct Translator {
    memory: TranslatorMemory,
    /// Made when they are first needed.
    spaces: Option<Spaces>,
    stay: Option<Stay>,
    doubt: Doubt,
    /// Read again after each switch of tasks.
    system_calls: Option<SystemCalls>,
    /// Where the vCPU last stopped by itself, and why.
    stopped: Option<(u64, Reason)>,
    counted: [u64; KINDS.len()],
}

impl Translator {
    pub(crate) fn new(memory: TranslatorMemory) -> Self {
        Self {
            memory,
            spaces: None,
            stay: None,
            doubt: Doubt::Contents,
            system_calls: None,
            stopped: None,
            counted: [0; KINDS.len()],
        }
    }

    /// Says that another task may have run.
    pub(crate) fn distrust(&mut self) {
        (self.doubt, self.system_calls) = (Doubt::Contents, None);
    }

    /// Takes note of `steps` that the program has run itself.
    pub(crate) fn follow(&mut self, steps: &[Step]) {
        if steps
            .last()
            .is_some_and(|step| step.kind == Some(BranchKind::Far))
        {
            self.doubt = Doubt::Contents;
        }
    }

    /// The events of `kind` in the last stay.
    pub(crate) fn counted(&self, kind: EventKind) -> u64 {
        number_of(kind).map_or(0, |number| self.counted[number])
    }

    /// Readies a copy for `program`, which `vcpu` runs or is about to return to.
    pub(crate) fn start(&mut self, vcpu: &dyn Vcpu, program: &Cpu, needs: &Needs) -> Start {
        self.try_start(vcpu, program, needs).unwrap_or(Start::Never)
    }

    fn try_start(&mut self, vcpu: &dyn Vcpu, program: &Cpu, needs: &Needs) -> Option<Start> {
        let reason = self
            .stopped
            .take()
            .filter(|(pc, _)| *pc == program.rip)
            .map(|(_, reason)| reason);
        let traps = program.registers.rflags & (RFLAGS_TF | RFLAGS_AC) != 0;
        let has_odd_depth = needs
            .branches
            .is_some_and(|filter| !filter.depth.is_power_of_two());
        if program.bitness != 64 || traps || has_odd_depth {
            return None;
        }
        let (allowance, mut style) = Allowance::of(needs)?;
        style.watched = watchpoints(vcpu)? != 0;
        self.system_calls = self.system_calls.or_else(|| SystemCalls::of(vcpu));
        let system_calls =
            (self.system_calls).filter(|calls| calls.selectors(Ring::User) == program.selectors)?;
        if matches!(reason, Some(Reason::Fault | Reason::Unusual)) {
            return Some(Start::AfterOneStep);
        }

        if self.spaces.is_none() {
            self.spaces = self.memory.lease().map(Spaces::new);
        }
        let (spaces, guest) = (self.spaces.as_mut()?, guest(&self.memory, vcpu, program));
        spaces.select(
            style,
            std::mem::replace(&mut self.doubt, Doubt::Mappings),
            guest,
        );
        let Some(entry) = spaces.entry(program.rip, reason, false, guest) else {
            return Some(Start::AfterOneStep);
        };
        let (space, part) = spaces.current()?;
        let detour = layout::detour(part, entry, (vcpu.cpu(), program), guest.memory)?;
        part.write(BUDGETS, allowance.budgets().as_bytes());
        if let Some(filter) = &space.out.style.branches {
            history::reset(filter, part);
        }
        self.stay = Some(Stay {
            cr3: detour.cr3,
            origin: *vcpu.cpu(),
            program: *program,
            system_calls,
            allowance,
        });
        Some(Start::Copy(detour))
    }

    /// If `vcpu` has stopped only for want of a block, copies that. Returns the instruction pointer and
    /// the stack pointer with which the stay goes on.
    pub(crate) fn go_on(&mut self, vcpu: &dyn Vcpu) -> Option<(u64, u64)> {
        let stay = self
            .stay
            .as_ref()
            .filter(|stay| stay.cr3 == vcpu.cpu().paging.cr3)?;
        let spaces = self.spaces.as_mut()?;
        let (space, part) = spaces.current()?;
        let stop = stay.stop(vcpu.cpu(), space, part);
        let mark = stop
            .mark
            .filter(|mark| stop.by_itself && mark.reason == Reason::Missing)?;
        let entry = spaces.entry(
            stop.pc,
            None,
            mark.in_rax,
            guest(&self.memory, vcpu, &stay.program),
        )?;
        let (space, part) = spaces.current()?;
        let offset = if mark.in_rax {
            space.first_check(stop.pc)
        } else {
            entry
        };
        Some((
            linear(RESUME),
            layout::set_frame(part, offset, &stop.registers),
        ))
    }

    /// Ends the stay of `vcpu`. `None` if it is not in the copy.
    pub(crate) fn leave(&mut self, vcpu: &dyn Vcpu) -> Option<Left> {
        let cpu = vcpu.cpu();
        let stay = self.stay.take().filter(|stay| stay.cr3 == cpu.paging.cr3)?;
        if Stay::has_not_begun(cpu) {
            self.counted = [0; KINDS.len()];
            return Some(Left {
                context: Context::of(&stay.origin),
                ending: Ending::Kernel,
                pc: stay.program.rip,
                history: None,
            });
        }
        let (space, part) = self.spaces.as_ref()?.current()?;
        let stop = stay.stop(cpu, space, part);
        let (mut program, mut mark) = (stay.program_at(&stop, part), stop.mark.unwrap_or_default());
        if mark.flags_lost {
            let memory = Linear::new(vcpu.physical(), program.paging);
            mark.owed[0] += i8::from(flags::complete(&mut program, &memory).is_some());
        }
        self.counted = stay.allowance.spent(part.read(BUDGETS), mark.owed);
        let history = (space.out.style.branches.as_ref())
            .map(|filter| history::read(filter, &space.out.sites, (mark.unlogged, stop.pc), part));

        let reason = stop.by_itself.then_some(mark.reason);
        let page_fault = stop.page_fault.filter(|_| reason == Some(Reason::Fault));
        let (context, ending) = match reason {
            _ if stop.mark.is_none() => (Context::of(&program), Ending::Strayed),
            Some(Reason::SystemCall) => {
                let general = program.registers.general;
                if WRITES.contains(&general[RAX]) && general[RDI] > STANDARD_ERROR {
                    self.doubt = Doubt::Contents;
                }
                let context = stay.system_calls.enter(&program);
                (
                    context,
                    Ending::SystemCall(system_call(program.rip, context.rip)),
                )
            }
            _ => page_fault
                .and_then(|fault| fault.deliver(&program, vcpu.physical(), &stay.system_calls))
                .map_or((Context::of(&program), Ending::Program), |context| {
                    (context, Ending::Kernel)
                }),
        };
        if reason == Some(Reason::Unusual) {
            self.doubt = Doubt::Contents;
        }
        let stopped = reason.filter(|_| matches!(ending, Ending::Program | Ending::Strayed));
        self.stopped = stopped.map(|reason| (program.rip, reason));
        Some(Left {
            context,
            ending,
            pc: program.rip,
            history,
        })
    }
}

/// The number of the guest's watchpoints, if they all fire in a copy as they would in the program.
///
/// A copy stores to the program's addresses. It also reads its code, and executes at other addresses.
fn watchpoints(vcpu: &dyn Vcpu) -> Option<usize> {
    let breakpoints = vcpu.breakpoints();
    let mut set = breakpoints.iter().flatten();
    let count = set.clone().count();
    let fits = set.all(|set| {
        set.watched(false).is_none() && set.watched(true).is_some_and(|bytes| bytes.end <= BASE)
    });
    (fits && count <= MOST_WATCHPOINTS).then_some(count)
}

fn guest<'a>(memory: &'a TranslatorMemory, vcpu: &'a dyn Vcpu, program: &Cpu) -> Guest<'a> {
    Guest {
        memory: vcpu.physical(),
        paging: program.paging,
        witnesses: memory.witnesses(),
    }
}

fn system_call(pc: u64, entry_point: u64) -> Step {
    Step {
        pc,
        next: entry_point,
        len: SystemCalls::LEN,
        ring: Ring::User,
        next_ring: Ring::Kernel,
        kind: Some(BranchKind::Far),
        taken: true,
        ..Step::default()
    }
}
