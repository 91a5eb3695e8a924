// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The interpreter's limits, on a fake vCPU. The submodules compare it with the real CPU.

mod forms;
mod programs;

use super::Interpreter;
use crate::guest::Vcpu;
use crate::sample::Ring;
use crate::spec::x86::{
    CR0_TS, CR4_SMAP, PTE_USER, PTE_WRITABLE, RAX, RCX, RDI, RFLAGS_AC, RFLAGS_TF, RSI, RSP,
};
use crate::testing::vcpu::FakeVcpu;
use crate::trace::step::Touch;

const CODE: u64 = 0x1000;
const DATA: u64 = 0x2000;
const OPEN: u64 = PTE_USER | PTE_WRITABLE;
const STORE_TO_RDI: &[u8] = &[0x48, 0x89, 0x0f];
const LOAD_FROM_RSI: &[u8] = &[0x48, 0x8b, 0x06];
const UD2: &[u8] = &[0x0f, 0x0b];

/// A vCPU in ring 0 whose pointers lead to [`DATA`].
fn vcpu(code: &[&[u8]]) -> FakeVcpu {
    let mut vcpu = FakeVcpu::new();
    vcpu.map(CODE, OPEN);
    vcpu.map(DATA, OPEN);
    vcpu.poke(CODE, &[&code.concat(), UD2].concat());
    vcpu.cpu.rip = CODE;
    for register in [RSI, RDI, RSP] {
        vcpu.cpu.registers.general[register] = DATA + 64;
    }
    vcpu
}

fn run(interpreter: &mut Interpreter, vcpu: &FakeVcpu) -> usize {
    interpreter.start(&vcpu.cpu);
    std::iter::from_fn(|| interpreter.step(&vcpu.linear()))
        .take(100_000)
        .count()
}

fn steps(vcpu: &FakeVcpu) -> usize {
    run(&mut Interpreter::new(), vcpu)
}

#[test]
fn it_stops_short_of_what_the_vcpu_must_do_itself() {
    let stops: [(&str, &[u8]); 22] = [
        ("syscall", &[0x0f, 0x05]),
        ("sysret", &[0x48, 0x0f, 0x07]),
        ("int3", &[0xcc]),
        ("iret", &[0x48, 0xcf]),
        ("retf", &[0x48, 0xcb]),
        ("cpuid", &[0x0f, 0xa2]),
        ("rdpmc", &[0x0f, 0x33]),
        ("rdmsr", &[0x0f, 0x32]),
        ("out", &[0xee]),
        ("insb", &[0x6c]),
        ("pause", &[0xf3, 0x90]),
        ("hlt", &[0xf4]),
        ("mov from cr3", &[0x0f, 0x20, 0xd8]),
        ("mov from dr7", &[0x0f, 0x21, 0xf8]),
        ("swapgs", &[0x0f, 0x01, 0xf8]),
        ("sti", &[0xfb]),
        ("cli", &[0xfa]),
        ("popf", &[0x9d]),
        ("mov to ds", &[0x8e, 0xd8]),
        ("wrfsbase", &[0xf3, 0x48, 0x0f, 0xae, 0xd0]),
        ("lock inc", &[0xf0, 0xff, 0x07]),
        ("xchg with memory", &[0x87, 0x07]),
    ];
    for (name, code) in stops {
        assert_eq!(steps(&vcpu(&[&[0x90], code])), 1, "{name}");
    }
}

#[test]
fn modes_that_trap_stop_it() {
    let with = |change: fn(&mut FakeVcpu)| {
        // nop; mov rax, [rsi]; pxor xmm0, xmm0
        let mut vcpu = vcpu(&[&[0x90], LOAD_FROM_RSI, &[0x66, 0x0f, 0xef, 0xc0]]);
        change(&mut vcpu);
        steps(&vcpu)
    };
    assert_eq!(with(|_| ()), 3);
    assert_eq!(with(|v| v.cpu.paging.cr0 |= CR0_TS), 2);
    assert_eq!(with(|v| v.cpu.paging.cr4 |= CR4_SMAP), 1);
    assert_eq!(with(|v| v.map_to(DATA, 0xfee0_0000, OPEN)), 1);
    assert_eq!(with(|v| v.cpu.registers.rflags |= RFLAGS_TF), 0);
    assert_eq!(with(|v| v.cpu.bitness = 32), 0);
    assert_eq!(
        with(|v| (v.cpu.ring, v.cpu.registers.rflags) = (Ring::User, RFLAGS_AC)),
        0
    );
}

#[test]
fn an_unknown_value_stops_only_what_depends_on_it() {
    // rdtsc; push rax; inc rax; pop rsi
    let vcpu = vcpu(&[
        &[0x0f, 0x31, 0x50, 0x48, 0xff, 0xc0, 0x5e],
        STORE_TO_RDI,
        LOAD_FROM_RSI,
    ]);
    assert_eq!(steps(&vcpu), 5);
}

#[test]
fn a_whole_turn_through_the_carry_leaves_the_overflow_flag_unknown() {
    // xor eax, eax; rcl al, 9 or rcr al, 18; jo
    for rotate in [[0xc0, 0xd0, 9], [0xc0, 0xd8, 18]] {
        assert_eq!(steps(&vcpu(&[&[0x31, 0xc0], &rotate, &[0x70, 0]])), 2);
    }
}

#[test]
fn a_store_is_seen_through_an_alias_but_not_by_the_guest() {
    let mut vcpu = vcpu(&[STORE_TO_RDI, &[0x65], LOAD_FROM_RSI]);
    let frame = vcpu.map(DATA, OPEN);
    vcpu.map_to(DATA + 0x7000, frame, 0);
    (vcpu.cpu.gs_base, vcpu.cpu.registers.general[RCX]) = (0x7000, 77);
    let mut interpreter = Interpreter::new();
    interpreter.start(&vcpu.cpu);
    let [_, load] = [(); 2].map(|()| interpreter.step(&vcpu.linear()).unwrap());
    assert_eq!(load.load, Touch::At(DATA + 0x7040));
    assert_eq!(interpreter.known().full(RAX), Some(77));
    assert_eq!(vcpu.linear().read_words(DATA + 64), Ok([0]));
}

#[test]
fn changed_code_is_never_run_as_it_was() {
    let (mut interpreter, mut vcpu) = (Interpreter::new(), vcpu(&[&[0x90], STORE_TO_RDI]));
    assert_eq!(run(&mut interpreter, &vcpu), 2);
    vcpu.cpu.registers.general[RDI] = CODE;
    assert_eq!(run(&mut interpreter, &vcpu), 1);
    vcpu.poke(CODE, &[0xf4]);
    assert_eq!(run(&mut interpreter, &vcpu), 0);

    // It writes NOPs, and jumps to them: jmp rdi
    vcpu.poke(CODE, &[STORE_TO_RDI, &[0xff, 0xe7]].concat());
    vcpu.cpu.registers.general[RCX] = 0x9090;
    vcpu.cpu.registers.general[RDI] = DATA;
    assert_eq!(run(&mut interpreter, &vcpu), 2);
}

#[test]
fn a_long_string_or_a_full_overlay_stops_it() {
    // rep stosb
    let mut string = vcpu(&[&[0xf3, 0xaa]]);
    for (count, expected) in [(100, 1), (1000, 0)] {
        string.cpu.registers.general[RCX] = count;
        assert_eq!(steps(&string), expected);
    }
    // add rdi, 64; jmp back
    let mut sweep = vcpu(&[STORE_TO_RDI, &[0x48, 0x83, 0xc7, 0x40, 0xeb, 0xf7]]);
    for page in 1..100 {
        sweep.map(DATA + page * 0x1000, OPEN);
    }
    assert!((3 * 2000..3 * 4000).contains(&steps(&sweep)));
}
