// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs programs in their copy and as they are, with the interpreter as the processor.

use vm_memory::GuestAddress;
use zerocopy::IntoBytes;

use super::layout::{BASE, CODE, FRAME, SAVED};
use super::memory::SPACE_SIZE;
use super::tally::KINDS;
use super::{Start, Translator, TranslatorMemory};
use crate::guest::{Access, Cpu, Detour, Vcpu};
use crate::sample::Ring;
use crate::spec::event::EventKind;
use crate::spec::x86::{
    PAGE_SIZE, PTE_USER, PTE_WRITABLE, RBX, RDI, RFLAGS_AF, RFLAGS_DF, RFLAGS_IF, RFLAGS_STATUS,
    RSI, RSP,
};
use crate::testing::input::Input;
use crate::testing::vcpu::FakeVcpu;
use crate::trace::fuzz::Processor;

/// Two pages of code, and after them one of data.
pub(super) const DATA: u64 = 2 * PAGE_SIZE;
const MEMORY: u64 = 1 << 30;

/// The events of each of [`KINDS`].
type Counts = [u64; KINDS.len()];

/// A vCPU in ring 3 with its translator.
pub(super) struct Rig {
    pub(super) vcpu: FakeVcpu,
    pub(super) translator: Translator,
    pub(super) kinds: Vec<EventKind>,
    pub(super) counts: Counts,
    processor: Processor,
}

impl Rig {
    /// The program's pages are at `base`.
    pub(super) fn new(base: u64) -> Self {
        let (mut vcpu, memory) = (FakeVcpu::new(), TranslatorMemory::new(MEMORY, 1).unwrap());
        let size = TranslatorMemory::SIZE_PER_VCPU;
        let (_, region) = (memory
            .guest_memory()
            .remove_region(GuestAddress(MEMORY), size))
        .unwrap();
        vcpu.memory = vcpu.memory.insert_region(region).unwrap();
        for (page, flags) in [(0, 0), (PAGE_SIZE, 0), (DATA, PTE_WRITABLE)] {
            vcpu.map(base + page, PTE_USER | flags);
        }
        (vcpu.cpu.ring, vcpu.cpu.rip, vcpu.cpu.registers.rflags) =
            (Ring::User, base, RFLAGS_IF | 2);
        for (pointer, offset) in [(RBX, 0x100), (RSI, 0x200), (RDI, 0x600), (RSP, 0xf00)] {
            vcpu.cpu.registers.general[pointer] = base + DATA + offset;
        }
        Self {
            vcpu,
            translator: Translator::new(memory),
            kinds: KINDS.to_vec(),
            counts: Counts::default(),
            processor: Processor::new(),
        }
    }

    /// Runs one of the program's own instructions.
    fn step(&mut self) -> Option<()> {
        let step = self.processor.commit(&mut self.vcpu)?;
        for (count, kind) in self.counts.iter_mut().zip(KINDS) {
            *count += u64::from(step.causes(kind) == Some(true));
        }
        Some(())
    }

    pub(super) fn start(&mut self) -> Start {
        self.translator
            .start(&self.vcpu, self.kinds.iter().copied())
    }

    /// Runs at most `steps` of the copy, after `meddle`. Returns whether the vCPU has strayed.
    fn stay(&mut self, detour: Detour, steps: u64, meddle: impl FnOnce(&mut FakeVcpu)) -> bool {
        let own = self.vcpu.cpu;
        (self.vcpu.cpu.rip, self.vcpu.cpu.paging.cr3) = (detour.rip, detour.cr3);
        meddle(&mut self.vcpu);
        if !(0..steps).all(|_| self.processor.commit(&mut self.vcpu).is_some()) {
            let Cpu { rip, registers, .. } = self.vcpu.cpu;
            let frame = [rip, 0x33, registers.rflags, registers.general[RSP], 0x2b];
            // This fails if the tables are damaged.
            _ = self
                .vcpu
                .linear()
                .write(BASE + u64::from(FRAME), frame.as_bytes());
            let cpu = &mut self.vcpu.cpu;
            (cpu.rip, cpu.ring, cpu.registers.rflags) = (detour.handler, Ring::Kernel, 2);
            cpu.registers.general[RSP] = 0;
        }
        let left = self.translator.leave(&self.vcpu.cpu).unwrap();
        self.vcpu.cpu = Cpu {
            rip: left.rip,
            registers: left.registers,
            ..own
        };
        for (count, kind) in self.counts.iter_mut().zip(KINDS) {
            *count += self.translator.counted(kind);
        }
        left.strayed
    }

    /// Goes on for a while, in the copy if it can. `None` once the program is at its end.
    pub(super) fn advance(&mut self, steps: u64) -> Option<()> {
        match self.start() {
            Start::Copy(detour) => assert!(!self.stay(detour, steps, |_| ())),
            Start::AfterOneStep | Start::Never => self.step()?,
        }
        Some(())
    }

    fn data(&self, base: u64) -> Vec<u8> {
        let mut bytes = vec![0; PAGE_SIZE as usize];
        (self.vcpu.linear().read(base + DATA, &mut bytes, Ring::User)).unwrap();
        bytes
    }
}

/// Instructions that leave the pointers and every flag but AF defined.
const PIECES: &[&[u8]] = &[
    &[0x48, 0x01, 0xd0],             // add rax, rdx
    &[0x48, 0x11, 0xc2],             // adc rdx, rax
    &[0x48, 0x83, 0xe8, 0x35],       // sub rax, 0x35
    &[0x48, 0x31, 0x03],             // xor [rbx], rax
    &[0x48, 0x3b, 0x03],             // cmp rax, [rbx]
    &[0x48, 0x8d, 0x54, 0x42, 0x07], // lea rdx, [rdx + 2 * rax + 7]
    &[0xff, 0xc2],                   // inc edx
    &[0x50, 0x59],                   // push rax; pop rcx
    &[0x0f, 0x92, 0xc0],             // setc al
    // mov ecx, 3; 1: inc eax; loop 1b
    &[0xb9, 3, 0, 0, 0, 0xff, 0xc0, 0xe2, 0xfc],
    // mov ecx, 2; 1: loop 1b
    &[0xb9, 2, 0, 0, 0, 0xe2, 0xfe],
    // and ecx, 1; jrcxz 1f; rep movsb; 1: rep movsb
    &[0x83, 0xe1, 1, 0xe3, 2, 0xf3, 0xa4, 0xf3, 0xa4],
    // call 1f; jmp 2f; 1: ret; 2:
    &[0xe8, 2, 0, 0, 0, 0xeb, 1, 0xc3],
    // push rax; call 1f; jmp 2f; 1: ret 8; 2:
    &[0x50, 0xe8, 2, 0, 0, 0, 0xeb, 3, 0xc2, 8, 0],
    // lea r9, [1f]; jmp r9; hlt; 1:
    &[0x4c, 0x8d, 0x0d, 4, 0, 0, 0, 0x41, 0xff, 0xe1, 0xf4],
    // lea rax, [1f]; mov [rbx + 8], rax; mov r12d, 2; call [rbx + 8 * r12 - 8]; jmp 2f; 1: ret; 2:
    &[
        0x48, 0x8d, 0x05, 17, 0, 0, 0, 0x48, 0x89, 0x43, 8, 0x41, 0xbc, 2, 0, 0, 0, 0x42, 0xff,
        0x54, 0xe3, 0xf8, 0xeb, 1, 0xc3,
    ],
    // lea rcx, [1f]; push rcx; jmp [rsp]; 1: pop rcx
    &[0x48, 0x8d, 0x0d, 4, 0, 0, 0, 0x51, 0xff, 0x24, 0x24, 0x59],
];

/// A loop of a few rounds, at `offset` in the program's pages, that ends with HLT.
fn program(input: &mut Input, offset: u64) -> Vec<u8> {
    // mov r15d, 3
    let mut code = vec![0x41, 0xbf, 3, 0, 0, 0];
    let on_data = |code: &mut Vec<u8>, opcode: &[u8]| {
        code.extend(opcode);
        code.extend(((DATA - offset) as u32 - code.len() as u32 - 4).to_le_bytes());
    };
    for _ in 0..input.below(40) {
        match input.below(8) {
            // add [data], rax, and the same with the registers that a copy would borrow
            0 => on_data(&mut code, &[0x48, 0x01, input.choose(&[0x05, 0x35, 0x3d])]),
            1 => {
                // lea rax, [1f]; mov [data], rax; jmp [data]; 1:
                code.extend([0x48, 0x8d, 0x05, 13, 0, 0, 0]);
                on_data(&mut code, &[0x48, 0x89, 0x05]);
                on_data(&mut code, &[0xff, 0x25]);
            }
            2 => {
                let piece = input.choose(PIECES);
                code.extend([0x70 + input.below(16) as u8, piece.len() as u8]);
                code.extend(piece);
            }
            _ => code.extend(input.choose(PIECES)),
        }
    }
    // dec r15d; jnz to the second instruction; hlt
    code.extend([0x41, 0xff, 0xcf, 0x0f, 0x85]);
    code.extend((2 - code.len() as i32).to_le_bytes());
    code.push(0xf4);
    code
}

/// Stops the copy anywhere. The program has to be in the same state after as many instructions.
fn compare(input: &mut Input) -> u64 {
    let base = input.choose(&[0x40_0000, 0x7fff_f7dd_0000]);
    let offset = input.choose(&[0, PAGE_SIZE - 200]) + input.below(64);
    let (code, values) = (program(input, offset), [input.number(), input.number()]);
    let [mut copied, mut own] = [(); 2].map(|()| {
        let mut rig = Rig::new(base);
        rig.vcpu.poke(base + offset, &code);
        rig.vcpu.cpu.rip = base + offset;
        [
            rig.vcpu.cpu.registers.general[0],
            rig.vcpu.cpu.registers.general[2],
        ] = values;
        rig
    });
    let chosen = input.word() | 1;
    copied.kinds = Vec::from_iter(
        (0..KINDS.len())
            .filter(|n| chosen >> n & 1 != 0)
            .map(|n| KINDS[n]),
    );
    // A stay of a few steps may get nowhere.
    let lengths = [0; 7].map(|_| input.below(24));
    for steps in lengths.into_iter().chain([100]).cycle() {
        if copied.advance(steps).is_none() {
            break;
        }
        while own.counts[0] < copied.counts[0] {
            own.step().unwrap();
        }
        let state = |rig: &Rig| (rig.vcpu.cpu.rip, rig.vcpu.cpu.registers.general);
        assert_eq!(state(&copied), state(&own), "{code:02x?}");
        for number in (0..KINDS.len()).filter(|number| chosen >> number & 1 != 0) {
            assert_eq!(
                copied.counts[number], own.counts[number],
                "{:?}",
                KINDS[number]
            );
        }
    }
    assert_eq!(copied.vcpu.cpu.rip, base + offset + code.len() as u64 - 1);
    let flags = |rig: &Rig| rig.vcpu.cpu.registers.rflags & !RFLAGS_AF;
    assert_eq!(flags(&copied), flags(&own));
    // Below the stack pointer, a stop may have left half a return address.
    assert!(copied.data(base)[..0xe00] == own.data(base)[..0xe00]);
    own.counts[0]
}

/// Runs any bytes, from anywhere in the copy, whose memory the guest writes to.
fn meddle(input: &mut Input) {
    let (base, mut rig) = (0x40_0000, Rig::new(0x40_0000));
    rig.vcpu.poke(base + PAGE_SIZE - 64, input.take(128));
    for _ in 0..8 {
        rig.vcpu.cpu.rip = base + PAGE_SIZE - 64 + input.below(128);
        let Start::Copy(detour) = rig.start() else {
            continue;
        };
        let (jump, value) = (input.maybe(|input| input.below(512)), input.number());
        let place = u64::from(input.choose(&[0, SAVED, FRAME, CODE])) + input.below(256);
        rig.stay(detour, input.below(64), |vcpu| {
            let may_write = |offset| {
                vcpu.linear()
                    .translate(BASE + offset, Access::Write, Ring::User)
            };
            let offset = value % SPACE_SIZE;
            assert!(
                may_write(offset).is_err() || offset / PAGE_SIZE == u64::from(SAVED) / PAGE_SIZE
            );
            vcpu.physical()
                .write(MEMORY + place, value.as_bytes())
                .unwrap();
            vcpu.cpu.rip = jump.map_or(vcpu.cpu.rip, |jump| BASE + u64::from(CODE) + jump);
        });
        let Cpu { rip, registers, .. } = rig.vcpu.cpu;
        assert!(matches!(rip.cast_signed() >> 47, 0 | -1));
        assert_eq!(
            registers.rflags & !(RFLAGS_STATUS | RFLAGS_DF),
            RFLAGS_IF | 2
        );
    }
}

/// Translates any program. Returns the instructions that were compared.
pub fn translator(data: &[u8]) -> u64 {
    let mut input = Input(data);
    let compared = compare(&mut input);
    meddle(&mut input);
    compared
}
