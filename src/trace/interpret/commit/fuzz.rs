// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Hostile kernel code, whose committed run has to equal the interpreter's forecast of it.

use super::super::Interpreter;
use super::super::compile::Compiler;
use super::super::overlay::LINE;
use super::{Executor, Served, Server};
use crate::guest::{Access, Cpu, PmuAccess, Vcpu};
use crate::spec::x86::{PAGE_SIZE, RBP, RBX, RCX, RDI, RSI, RSP};
use crate::testing::input::Input;
use crate::testing::machine::{KERNEL_CODE, KERNEL_DATA, USER_CODE, USER_DATA, disturb, machine};
use crate::testing::vcpu::FakeVcpu;
use crate::trace::decode;

/// The RAM that holds all pages of a [`machine`], and its page tables.
const USED: usize = 32 * PAGE_SIZE as usize;

/// The opcodes that kernels use most.
const OPCODES: &[&[u8]] = &[
    &[0x00],
    &[0x01],
    &[0x03],
    &[0x09],
    &[0x0a],
    &[0x19],
    &[0x21],
    &[0x25],
    &[0x29],
    &[0x2b],
    &[0x31],
    &[0x38],
    &[0x39],
    &[0x3c],
    &[0x50],
    &[0x54],
    &[0x58],
    &[0x5a],
    &[0x63],
    &[0x6a],
    &[0x80],
    &[0x81],
    &[0x83],
    &[0x84],
    &[0x85],
    &[0x88],
    &[0x89],
    &[0x8a],
    &[0x8b],
    &[0x8d],
    &[0x90],
    &[0x98],
    &[0xb8],
    &[0xc1],
    &[0xc6],
    &[0xc7],
    &[0xf7],
    &[0x0f, 0x45],
    &[0x0f, 0x94],
    &[0x0f, 0xb1],
    &[0x0f, 0xb6],
    &[0x0f, 0xb7],
    &[0x0f, 0xbd],
    &[0x0f, 0xbe],
    &[0x0f, 0xbf],
];

/// Leaves every trap to the vCPU.
pub(super) struct Refuser;

impl Server for Refuser {
    fn serve(&mut self, _: u64, _: PmuAccess) -> Served {
        Served::Refused
    }

    fn tsc(&mut self) -> Option<u64> {
        None
    }
}

/// One or a few instructions. Most results go to RAX, RCX and RDX, so that the pointers last.
fn instruction(compiler: &mut Compiler, input: &mut Input) -> Vec<u8> {
    let mut code = match input.below(16) {
        // jcc 1f; inc eax; 1:
        0..=2 => return vec![0x70 + input.below(16) as u8, 2, 0xff, 0xc0],
        // call 1f; jmp 2f; 1: ret; 2:
        3 => return vec![0xe8, 2, 0, 0, 0, 0xeb, 1, 0xc3],
        // mov ecx, n; rep movsq or rep stosq
        4 => {
            return vec![
                0xb9,
                input.below(4) as u8,
                0,
                0,
                0,
                0xf3,
                0x48,
                input.choose(&[0xa5, 0xab]),
            ];
        }
        5 if input.one_in(4) => input.take(8).to_vec(),
        _ => {
            let prefixes: [&[u8]; 8] = [
                &[],
                &[],
                &[0x48],
                &[0x48],
                &[0x66],
                &[0x40],
                &[0x65],
                &[0x4c],
            ];
            let operand = input.choose(&[0x43, 0x45, 0x46, 0x47, 0xc0, 0xc1, 0xc2]);
            let register = if input.one_in(4) {
                input.below(8)
            } else {
                input.below(3)
            } as u8;
            [
                input.choose(&prefixes),
                input.choose(OPCODES),
                &[operand | register << 3],
            ]
            .concat()
        }
    };
    code.extend(
        [input.word(), input.number()]
            .map(u64::to_le_bytes)
            .as_flattened(),
    );
    code.truncate(compiler.compile(&code, 0).map_or(0, |op| op.len.into()));
    code
}

fn ram(vcpu: &FakeVcpu) -> Vec<u8> {
    let mut bytes = vec![0; USED];
    vcpu.physical().read(0, &mut bytes).unwrap();
    bytes
}

/// Forecasts as far as the executor's `steps`. `None` if the forecast cannot stop there.
fn forecast(interpreter: &mut Interpreter, vcpu: &FakeVcpu, mut steps: usize) -> Option<()> {
    interpreter.start(&vcpu.cpu);
    while steps > 0 {
        let cpu = Cpu {
            rip: interpreter.pc,
            ..vcpu.cpu
        };
        let next = decode(&vcpu.linear(), &cpu).ok()?;
        let taken = match next.is_string_instruction() && next.has_rep_prefix() {
            true => interpreter.known.full(RCX)?.max(1),
            false => 1,
        };
        steps = steps.checked_sub(taken as usize)?;
        interpreter.step(&vcpu.linear())?;
    }
    Some(())
}

/// Commits any code on any machine. Returns the steps that were compared with a forecast.
pub fn bursts(data: &[u8]) -> u64 {
    let (mut input, mut vcpu, mut twin) = (Input(data), machine(), machine());
    let (mut executor, mut interpreter) = (Executor::new(), Interpreter::new());
    let (mut compiler, mut total) = (Compiler::new(), 0);
    while !input.is_empty() {
        let mut code = Vec::new();
        for _ in 0..input.below(24) {
            code.extend(instruction(&mut compiler, &mut input));
        }
        code.push(0xf4);
        let cpu = &mut vcpu.cpu;
        (cpu.rip, cpu.gs_base) = (KERNEL_CODE + input.choose(&[0x100, 0x13d]), input.below(64));
        cpu.registers.general = std::array::from_fn(|_| input.number());
        for pointer in [RBX, RSP, RBP, RSI, RDI] {
            cpu.registers.general[pointer] = KERNEL_DATA + 0x400 + input.below(0x400);
        }
        // This may fault, once the page tables are damaged.
        _ = vcpu.linear().write(vcpu.cpu.rip, &code);
        if input.one_in(16) {
            disturb(&mut vcpu, &mut input);
        }
        twin.physical().write(0, &ram(&vcpu)).unwrap();
        twin.cpu = vcpu.cpu;

        let steps = executor.run(&mut vcpu.cpu, &vcpu.memory, &mut Refuser);
        assert!(steps > 0 || vcpu.cpu == twin.cpu && ram(&vcpu) == ram(&twin));
        if forecast(&mut interpreter, &twin, steps).is_none() {
            continue;
        }
        assert_eq!(vcpu.cpu.rip, interpreter.pc, "{code:02x?}");
        assert!(interpreter.known.agrees(&vcpu.cpu.registers), "{code:02x?}");
        for page in [KERNEL_CODE, KERNEL_DATA, USER_CODE, USER_DATA] {
            for address in (page..page + PAGE_SIZE).step_by(LINE) {
                let (mut expected, mut real, overlay) =
                    ([0; LINE], [0; LINE], &mut interpreter.overlay);
                if overlay.read(&twin.linear(), address, &mut expected, Access::Read) == Ok(0)
                    && vcpu
                        .linear()
                        .read(address, &mut real, vcpu.cpu.ring)
                        .is_ok()
                {
                    assert_eq!(real, expected, "{address:#x} after {code:02x?}");
                }
            }
        }
        total += steps as u64;
    }
    total
}
