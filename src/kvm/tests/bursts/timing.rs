// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Times a burst on this processor. In the emulated host, the interpreter is itself emulated.
//!
//! The gains are those that follow for exits of 2 µs and of 10 µs.

use std::time::{Duration, Instant};

use super::*;
use crate::kvm::burst::Bursts;
use crate::spec::x86::{RDI, RSI};

/// Fourteen instructions, in about a kernel's mix.
#[rustfmt::skip]
const CALL: &[u8] = &[
    0xe8, 2, 0, 0, 0, 0xeb, 32, // call 1f; jmp 2f
    0x53, 0x48, 0x8b, 0x5e, 8, 0x48, 0x85, 0xdb, 0x75, 0, // 1: push rbx; mov rbx, [rsi + 8]; test; jnz
    0x48, 0x8d, 0x43, 1, 0x48, 0x89, 0x47, 16, // lea rax, [rbx + 1]; mov [rdi + 16], rax
    0x83, 0xe3, 15, 0x39, 0xd8, 0x48, 0xc1, 0xe0, 3, // and ebx, 15; cmp eax, ebx; shl rax, 3
    0x48, 0x89, 0xc2, 0x5b, 0xc3, // mov rdx, rax; pop rbx; ret; 2:
];
const REPEATS: u32 = 2000;

/// The least microseconds that `tick` takes, in several tries.
fn time(mut tick: impl FnMut()) -> f64 {
    let mean = |_| {
        let start = Instant::now();
        (0..REPEATS).for_each(|_| tick());
        start.elapsed().as_secs_f64() * 1e6 / f64::from(REPEATS)
    };
    (0..10).map(mean).fold(f64::MAX, f64::min)
}

/// The microseconds in which the PMU serves a first access and then `writes`, with `calls` before
/// each: in a burst, and one by one.
fn serve(writes: &[(u32, u64)], calls: usize) -> [f64; 2] {
    let code = writes
        .iter()
        .flat_map(|access| [CALL.repeat(calls), write(access)].concat());
    let mut bursting = vmm(true);
    bursting.pmu.bursts = Bursts::new(1_000_000, Duration::from_secs(1));
    bursting.guest.poke(KERNEL_CODE, &Vec::from_iter(code));
    bursting.guest.cpu.rip = KERNEL_CODE;
    for pointer in [RSP, RSI, RDI] {
        bursting.guest.cpu.registers.general[pointer] = KERNEL_DATA + 0x100;
    }
    let with = time(|| _ = bursting.msr(GLOBAL, Some(0)));
    let stats = bursting.pmu.core.stats();
    assert_eq!(stats.traps_in_bursts, writes.len() as u64 * stats.exits.msr);

    let mut trapping = vmm(false);
    let without = time(|| {
        for (index, value) in [(GLOBAL, 0)].iter().chain(writes) {
            trapping.msr(*index, Some(*value));
        }
    });
    [with, without]
}

#[test]
#[ignore = "a benchmark"]
fn bursts_against_exits() {
    // Linux has about 160 instructions between the accesses of a tick, and 30 for a branch stack.
    let tick = [&TICK[..3], &TICK].concat();
    let stack = [&[TICK[1]; 39][..], &[TICK[3]]].concat();
    for (name, writes, calls) in [("tick", tick, 11), ("stack", stack, 2)] {
        let [with, without] = serve(&writes, calls);
        let gain = |exit: f64| (without + (writes.len() + 1) as f64 * exit) / (with + exit);
        let gains = [2.0, 10.0].map(gain);
        println!("{name}: {with:.1} µs, or {without:.1} µs without a burst. Gains: {gains:.2?}");
    }
}
