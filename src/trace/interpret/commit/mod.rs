// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs a vCPU's kernel code in its place, so that what the code does really happens.
//!
//! It runs only integer instructions, with interrupts closed, on [ordinary RAM](ram). It stops before
//! any other, and before any fault. So each place where it stops is a state that the vCPU could have
//! reached by itself, and another vCPU sees the same loads and stores, in the same order.

mod blocks;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod plain;
mod ram;
#[cfg(test)]
mod tests;

use vm_memory::GuestMemory;

use self::blocks::{Blocks, End, System};
use self::plain::State;
use self::ram::Ram;
use super::execute::Execution;
use super::known::Known;
use super::op::Op;
use crate::guest::{Cpu, Linear, Physical, PmuAccess};
use crate::sample::Ring;
use crate::spec::x86::{
    CR4_CET, CR4_LASS, CR4_PKS, RAX, RCX, RDX, RFLAGS_IF, RFLAGS_RF, RFLAGS_TF, RSP,
};

/// The most instructions from one trap to the next, and in all. A block may end a little later.
const MOST_STEPS_TO_TRAP: usize = 1024;
const MOST_STEPS: usize = 16_384;

/// What a [`Server`] has made of a trap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Served {
    /// It has retired, and a read has given this value.
    GoOn(u64),
    /// The same, and the run ends after it.
    Last(u64),
    /// It has had no effect, and is left for the vCPU.
    Refused,
}

/// The hypervisor's part in a run.
pub(crate) trait Server {
    fn serve(&mut self, pc: u64, trap: PmuAccess) -> Served;

    /// The guest's time-stamp counter.
    fn tsc(&mut self) -> Option<u64>;
}

/// The address that follows the next instruction of `cpu`, if that is a WRMSR.
pub(crate) fn after_wrmsr(cpu: &Cpu, memory: &dyn Physical) -> Option<u64> {
    let mut code = [0; 3];
    let len = Linear::new(memory, cpu.paging).fetch(cpu.rip, &mut code, Ring::Kernel);
    match blocks::system(&code[..len])? {
        (System::Wrmsr, len) => Some(cpu.rip.wrapping_add(len.into())),
        _ => None,
    }
}

/// Stands in for one vCPU, between two of its runs. Only [`Executor::new`] allocates.
pub(crate) struct Executor {
    blocks: Blocks,
}

impl Executor {
    pub(crate) fn new() -> Self {
        let blocks = Blocks::new();
        Self { blocks }
    }

    /// Whether `cpu` is in a state that the executor knows all the rules of.
    pub(crate) fn suits(cpu: &Cpu) -> bool {
        (cpu.ring, cpu.bitness) == (Ring::Kernel, 64)
            && cpu.registers.rflags & (RFLAGS_IF | RFLAGS_TF) == 0
            && cpu.paging.cr4 & (CR4_CET | CR4_PKS | CR4_LASS) == 0
            // An older processor would refuse some instructions, or take them for others.
            && is_x86_feature_detected!("bmi2")
    }

    /// Carries `cpu` on, for as long as `server` takes its traps. Returns the instructions that retired, with one for each repetition.
    pub(crate) fn run<M: GuestMemory>(
        &mut self,
        cpu: &mut Cpu,
        memory: &M,
        server: &mut dyn Server,
    ) -> usize {
        if !Self::suits(cpu) {
            return 0;
        }
        self.blocks.start();
        let mut run = Run {
            state: State::new(cpu),
            ram: Ram::new(memory, cpu.paging),
            steps: 0,
            limit: MOST_STEPS_TO_TRAP,
            cpu: *cpu,
        };
        run.all(&mut self.blocks, server);
        let Run { state, steps, .. } = run;
        if steps > 0 {
            (cpu.rip, cpu.registers) = (state.pc, state.registers());
            cpu.registers.rflags &= !RFLAGS_RF;
        }
        steps
    }
}

struct Run<'a, M: GuestMemory> {
    /// For the registers that no instruction changes.
    cpu: Cpu,
    state: State,
    ram: Ram<'a, M>,
    /// The instructions that have retired, and the number at which the run ends.
    steps: usize,
    limit: usize,
}

/// Each method returns `None` if it has stopped before an instruction.
impl<M: GuestMemory> Run<'_, M> {
    #[inline(never)]
    fn all(&mut self, blocks: &mut Blocks, server: &mut dyn Server) -> Option<()> {
        'blocks: while self.steps < self.limit {
            let (ops, end) = blocks.get(self.state.pc, &mut self.ram)?;
            for op in ops {
                let taken = op.run(&mut self.state, &mut self.ram)?;
                self.steps += 1;
                if taken {
                    continue 'blocks;
                }
            }
            match end {
                End::Open => continue,
                End::Other(op) => self.other(op)?,
                End::System(system, len) => self.system(*system, *len, server)?,
                End::Stop => return None,
            }
            self.steps += 1;
        }
        Some(())
    }

    #[inline(never)]
    fn other(&mut self, op: &Op) -> Option<()> {
        let mut known = Known::new(&self.state.registers());
        let mut execution =
            Execution::new(op, self.state.pc, &self.cpu, &mut known, &mut self.ram)?;
        execution.run().ok()?;
        self.state.pc = execution.target.unwrap_or(execution.following);
        self.state.set_registers(&known.values());
        Some(())
    }

    #[inline(never)]
    fn system(&mut self, system: System, len: u8, server: &mut dyn Server) -> Option<()> {
        let mut registers = self.state.registers();
        let [eax, ecx, edx] = [RAX, RCX, RDX].map(|number| registers.general[number] as u32);
        let read = match system {
            System::NoEffect => None,
            System::Pushf => {
                let top = registers.general[RSP].wrapping_sub(8);
                self.ram.write(top, 8, registers.rflags & !RFLAGS_RF)?;
                registers.general[RSP] = top;
                None
            }
            System::Rdtsc => Some(server.tsc()?),
            System::Rdmsr => Some(self.trap(PmuAccess::Rdmsr(ecx), server)?),
            System::Rdpmc => Some(self.trap(PmuAccess::Rdpmc(ecx), server)?),
            System::Wrmsr => {
                let value = u64::from(edx) << 32 | u64::from(eax);
                self.trap(PmuAccess::Wrmsr(ecx, value), server)?;
                None
            }
        };
        if let Some(value) = read {
            (registers.general[RAX], registers.general[RDX]) = (value & 0xffff_ffff, value >> 32);
        }
        self.state.set_registers(&registers);
        self.state.pc = self.state.pc.wrapping_add(len.into());
        Some(())
    }

    fn trap(&mut self, trap: PmuAccess, server: &mut dyn Server) -> Option<u64> {
        let (value, limit) = match server.serve(self.state.pc, trap) {
            Served::GoOn(value) => (value, MOST_STEPS.min(self.steps + MOST_STEPS_TO_TRAP)),
            Served::Last(value) => (value, 0),
            Served::Refused => return None,
        };
        self.limit = limit;
        Some(value)
    }
}
