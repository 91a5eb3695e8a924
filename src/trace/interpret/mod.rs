// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs ahead of a stopped vCPU, on a private copy of its registers and memory.
//!
//! Common instructions have their real semantics. Any other harmless one makes its outputs
//! unknown, and the run goes on until a branch or an address depends on one. It stops short of
//! whatever faults, leaves the ring, exits to the hypervisor or synchronises with another CPU.
//!
//! The result is a forecast. The interpreter sees neither other CPUs and devices, nor protection
//! keys, unmasked floating-point exceptions or an instruction set that the CPU lacks, so the caller
//! checks [`Known`] against the vCPU, and [`Interpreter::is_outdated`], before it believes a step.

mod ahead;
pub(crate) mod alu;
mod cache;
mod commit;
mod compile;
mod compile_vector;
mod execute;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod known;
mod op;
mod overlay;
mod strings;
#[cfg(test)]
mod tests;
mod uses;
mod vector;
mod ymm;

use std::ops::Range;

use self::ahead::Ahead;
use self::cache::Cache;
pub(crate) use self::commit::{Executor, Served, Server, after_wrmsr};
use self::execute::Execution;
pub(crate) use self::known::Known;
use self::op::Place;
use self::overlay::Overlay;
use self::ymm::Vector;
use super::step::{Step, Touch};
use crate::guest::{Cpu, Linear};
use crate::sample::Ring;
use crate::spec::x86::{CR0_EM, CR0_TS, RFLAGS_AC, RFLAGS_TF};

/// Forecasts the steps of one vCPU. Only [`Interpreter::new`] allocates.
pub(crate) struct Interpreter {
    cache: Cache,
    overlay: Overlay,
    known: Known,
    vectors: [Vector; 16],
    /// The vCPU at the start, for what no interpreted instruction changes.
    cpu: Cpu,
    pc: u64,
    runs: bool,
    touched: [Range<u64>; 2],
}

impl Interpreter {
    pub(crate) fn new() -> Self {
        Self {
            cache: Cache::new(),
            overlay: Overlay::new(),
            known: Known::default(),
            vectors: [Vector::UNKNOWN; 16],
            cpu: Cpu::default(),
            pc: 0,
            runs: false,
            touched: [0..0, 0..0],
        }
    }

    /// Begins a forecast at `cpu`, in constant time.
    pub(crate) fn start(&mut self, cpu: &Cpu) {
        let traps = match cpu.ring {
            Ring::Kernel => RFLAGS_TF,
            Ring::User => RFLAGS_TF | RFLAGS_AC,
        };
        self.runs = cpu.bitness == 64 && cpu.cs_base == 0 && cpu.registers.rflags & traps == 0;
        self.overlay.start(cpu);
        self.known = Known::new(&cpu.registers);
        // Reading them from the vCPU would take a system call.
        self.vectors = [Vector::UNKNOWN; 16];
        self.touched = [0..0, 0..0];
        (self.cpu, self.pc) = (*cpu, cpu.rip);
    }

    /// Interprets one instruction. `None` stops before it, and changes nothing.
    pub(crate) fn step(&mut self, memory: &Linear) -> Option<Step> {
        if !self.runs {
            return None;
        }
        self.overlay.next_step();
        let op = self.cache.get(self.pc, &mut self.overlay, memory).ok()?;
        if op.uses_fpu && self.cpu.paging.cr0 & (CR0_TS | CR0_EM) != 0 {
            return None;
        }
        let machine = &mut Ahead {
            vectors: &mut self.vectors,
            overlay: &mut self.overlay,
            memory,
        };
        let mut execution = Execution::new(op, self.pc, &self.cpu, &mut self.known, machine)?;
        let first = [execution.load.start, execution.store.start];
        execution.run().ok()?;

        let Execution {
            load,
            store,
            following,
            target,
            ..
        } = execution;
        let touch = |place: &Place, range: &Range<u64>, address| {
            if place.size == 0 || range.is_empty() {
                Touch::None
            } else {
                Touch::At(address)
            }
        };
        let step = Step {
            pc: self.pc,
            next: target.unwrap_or(following),
            len: op.len,
            ring: self.cpu.ring,
            next_ring: self.cpu.ring,
            kind: op.kind,
            taken: target.is_some(),
            load: touch(&op.load, &load, first[0]),
            store: touch(&op.store, &store, first[1]),
        };
        (self.pc, self.touched) = (step.next, [load, store]);
        Some(step)
    }

    /// The linear addresses that the last step read or wrote.
    pub(crate) fn touched(&self) -> &[Range<u64>] {
        let [load, store] = &self.touched;
        let first = usize::from(load.is_empty());
        let count = usize::from(!store.is_empty() && store != load);
        &self.touched[first..1 + count]
    }

    /// Whether another CPU or a device has changed memory that `steps` read. The vCPU must have
    /// stopped at their end.
    pub(crate) fn is_outdated(&self, memory: &Linear, steps: Range<usize>) -> bool {
        (self.overlay).is_outdated(memory, steps.start as u32..steps.end as u32)
    }

    /// The registers after the last step.
    pub(crate) fn known(&self) -> Known {
        self.known
    }
}
