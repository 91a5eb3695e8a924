// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Which instruction the tracer makes the sample.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::*;
use crate::sampling::Traced;
use crate::spec::x86::{R11, RCX, RSI};
use crate::testing::machine::{KERNEL_CODE, USER_DATA};
use crate::trace::fuzz::Processor;
use crate::trace::{TRACE_TIMEOUT, Watch};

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

const SYSTEM_CALLS: &[u8] = &[
    0x90, // 1: nop
    0xeb, 0x00, // jmp 2f
    0x0f, 0x05, // 2: syscall
    0x90, // 3: nop
    0xeb, 0xf8, // jmp 1b
    0xeb, 0xfb, // handler: jmp 3b
];
/// The offsets of its system call, of the instruction after that, and of its signal handler.
const SYSCALL: u64 = 3;
const RESUME: u64 = 5;
const HANDLER: u64 = 8;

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
        self.kick(offset, rounds);
        let guest = &mut self.guest;
        while guest.device.take_pmi().is_none() {
            let watch = self.traced.lock().unwrap().take_watch().unwrap();
            if !self.processor.run(&mut guest.vcpu, &watch, 10_000) {
                guest.now += 2 * TRACE_TIMEOUT;
                guest.stop(Stop::Kick);
                return None;
            }
            guest.stop(Stop::Breakpoint);
        }
        Some(self.taken())
    }

    /// The same in [`SYSTEM_CALLS`], under a kernel that always returns to the offset `target`.
    fn sample_with_kernel(&mut self, offset: u64, target: u64) -> (u64, Vec<[u64; 2]>) {
        self.guest.vcpu.poke(USER_CODE, SYSTEM_CALLS);
        self.kick(offset, 0);
        let (guest, mut watch) = (&mut self.guest, Watch::default());
        for _ in 0..1000 {
            if guest.device.take_pmi().is_some() {
                return self.taken();
            }
            watch = self.traced.lock().unwrap().take_watch().unwrap_or(watch);
            let cpu = &mut guest.vcpu.cpu;
            let general = &mut cpu.registers.general;
            if cpu.rip == KERNEL_CODE {
                (cpu.ring, cpu.rip) = (Ring::User, general[RCX]);
            } else if cpu.rip == USER_CODE + SYSCALL {
                (general[RCX], general[R11]) = (USER_CODE + target, cpu.registers.rflags);
                (cpu.ring, cpu.rip) = (Ring::Kernel, KERNEL_CODE);
            } else {
                self.processor.run(&mut guest.vcpu, &watch, 1);
            }
            if watch.needed.contains(&Some(guest.vcpu.cpu.rip)) {
                guest.stop(Stop::Breakpoint);
            }
        }
        panic!("no sample");
    }

    fn kick(&mut self, offset: u64, rounds: u64) {
        let cpu = &mut self.guest.vcpu.cpu;
        (cpu.rip, cpu.registers.general[RCX], cpu.registers.rflags) =
            (USER_CODE + offset, rounds, 2);
        self.guest.start(self.select, 1_000_000_000);
        self.guest.run_to_kick();
    }

    fn taken(&mut self) -> (u64, Vec<[u64; 2]>) {
        let guest = &mut self.guest;
        let ip = guest.drain().first().copied().unwrap_or(guest.vcpu.cpu.rip);
        let mut read = |index| guest.device.read_msr(index, &mut guest.source).unwrap();
        let entries = (0..32).map(|age| [0x1500, 0x1600].map(|first| read(first + age)));
        let stack = entries.filter(|entry| entry[0] != 0).collect();
        (ip - USER_CODE, stack)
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
fn a_loop_of_system_calls_gets_a_short_stack_every_time() {
    let round = [[1, 3], [6, 0]].map(|branch| branch.map(|offset| USER_CODE + offset));
    for (select, skid) in [(CYCLES, 0), (CYCLES | INT, 1)] {
        let mut rig = Rig::new(select, true);
        for _ in 0..50 {
            assert_eq!(
                rig.sample_with_kernel(RESUME, RESUME),
                (RESUME + skid, round.repeat(2))
            );
        }
    }
}

#[test]
fn a_signal_cuts_the_stack_short_and_loses_no_sample() {
    let since_signal = [[6, 0], [HANDLER, RESUME]].map(|b| b.map(|offset| USER_CODE + offset));
    for select in [CYCLES, CYCLES | INT] {
        let mut rig = Rig::new(select, true);
        for _ in 0..50 {
            assert_eq!(rig.sample_with_kernel(1, HANDLER).0, 1);
            assert_eq!(rig.sample_with_kernel(0, HANDLER), (0, since_signal.into()));
        }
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
