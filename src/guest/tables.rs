// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Descriptor tables and interrupt frames in long mode (Intel SDM, volume 3A, chapters 3 and 7).

use super::cpu::{Cpu, Table};
use super::paging::{Access, Linear, Paging};
use crate::sample::Ring;
use crate::spec::x86::RSP;

const PRESENT: u64 = 1 << 47;

impl Table {
    fn entry<const N: usize>(self, memory: &Linear, offset: u32) -> Option<[u64; N]> {
        if offset + N as u32 * 8 - 1 > self.limit {
            return None;
        }
        let entry = memory
            .read_words(self.base.wrapping_add(offset.into()))
            .ok()?;
        (entry[0] & PRESENT != 0).then_some(entry)
    }
}

/// A code or data segment's descriptor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Descriptor(pub(crate) u64);

impl Descriptor {
    /// The code and the stack segment that SYSCALL and SYSRET load for `ring`.
    pub(crate) fn flat(ring: Ring) -> [Self; 2] {
        let privilege = if ring == Ring::User { 3 << 45 } else { 0 };
        [0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff].map(|bits| Self(bits | privilege))
    }

    /// `len` bits, from bit `first` up.
    pub(crate) fn field(self, first: u32, len: u32) -> u8 {
        (self.0 >> first & ((1 << len) - 1)) as u8
    }

    pub(crate) fn base(self) -> u64 {
        self.0 >> 16 & 0xff_ffff | self.0 >> 56 << 24
    }

    /// In bytes.
    pub(crate) fn limit(self) -> u32 {
        let limit = (self.0 & 0xffff | self.0 >> 32 & 0xf_0000) as u32;
        match self.field(55, 1) {
            0 => limit,
            _ => limit << 12 | 0xfff,
        }
    }

    /// The operand size of code in this segment.
    pub(crate) fn bitness(self) -> u32 {
        match self.field(53, 2) {
            0 => 16,
            2 => 32,
            _ => 64,
        }
    }
}

/// What an interrupt pushes, and IRETQ pops.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Frame {
    pub(crate) rip: u64,
    pub(crate) cs: u16,
    pub(crate) rflags: u64,
    pub(crate) rsp: u64,
    pub(crate) ss: u16,
}

impl Frame {
    pub(crate) fn at(memory: &Linear, address: u64) -> Option<Self> {
        let [rip, cs, rflags, rsp, ss] = memory.read_words(address).ok()?;
        Some(Self {
            rip,
            cs: cs as u16,
            rflags,
            rsp,
            ss: ss as u16,
        })
    }

    /// The frame of `cpu`, which is at the entry of a fault that pushes an error code.
    pub(crate) fn of_fault(memory: &Linear, cpu: &Cpu) -> Option<Self> {
        Self::at(memory, cpu.registers.general[RSP].wrapping_add(8))
    }
}

fn entry_point([low, high]: [u64; 2]) -> u64 {
    low & 0xffff | low >> 48 << 16 | high << 32
}

/// Where a gate of the IDT lies in RAM, so that it can be read again without a page walk.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gate {
    idt: Table,
    paging: Paging,
    physical: u64,
}

impl Gate {
    pub(crate) fn is_of(&self, cpu: &Cpu) -> bool {
        self.idt == cpu.idt && self.paging == cpu.paging
    }

    pub(crate) fn handler(&self, memory: &Linear) -> Option<u64> {
        let mut words = [[0; 8]; 2];
        let bytes = words.as_flattened_mut();
        memory.physical().read(self.physical, bytes).ok()?;
        let words = words.map(u64::from_le_bytes);
        (words[0] & PRESENT != 0).then(|| entry_point(words))
    }
}

impl Cpu {
    /// The entry point of the guest's handler for `vector`.
    pub(crate) fn handler(&self, memory: &Linear, vector: u8) -> Option<u64> {
        let offset = u32::from(vector) * 16;
        self.idt.entry(memory, offset).map(entry_point)
    }

    /// The same, if it has an interrupt gate to this `code` segment that names no stack.
    pub(crate) fn plain_handler(&self, memory: &Linear, vector: u8, code: u16) -> Option<u64> {
        const STACK_AND_TYPE: u64 = 0x1f07 << 32;
        const INTERRUPT_GATE: u64 = 0x0e00 << 32;
        let gate @ [low, _] = self.idt.entry(memory, u32::from(vector) * 16)?;
        let is_plain = low & STACK_AND_TYPE == INTERRUPT_GATE && (low >> 16) as u16 == code;
        Some(entry_point(gate)).filter(|address| is_plain && self.paging.is_canonical(*address))
    }

    /// The gate for `vector`, if it is aligned and so lies in one page.
    pub(crate) fn gate(&self, memory: &Linear, vector: u8) -> Option<Gate> {
        let offset = u32::from(vector) * 16;
        let address = self.idt.base.wrapping_add(offset.into());
        let physical = memory.translate(address, Access::Read, Ring::Kernel).ok()?;
        (address.is_multiple_of(16) && offset + 15 <= self.idt.limit).then_some(Gate {
            idt: self.idt,
            paging: self.paging,
            physical,
        })
    }

    pub(crate) fn descriptor(&self, memory: &Linear, selector: u16) -> Option<Descriptor> {
        let table = if selector & 4 == 0 {
            self.gdt
        } else {
            self.ldt
        };
        let [entry] = table.entry(memory, u32::from(selector & !7))?;
        Some(Descriptor(entry))
    }

    /// The state after a return through `frame`.
    pub(crate) fn after_return(&self, memory: &Linear, frame: &Frame) -> Option<Self> {
        let code = self.descriptor(memory, frame.cs)?;
        let mut cpu = Self {
            rip: frame.rip,
            ring: Ring::of_selector(frame.cs),
            bitness: code.bitness(),
            selectors: [frame.cs, frame.ss],
            cs_base: if code.bitness() == 64 { 0 } else { code.base() },
            ..*self
        };
        cpu.registers.rflags = frame.rflags;
        cpu.registers.general[RSP] = frame.rsp;
        Some(cpu)
    }
}
