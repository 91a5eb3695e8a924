// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Takes one vCPU into the copy of its address space, and brings it back.

use super::assembler::Reason;
use super::block::Copier;
use super::layout::{self, BASE, FRAME, HANDLER, SAVED, TOTALS};
use super::memory::{Area, SPACES, TranslatorMemory};
use super::outcome::{Left, MOST_EVENTS, Start};
use super::pages::Pages;
use super::space::Space;
use super::tally::{KINDS, Tallies, number_of};
use crate::guest::{Cpu, Vcpu};
use crate::sample::Ring;
use crate::spec::event::EventKind;
use crate::spec::x86::{
    CR4_LA57, MAX_INSTRUCTION_LEN, PTE_ADDRESS, RAX, RFLAGS_AC, RFLAGS_DF, RFLAGS_RF,
    RFLAGS_STATUS, RFLAGS_TF, RSP,
};

/// The bytes of the host's memory that all copies may take. The least recently used go first.
const MOST_MEMORY: usize = 48 << 20;

/// An address at which any program faults.
const NOWHERE: u64 = u64::MAX;

/// How much may have happened to a program's code since the vCPU left its copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Doubt {
    None,
    /// The kernel has served a fault or an interrupt.
    Mappings,
    /// There was a system call, a switch of tasks or a serializing instruction.
    Contents,
}

/// A stay in the copy.
struct Stay {
    space: usize,
    cr3: u64,
    /// The vCPU before it.
    from: Cpu,
}

pub(crate) struct Translator {
    memory: TranslatorMemory,
    /// Taken when it is first needed.
    area: Option<Area>,
    copier: Copier,
    spaces: [Option<Space>; SPACES],
    /// All that the guest has counted so far. Its counters may take turns.
    tallies: Tallies,
    stays: u64,
    stay: Option<Stay>,
    doubt: Doubt,
    /// The address at which the vCPU last stopped by itself, and why.
    stopped: Option<(u64, Reason)>,
    counted: [u64; KINDS.len()],
}

impl Translator {
    pub(crate) fn new(memory: TranslatorMemory) -> Self {
        Self {
            memory,
            area: None,
            copier: Copier::new(),
            spaces: [const { None }; SPACES],
            tallies: Tallies::default(),
            stays: 0,
            stay: None,
            doubt: Doubt::Contents,
            stopped: None,
            counted: [0; KINDS.len()],
        }
    }

    /// Says that any code may have changed.
    pub(crate) fn distrust(&mut self) {
        self.doubt = Doubt::Contents;
    }

    /// The events of `kind` in the last stay.
    pub(crate) fn counted(&self, kind: EventKind) -> u64 {
        number_of(kind).map_or(0, |number| self.counted[number])
    }

    /// Readies a copy of the code at which `vcpu` stands, which counts instructions and `kinds`.
    pub(crate) fn start(
        &mut self,
        vcpu: &dyn Vcpu,
        kinds: impl Iterator<Item = EventKind>,
    ) -> Start {
        let numbers = kinds.chain([EventKind::Instructions]).filter_map(number_of);
        numbers.for_each(|number| self.tallies.0 |= 1 << number);
        let Some(start) = self.try_start(vcpu) else {
            self.distrust();
            return Start::Never;
        };
        self.open_interrupts();
        start
    }

    fn try_start(&mut self, vcpu: &dyn Vcpu) -> Option<Start> {
        let (cpu, guest) = (vcpu.cpu(), vcpu.physical());
        let reason = self
            .stopped
            .take()
            .filter(|(pc, _)| *pc == cpu.rip)
            .map(|(_, reason)| reason);
        let traps = cpu.registers.rflags & (RFLAGS_TF | RFLAGS_AC) != 0;
        if (cpu.ring, cpu.bitness) != (Ring::User, 64) || traps || vcpu.breakpoints() != [None; 4] {
            return None;
        }
        if matches!(reason, Some(Reason::Fault | Reason::Unusual)) {
            return Some(Start::AfterOneStep);
        }
        let number = self.current_space(vcpu)?;
        let (space, part) = (
            self.spaces[number].as_mut()?,
            self.area.as_ref()?.part(number),
        );
        let as_target = reason == Some(Reason::Indirect);
        if as_target || space.block(cpu.rip, false).is_none() {
            space.pages.add(cpu.rip, cpu.paging, guest).then_some(())?;
            // The instruction may end in the next page.
            space
                .pages
                .add(cpu.rip + MAX_INSTRUCTION_LEN as u64, cpu.paging, guest);
            space.extend(cpu.rip, as_target, &mut self.copier, part);
        }
        let Some(block) = space.block(cpu.rip, false).filter(|block| !block.is_empty) else {
            self.distrust();
            return Some(Start::AfterOneStep);
        };
        let detour = layout::detour(part, block.offset, cpu.paging, guest)?;
        part.write(SAVED, &[0; 8 * (16 + KINDS.len())]);
        self.stay = Some(Stay {
            space: number,
            cr3: detour.cr3,
            from: *cpu,
        });
        Some(Start::Copy(detour))
    }

    /// The number of the copy for the vCPU's address space, which is up to date and has room.
    fn current_space(&mut self, vcpu: &dyn Vcpu) -> Option<usize> {
        if self.area.is_none() {
            self.area = self.memory.lease();
        }
        let (area, paging) = (self.area.as_ref()?, vcpu.cpu().paging);
        let root = paging.cr3 & PTE_ADDRESS;
        let own = |space: &Option<Space>| space.as_ref().is_some_and(|space| space.root == root);
        let age = |number: &usize| self.spaces[*number].as_ref().map(|space| space.used);
        let number = self
            .spaces
            .iter()
            .position(own)
            .or((0..SPACES).min_by_key(age))?;

        let slot = &mut self.spaces[number];
        let is_usable = slot.as_mut().is_some_and(|space| {
            let doubt = if space.used == self.stays {
                self.doubt
            } else {
                Doubt::Contents
            };
            let thorough = doubt == Doubt::Contents;
            (space.root, space.tallies) == (root, self.tallies)
                && !space.is_full()
                && space.size() < MOST_MEMORY
                && (doubt == Doubt::None
                    || space.pages.are_current(thorough, paging, vcpu.physical()))
        });
        if !is_usable {
            let former = slot.take().filter(|space| space.root == root);
            let mut pages = former.map_or_else(Pages::default, |space| space.pages);
            pages.clear();
            area.part(number).wipe();
            *slot = Some(Space::new(root, self.tallies, pages, area.part(number)));
        }
        (self.stays, self.doubt) = (self.stays + 1, Doubt::None);
        slot.as_mut()?.used = self.stays;

        while self.spaces.iter().flatten().map(Space::size).sum::<usize>() > MOST_MEMORY {
            let others = (0..SPACES).filter(|other| *other != number);
            let ages = others.filter_map(|other| Some((self.spaces[other].as_ref()?.used, other)));
            let (_, oldest) = ages.min()?;
            self.spaces[oldest] = None;
            area.part(oldest).wipe();
        }
        Some(number)
    }

    /// Ends the stay of a vCPU that has stopped as `cpu`. `None` if it is not in the copy.
    ///
    /// The program may have written to its saved registers, or jumped anywhere. Whatever comes of that
    /// is a state that it could have reached in its own code too.
    pub(crate) fn leave(&mut self, cpu: &Cpu) -> Option<Left> {
        let stay = self.stay.take().filter(|stay| stay.cr3 == cpu.paging.cr3)?;
        let (space, part) = (
            self.spaces[stay.space].as_ref()?,
            self.area.as_ref()?.part(stay.space),
        );
        let (mut rip, mut registers) = (cpu.rip, cpu.registers);
        let by_itself = rip == layout::linear(HANDLER) && cpu.ring == Ring::Kernel;
        let mut ring = cpu.ring;
        if by_itself {
            let selector;
            [rip, selector, registers.rflags, registers.general[RSP]] = part.read(FRAME);
            ring = Ring::of_selector(selector as u16);
        }
        if ring == Ring::Kernel {
            // A stray SYSENTER has loaded addresses of the kernel's, which the program must not learn.
            (rip, registers.general[RSP]) = (NOWHERE, stay.from.registers.general[RSP]);
        }
        let own_flags = RFLAGS_STATUS | RFLAGS_DF;
        registers.rflags =
            registers.rflags & own_flags | stay.from.registers.rflags & !(own_flags | RFLAGS_RF);

        let mark = space.mark(rip.wrapping_sub(BASE));
        let (strayed, mark) = (mark.is_none(), mark.unwrap_or_default());
        if !strayed {
            rip = if mark.reason == Reason::Indirect {
                registers.general[RAX]
            } else {
                mark.pc
            };
        }
        let saved: [u64; 16] = part.read(SAVED);
        for number in (0..16).filter(|number| mark.borrowed >> number & 1 != 0) {
            registers.general[number] = saved[number];
        }
        let totals: [u64; KINDS.len()] = part.read(TOTALS);
        self.counted = std::array::from_fn(|number| {
            totals[number].wrapping_add_signed(mark.owed[number].into()) % MOST_EVENTS
        });

        // A processor refuses to enter a guest at an address that is not canonical.
        let address_bits = if cpu.paging.cr4 & CR4_LA57 == 0 {
            48
        } else {
            57
        };
        if !matches!(rip.cast_signed() >> (address_bits - 1), 0 | -1) {
            rip = NOWHERE;
        }
        self.stopped = by_itself.then_some((rip, mark.reason));
        self.doubt = match self.stopped {
            Some((_, Reason::Missing | Reason::Indirect)) if self.doubt < Doubt::Contents => {
                Doubt::None
            }
            Some((_, Reason::Unusual)) => Doubt::Contents,
            _ => self.doubt,
        };
        Some(Left {
            rip,
            registers,
            strayed,
        })
    }

    /// Says that the kernel may run before the next start.
    pub(crate) fn open_interrupts(&mut self) {
        self.doubt = self.doubt.max(Doubt::Mappings);
    }
}
