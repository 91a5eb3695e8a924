// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Runs programs in their copy and as they are, and lets the guest meddle with the copy.

use zerocopy::IntoBytes;

use super::Start;
use super::layout::{BASE, BUDGETS, CODE, FRAME, LOG, LOG_HEAD, SAVED};
use super::memory::SPACE_SIZE;
use super::rig::{DATA, MEMORY, Origin, Rig};
use super::tally::KINDS;
use crate::guest::{Access, Cpu, Vcpu};
use crate::sample::{BranchFilter, BranchKind, Ring, Rings};
use crate::spec::x86::{PAGE_SIZE, RFLAGS_AF, RFLAGS_DF, RFLAGS_IF, RFLAGS_STATUS};
use crate::testing::input::Input;
use crate::testing::machine::{KERNEL_CODE, PAGE_FAULT_HANDLER};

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
    &[0x08, 0xd4],                   // or ah, dl
    &[0x66, 0xf7, 0xda],             // neg dx
    &[0x83, 0xe2, 0xf3],             // and edx, -13
    &[0x31, 0xd0],                   // xor eax, edx
    &[0x38, 0xf0],                   // cmp al, dh
    &[0x48, 0x85, 0xc2],             // test rdx, rax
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
    // mov ecx, 12; call 1f; jmp 2f; 1: dec ecx; jz 3f; call 1b; 3: ret; 2:
    &[
        0xb9, 12, 0, 0, 0, 0xe8, 2, 0, 0, 0, 0xeb, 10, 0xff, 0xc9, 0x74, 5, 0xe8, 0xf7, 0xff, 0xff,
        0xff, 0xc3,
    ],
    // call 1f; 1: pop rcx
    &[0xe8, 0, 0, 0, 0, 0x59],
    // lea rcx, [1f]; push rcx; jmp [rsp]; 1: pop rcx
    &[0x48, 0x8d, 0x0d, 4, 0, 0, 0, 0x51, 0xff, 0x24, 0x24, 0x59],
];

/// Rewrites an instruction that is about to run, or one that has run. The interpreter does not write to
/// the cache line that it runs, so NOPs keep the two apart.
fn rewrite(input: &mut Input) -> Vec<u8> {
    let nops = [0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0].repeat(8);
    match input.below(2) {
        // mov [1f + 1], r15b; 1: mov al, 0
        0 => [&[0x44, 0x88, 0x3d, 65, 0, 0, 0][..], &nops, &[0xb0, 0]].concat(),
        // 1: add rdx, 0; mov [1b + 3], al
        _ => [
            &[0x48, 0x83, 0xc2, 0][..],
            &nops,
            &[0x88, 0x05, 0xb9, 0xff, 0xff, 0xff],
        ]
        .concat(),
    }
}

/// A loop of a few rounds, at `offset` in the program's pages, that ends with HLT.
fn program(input: &mut Input, offset: u64, origin: Origin) -> Vec<u8> {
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
            3 if origin == Origin::RunTime => code.extend(rewrite(input)),
            _ => code.extend(input.choose(PIECES)),
        }
    }
    // dec r15d; jnz to the second instruction; hlt
    code.extend([0x41, 0xff, 0xcf, 0x0f, 0x85]);
    code.extend((2 - code.len() as i32).to_le_bytes());
    code.push(0xf4);
    code
}

/// Chooses what `rig` counts, samples and records.
fn program_pmu(rig: &mut Rig, input: &mut Input) {
    let (counted, sampled) = (input.word() | 1, input.word() & input.word());
    rig.periods = std::array::from_fn(|number| {
        let least = if number < 3 { 100 } else { 3 };
        let period = if sampled >> number & 1 == 0 {
            1 << 47
        } else {
            least + input.below(4 * least)
        };
        (counted >> number & 1 != 0).then_some(period)
    });
    let calls = [
        BranchKind::DirectCall,
        BranchKind::IndirectCall,
        BranchKind::Return,
    ];
    let (call_stack, any) = (input.below(3) == 0, input.below(128) as u8);
    rig.filter = input.maybe(|input| BranchFilter {
        rings: Rings::ALL,
        kinds: match call_stack {
            true => calls.map(BranchKind::bit).iter().sum(),
            false => input.choose(&[BranchFilter::ALL_KINDS, any]),
        },
        call_stack,
        depth: input.choose(&[8, 32]),
    });
}

/// Stops the copy anywhere. The program has to be in the same state after as many instructions.
fn compare(input: &mut Input) -> u64 {
    let base = input.choose(&[0x50_0000, 0x7fff_f7dd_0000]);
    let origin = input.choose(&[Origin::File, Origin::RunTime]);
    let offset = input.choose(&[0, PAGE_SIZE - 200]) + input.below(64);
    let [mut copied, mut own] = [(); 2].map(|()| Rig::new(base, origin));
    program_pmu(&mut copied, input);
    own.filter = copied.filter;
    let (code, values) = (
        program(input, offset, origin),
        [input.number(), input.number()],
    );
    for rig in [&mut copied, &mut own] {
        rig.vcpu.poke(base + offset, &code);
        let Cpu { rip, registers, .. } = &mut rig.vcpu.cpu;
        (*rip, [registers.general[0], registers.general[2]]) = (base + offset, values);
    }
    // A stay of a few steps may get nowhere.
    let lengths = [0; 7].map(|_| input.below(24));
    for steps in lengths.into_iter().chain([1000]).cycle() {
        if copied.advance(steps).is_none() {
            break;
        }
        while own.counts[0] < copied.counts[0] {
            own.step().unwrap();
        }
        // AF is undefined after a logical instruction, and the interpreter then leaves it as it was.
        let state = |rig: &Rig| {
            let Cpu { rip, registers, .. } = rig.vcpu.cpu;
            (rip, registers.general, registers.rflags & !RFLAGS_AF)
        };
        assert_eq!(state(&copied), state(&own), "{code:02x?}");
        assert_eq!(copied.branches, own.branches);
        for number in (0..KINDS.len()).filter(|number| copied.periods[*number].is_some()) {
            assert_eq!(
                copied.counts[number], own.counts[number],
                "{:?}",
                KINDS[number]
            );
        }
    }
    assert_eq!(copied.vcpu.cpu.rip, base + offset + code.len() as u64 - 1);
    // Below the stack pointer, a stop may have left half a return address.
    let [found, expected] = [&copied, &own].map(|rig| {
        let mut bytes = vec![0; DATA as usize + 0xe00];
        rig.vcpu
            .linear()
            .read(base, &mut bytes, Ring::User)
            .unwrap();
        bytes
    });
    assert!(found == expected);
    own.counts[0]
}

/// Runs any bytes, from anywhere in the copy, whose memory the guest writes to.
fn meddle(input: &mut Input) {
    let base = 0x50_0000;
    let mut rig = Rig::new(base, input.choose(&[Origin::File, Origin::RunTime]));
    program_pmu(&mut rig, input);
    let own = rig.vcpu.cpu;
    rig.vcpu.poke(base + PAGE_SIZE - 64, input.take(128));
    for _ in 0..8 {
        rig.vcpu.cpu.registers.rflags = own.registers.rflags;
        rig.vcpu.cpu.rip = base + PAGE_SIZE - 64 + input.below(128);
        let Start::Copy(detour) = rig.start() else {
            continue;
        };
        let (jump, value) = (
            input.maybe(|input| input.below(3) * PAGE_SIZE + input.below(512)),
            input.number(),
        );
        let place = u64::from(input.choose(&[0, SAVED, BUDGETS, LOG_HEAD, LOG, FRAME, CODE]))
            + input.below(256);
        let left = rig.stay(detour, input.below(64), |vcpu| {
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
        // Ring 0 is reached only at the kernel's own entry points.
        let in_kernel = left.context.selectors != own.selectors;
        assert!(!in_kernel || [KERNEL_CODE, PAGE_FAULT_HANDLER].contains(&rip));
        let others = registers.rflags & !(RFLAGS_STATUS | RFLAGS_DF);
        assert_eq!(others, if in_kernel { 2 } else { RFLAGS_IF | 2 });
    }
}

/// Translates any program. Returns the instructions that were compared.
pub fn translator(data: &[u8]) -> u64 {
    let mut input = Input(data);
    let compared = compare(&mut input);
    meddle(&mut input);
    compared
}
