// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which instruction the tracer makes the sample.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::*;
use crate::sampling::Traced;
use crate::spec::x86::{RCX, RSI};
use crate::testing::machine::USER_DATA;
use crate::trace::TRACE_TIMEOUT;
use crate::trace::fuzz::Processor;

const PROGRAM: &[u8] = &[
    0x48, 0x8b, 0x06, // 1: mov (%rsi), %rax
    0x48, 0x8b, 0x1e, // mov (%rsi), %rbx
    0xeb, 0x00, // jmp 2f
    0xff, 0xc9, // 2: dec %ecx
    0x75, 0xf4, // jnz 1b
    0x0f, 0x05, // syscall
];
/// The offset of each instruction in the loop.
const OFFSETS: [u64; 5] = [0, 3, 6, 8, 10];
const JUMP: [u64; 2] = [USER_CODE + 6, USER_CODE + 8];
const LOOP: [u64; 2] = [USER_CODE + 10, USER_CODE];

struct Rig {
    guest: Guest,
    traced: Arc<Mutex<Traced>>,
    processor: Processor,
    select: u64,
}

/// Lends the tracer to the sampler.
struct Lent(Arc<Mutex<Traced>>);

impl Provider for Lent {
    fn ask(&mut self, overflow: &Overflow, guest: &mut Stopped) -> Answer {
        self.0.lock().unwrap().ask(overflow, guest)
    }
}

impl Rig {
    fn new(select: u64, branches: bool) -> Self {
        let traced = Arc::new(Mutex::new(Traced::new(true)));
        let mut guest = Guest::new(None, Lent(Arc::clone(&traced)));
        guest.vcpu.poke(USER_CODE, PROGRAM);
        guest.vcpu.cpu.registers.general[RSI] = USER_DATA;
        guest.write(LBR_CTL, u64::from(branches) * 0x7f_0005);
        let processor = Processor::new();
        Self {
            guest,
            traced,
            processor,
            select,
        }
    }

    /// Kicks at `offset` with `rounds` to go. Returns the sample's offset and its branches,
    /// unless the tracer let the guest run on into its system call.
    fn sample(&mut self, offset: u64, rounds: u64) -> Option<(u64, Vec<[u64; 2]>)> {
        let guest = &mut self.guest;
        let cpu = &mut guest.vcpu.cpu;
        (cpu.rip, cpu.registers.general[RCX], cpu.registers.rflags) =
            (USER_CODE + offset, rounds, 2);
        guest.start(self.select, 1_000_000_000);
        guest.run_to_kick();
        while guest.device.take_pmi().is_none() {
            let watch = self.traced.lock().unwrap().take_watch().unwrap();
            if !self.processor.run(&mut guest.vcpu, &watch, 10_000) {
                guest.now += 2 * TRACE_TIMEOUT;
                guest.stop(Stop::Kick);
                return None;
            }
            guest.stop(Stop::Breakpoint);
        }
        let ip = guest.drain().first().copied().unwrap_or(guest.vcpu.cpu.rip);
        let mut read = |index| guest.device.read_msr(index, &mut guest.source).unwrap();
        let entries = (0..32).map(|age| [0x1500, 0x1600].map(|first| read(first + age)));
        Some((
            ip - USER_CODE,
            entries.filter(|entry| entry[0] != 0).collect(),
        ))
    }
}

#[test]
fn a_sample_of_time_stays_at_the_kicks_instruction() {
    for select in [CYCLES, CYCLES | INT] {
        for branches in [false, true] {
            let mut rig = Rig::new(select, branches);
            for offset in OFFSETS {
                let (sampled, stack) = rig.sample(offset, 1000).unwrap();
                assert_eq!((sampled, stack.len()), (offset, 32 * usize::from(branches)));
                let joins = |pair: &[_]| pair == [JUMP, LOOP] || pair == [LOOP, JUMP];
                assert!(stack.windows(2).all(joins), "{stack:x?}");
            }
        }
    }
}

#[test]
fn an_instruction_that_does_not_come_back_often_enough_gets_a_shorter_stack() {
    for select in [CYCLES, CYCLES | INT] {
        let mut rig = Rig::new(select, true);
        let mut lost = 0;
        for rounds in [1, 2, 5].repeat(32) {
            match rig.sample(3, rounds) {
                Some((sampled, stack)) => {
                    assert_eq!((sampled, stack.len() as u64), (3, 2 * (rounds - 1)));
                }
                None => lost += 1,
            }
        }
        assert!(lost <= 3, "{lost} of 96");
    }
}

#[test]
fn a_sample_of_loads_is_any_load_wherever_the_kick_was() {
    let (mut rig, mut counts) = (Rig::new(LOADS, false), BTreeMap::new());
    for _ in 0..200 {
        *counts.entry(rig.sample(0, 1000).unwrap().0).or_insert(0) += 1;
    }
    assert_eq!(Vec::from_iter(counts.keys().copied()), [0, 3]);
    assert!((80..=120).contains(&counts[&0]), "{counts:?}");
}
