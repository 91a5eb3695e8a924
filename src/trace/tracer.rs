// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Follows a vCPU from breakpoint to breakpoint.

use super::predict::{Prediction, Predictor};
use super::returns::Returns;
use super::{Step, Watch};
use crate::guest::{Cpu, Frame, Vcpu};
use crate::sample::{Branch, BranchKind, Ring};
use crate::spec::x86::{PTE_ADDRESS, RFLAGS_RF, VECTOR_GP};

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
    /// The instruction at `from` runs, with interrupts blocked.
    Running {
        from: Cpu,
        /// The kernel's last instruction, if that has to run first.
        via: Option<u64>,
        /// `None` if a fault is expected, or if the vCPU only has to reach `from`.
        step: Option<Step>,
        /// The handler of an expected fault.
        handler: Option<u64>,
    },
}

/// Follows one vCPU.
pub(crate) struct Tracer {
    predictor: Predictor,
    returns: Returns,
    phase: Phase,
    retired: Option<Step>,
    /// The address and address space at which ring 3 is expected to resume.
    resume: Option<(u64, u64)>,
    seen_compat: bool,
    watch: Option<Watch>,
}

impl Tracer {
    pub(crate) fn new() -> Self {
        Self {
            predictor: Predictor::new(),
            returns: Returns::default(),
            phase: Phase::Idle,
            retired: None,
            resume: None,
            seen_compat: false,
            watch: None,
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
        matches!(self.phase, Phase::Running { .. })
    }

    /// The breakpoints to use from the vCPU's present state on, if they were just chosen.
    pub(crate) fn take_watch(&mut self) -> Option<Watch> {
        self.watch.take()
    }

    pub(crate) fn stop(&mut self) {
        (self.phase, self.resume) = (Phase::Idle, None);
        self.watch = Some(Watch::default());
    }

    /// Looks at the stopped vCPU. `None` says that it is still on its way, which is never the
    /// answer if it has to `settle` here.
    pub(crate) fn observe(&mut self, vcpu: &dyn Vcpu, settle: bool) -> Option<Sighting<'_>> {
        let Phase::Running {
            from,
            via,
            step,
            handler,
        } = self.phase
        else {
            return Some(Sighting::default());
        };
        let (cpu, memory) = (vcpu.cpu(), vcpu.linear());
        let pc = cpu.pc();
        let here = |address| Some(pc) == address;
        // An instruction that jumps to itself has run once the resume flag is clear.
        let waits = cpu.registers.rflags & RFLAGS_RF != 0;
        let mut sighting = Sighting::default();
        self.retired = step.filter(|step| pc == step.next && !(pc == step.pc && waits));
        if let Some(step) = self.retired {
            let resume = match step.next_ring {
                Ring::User => step.next,
                Ring::Kernel => step.pc.wrapping_add(step.len.into()),
            };
            self.resume = Some((resume, from.paging.cr3 & PTE_ADDRESS));
            sighting.steps = self.retired.as_slice();
        } else if pc == from.pc() || here(via) {
            let only_had_to_arrive = step.is_none() && handler.is_none() && pc == from.pc();
            if !settle && !only_had_to_arrive {
                return None;
            }
        } else if cpu.ring == Ring::Kernel {
            let entered = [
                handler,
                self.returns.page_fault,
                cpu.handler(&memory, VECTOR_GP),
            ];
            let at_entry = entered.into_iter().any(here);
            if !at_entry && !settle && !here(self.returns.iret) {
                return None;
            }
            let frame = Frame::of_fault(&memory, cpu).filter(|_| at_entry && !here(handler));
            sighting.faulted = true;
            sighting.lost = match frame {
                Some(frame) => frame.rip != from.rip && Some(frame.rip) != via,
                None => !at_entry && (from.ring == Ring::Kernel || step.is_none()),
            };
            sighting.fault = at_entry.then(|| Branch {
                from: from.pc(),
                to: pc,
                kind: Some(BranchKind::Far),
                ..Branch::default()
            });
        } else if settle {
            sighting.lost = true;
        } else {
            return None;
        }
        if sighting.lost {
            self.resume = None;
        }
        self.phase = Phase::Seen;
        Some(sighting)
    }

    /// Chooses where the vCPU stops next.
    pub(crate) fn proceed(&mut self, vcpu: &dyn Vcpu, plan: Plan) -> Result<Resumed, Stuck> {
        if self.is_idle() {
            self.returns.refresh(vcpu);
        }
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
        let (mut step, handler) = match self.predictor.predict(vcpu, &from) {
            Prediction::Step(step) => (Some(step), None),
            Prediction::Fault(vector) => (
                None,
                Some(cpu.handler(&vcpu.linear(), vector).ok_or(Stuck)?),
            ),
            Prediction::Unknown => return Err(Stuck),
        };
        let target = step.map(|step| step.next).or(handler);
        if via.is_some() && target == Some(from.pc()) && from.registers.rflags & RFLAGS_RF == 0 {
            step = None;
        }
        if let Some(step) = &step {
            (plan.is_last)(step);
        }
        self.phase = Phase::Running {
            from,
            via,
            step,
            handler,
        };
        self.watch = Some(Watch {
            needed: [target, self.returns.page_fault, None],
            wanted: [self.returns.iret.filter(|_| from.ring == Ring::User), None],
            block_interrupts: true,
            stop_here: false,
        });

        let position = Some((from.pc(), from.paging.cr3 & PTE_ADDRESS));
        Ok(match std::mem::replace(&mut self.resume, position) {
            _ if via.is_none() => Resumed::Directly,
            expected if expected == position => Resumed::AfterKernel,
            _ => Resumed::Elsewhere,
        })
    }

    /// Lets the vCPU, which is in the kernel or about to enter it, run until it returns to ring 3.
    pub(crate) fn wait_for_return(&mut self, vcpu: &dyn Vcpu) -> Result<(), Stuck> {
        if self.is_idle() {
            self.returns.refresh(vcpu);
        }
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
            wanted: [compat, None],
            block_interrupts: false,
            stop_here: parked.is_some(),
        });
        Ok(Resumed::Directly)
    }
}
