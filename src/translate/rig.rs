// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A program with its translator, and the interpreter as its processor.

use std::collections::VecDeque;

use vm_memory::GuestAddress;
use zerocopy::IntoBytes;

use super::layout::{FRAME, linear};
use super::tally::KINDS;
use super::{Ending, Left, Needs, Start, Translator, TranslatorMemory};
use crate::guest::{Cpu, Detour, Frame, Vcpu};
use crate::sample::{Branch, BranchFilter, Recorded, Ring};
use crate::spec::x86::{PAGE_SIZE, PTE_USER, PTE_WRITABLE, RBX, RDI, RFLAGS_IF, RSI, RSP};
use crate::testing::machine::{USER_SELECTORS, machine};
use crate::testing::vcpu::FakeVcpu;
use crate::trace::fuzz::Processor;

/// Two pages of code, and after them one of data.
pub(super) const DATA: u64 = 2 * PAGE_SIZE;
/// The guest-physical address of the translator's memory.
pub(super) const MEMORY: u64 = 1 << 30;

/// Where a program's code has come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// A library, whose header is in the page before.
    File,
    /// It is writable.
    RunTime,
}

pub(super) struct Rig {
    pub(super) vcpu: FakeVcpu,
    pub(super) translator: Translator,
    /// For each of [`KINDS`] that is counted, the events from one overflow to the next.
    pub(super) periods: [Option<u64>; KINDS.len()],
    pub(super) filter: Option<BranchFilter>,
    /// The events of each kind so far, and the branch stack, youngest first.
    pub(super) counts: [u64; KINDS.len()],
    pub(super) branches: VecDeque<Branch>,
    processor: Processor,
}

/// The header of a library whose code is in its second and third page.
pub(super) fn file_header() -> Vec<u8> {
    let file = [0x02_464c_457f, 0, 3, 0, 64, 0, 0, 2];
    let segments = [
        [4 << 32 | 1, 0, 0, 0, 64, 0, 0],
        [5 << 32 | 1, 0, PAGE_SIZE, 0, DATA, 0, 0],
    ];
    [file.as_slice(), segments.as_flattened()]
        .concat()
        .as_bytes()
        .to_vec()
}

impl Rig {
    /// The program's pages are at `base`.
    pub(super) fn new(base: u64, origin: Origin) -> Self {
        let (mut vcpu, memory) = (machine(), TranslatorMemory::new(MEMORY, 1).unwrap());
        let size = TranslatorMemory::SIZE_PER_VCPU;
        let (_, region) = (memory
            .guest_memory()
            .remove_region(GuestAddress(MEMORY), size))
        .unwrap();
        vcpu.memory = vcpu.memory.insert_region(region).unwrap();
        let code = if origin == Origin::File {
            0
        } else {
            PTE_WRITABLE
        };
        for (page, flags) in [(0, code), (PAGE_SIZE, code), (DATA, PTE_WRITABLE)] {
            vcpu.map(base + page, PTE_USER | flags);
        }
        if origin == Origin::File {
            vcpu.map(base - PAGE_SIZE, PTE_USER);
            vcpu.poke(base - PAGE_SIZE, &file_header());
        }
        let cpu = &mut vcpu.cpu;
        (cpu.ring, cpu.selectors) = (Ring::User, USER_SELECTORS);
        (cpu.rip, cpu.registers.rflags) = (base, RFLAGS_IF | 2);
        for (pointer, offset) in [(RBX, 0x100), (RSI, 0x200), (RDI, 0x600), (RSP, 0xf00)] {
            cpu.registers.general[pointer] = base + DATA + offset;
        }
        Self {
            vcpu,
            translator: Translator::new(memory),
            periods: [Some(1 << 47); KINDS.len()],
            filter: None,
            counts: Default::default(),
            branches: VecDeque::new(),
            processor: Processor::new(),
        }
    }

    fn record(&mut self, branch: Branch) {
        let Some(filter) = self.filter else { return };
        match filter.records(&branch) {
            Some(Recorded::Pushed) => self.branches.push_front(branch),
            Some(Recorded::Popped) => _ = self.branches.pop_front(),
            None => {}
        }
        self.branches.truncate(filter.depth.into());
    }

    /// Runs one of the program's own instructions.
    pub(super) fn step(&mut self) -> Option<()> {
        let step = self.processor.commit(&mut self.vcpu)?;
        for (count, kind) in self.counts.iter_mut().zip(KINDS) {
            *count += u64::from(step.causes(kind) == Some(true));
        }
        step.branch()
            .into_iter()
            .for_each(|branch| self.record(branch));
        Some(())
    }

    fn to_overflow(&self, number: usize) -> Option<u64> {
        self.periods[number].map(|period| period - self.counts[number] % period)
    }

    pub(super) fn needs(&self) -> Needs {
        let counter = |number| Some((*KINDS.get(number)?, self.to_overflow(number)?));
        Needs {
            counters: std::array::from_fn(counter),
            branches: self.filter,
        }
    }

    pub(super) fn start(&mut self) -> Start {
        (self.translator).start(&self.vcpu, &self.vcpu.cpu, &self.needs())
    }

    /// Takes an exception to the copy's handler, with its frame at offset `frame`.
    pub(super) fn raise(&mut self, detour: Detour, frame: u32, code: u64) {
        let Cpu { rip, registers, .. } = self.vcpu.cpu;
        let words = [
            code,
            rip,
            0x33,
            registers.rflags,
            registers.general[RSP],
            0x2b,
        ];
        // This fails if the tables are damaged.
        _ = self
            .vcpu
            .linear()
            .write(linear(frame - 8), words.as_bytes());
        let cpu = &mut self.vcpu.cpu;
        (cpu.rip, cpu.ring, cpu.registers.rflags) = (detour.handler, Ring::Kernel, 2);
        cpu.registers.general[RSP] = linear(frame - 8);
    }

    /// Runs the IRET that the vCPU stands at.
    pub(super) fn run_iret(&mut self) -> Option<()> {
        let frame = Frame::at(&self.vcpu.linear(), self.vcpu.cpu.registers.general[RSP])?;
        self.vcpu.cpu = self.vcpu.cpu.after_return(&self.vcpu.linear(), &frame)?;
        Some(())
    }

    pub(super) fn enter(&mut self, detour: Detour) {
        let cpu = &mut self.vcpu.cpu;
        (cpu.rip, cpu.registers.general[RSP]) = (detour.rip, detour.rsp);
        (cpu.paging.cr3, cpu.gdt) = (detour.cr3, detour.gdt);
    }

    /// Runs at most `steps` of the copy. Returns whether an exception has ended that.
    pub(super) fn run(&mut self, steps: u64) -> bool {
        !(0..steps).all(|_| self.processor.commit(&mut self.vcpu).is_some())
    }

    /// Runs the copy, after `meddle`, until it stops or has run `steps` since the last miss.
    pub(super) fn stay(
        &mut self,
        detour: Detour,
        steps: u64,
        meddle: impl FnOnce(&mut FakeVcpu),
    ) -> Left {
        let own = self.vcpu.cpu;
        self.enter(detour);
        meddle(&mut self.vcpu);
        for _ in 0..64 {
            if !self.run(steps) {
                break;
            }
            self.raise(detour, FRAME, 0);
            let Some(next) = self.translator.go_on(&self.vcpu) else {
                break;
            };
            (self.vcpu.cpu.rip, self.vcpu.cpu.registers.general[RSP]) = next;
            // A kick may come before the IRET.
            if steps % 4 == 1 || self.run_iret().is_none() {
                break;
            }
        }
        self.leave(own)
    }

    /// Ends the stay of a vCPU that was in its `own` state before.
    pub(super) fn leave(&mut self, own: Cpu) -> Left {
        let left = self.translator.leave(&self.vcpu).unwrap();
        self.vcpu.cpu = Cpu {
            rip: left.context.rip,
            registers: left.context.registers,
            ..own
        };
        for (number, kind) in KINDS.into_iter().enumerate() {
            let counted = self.translator.counted(kind);
            assert!(
                self.to_overflow(number)
                    .is_none_or(|events| counted < events)
            );
            self.counts[number] += counted;
        }
        if let Some(history) = left.history.clone() {
            let earlier = std::mem::take(&mut self.branches).into_iter();
            self.branches = earlier
                .take(history.kept.end)
                .skip(history.kept.start)
                .collect();
            history
                .added
                .into_iter()
                .for_each(|branch| self.record(branch));
        }
        left
    }

    /// Goes on for a while, in the copy if it can. `None` once the program is at its end.
    pub(super) fn advance(&mut self, steps: u64) -> Option<()> {
        match self.start() {
            Start::Copy(detour) => {
                assert_eq!(self.stay(detour, steps, |_| ()).ending, Ending::Program)
            }
            Start::AfterOneStep | Start::Never => self.step()?,
        }
        Some(())
    }
}
