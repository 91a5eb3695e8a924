// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Loops whose rounds the registers do not tell apart.

use std::time::Duration;

use super::interrupts::{SECOND_CHANCE_EVERY, X2APIC_IRR_TOP};
use super::*;
use crate::device::Profile;
use crate::sampling::RateLimiter;
use crate::spec::models::Model;
use crate::spec::x86::{RFLAGS_RF, RSI, RSP};
use crate::testing::machine::{KERNEL_CODE, KERNEL_DATA, USER_CODE, USER_DATA, machine};
use crate::testing::vcpu::FakeVcpu;

const PROGRAM: &[u8] = &[
    0xfe, 0x0e, // 1: decb (%rsi)
    0x74, 0x04, // jz 2f
    0x31, 0xc0, // xor %eax, %eax
    0xeb, 0xf8, // jmp 1b
    0x0f, 0x05, // 2: syscall
];
const END: u64 = USER_CODE + 8;
const ZF_AND_PF: u64 = 0x44;
/// The last instruction of the machine's page-fault handler.
const IRET: u64 = KERNEL_CODE + 14 * 16 + 4;

struct Guest {
    vcpu: FakeVcpu,
    device: Device,
    exact: Exact,
    watch: Watch,
    now: Instant,
}

impl Guest {
    /// Counts instructions, with an overflow after `period`, at the top of a loop of ten rounds.
    fn new(period: u64) -> Self {
        let limiter = RateLimiter::new(Duration::ZERO, Default::default()).only_frequencies();
        let mut guest = Self {
            vcpu: machine(),
            device: Device::new(Profile::new(Model::ALL[0].identity(), backing())),
            exact: Exact::new(
                Sampler::new(None, limiter),
                true,
                EventWarnings::of(Model::ALL[0]),
            ),
            watch: Watch::default(),
            now: Instant::now(),
        };
        guest.vcpu.poke(USER_CODE, PROGRAM);
        guest.vcpu.poke(USER_DATA, &[10]);
        guest.vcpu.cpu.registers.general[RSI] = USER_DATA;
        for (index, value) in [(0x4c1, (1 << 48) - period), (0x186, 0x51_00c0), (0x38f, 1)] {
            let source = guest.exact.source();
            guest.device.write_msr(index, value, source).unwrap();
        }
        guest.go_to(USER_CODE);
        guest
    }

    fn go_to(&mut self, rip: u64) {
        let cpu = &mut self.vcpu.cpu;
        (cpu.rip, cpu.ring, cpu.registers.rflags) = (rip, Ring::User, ZF_AND_PF);
    }

    fn stop(&mut self, why: Stop, after: Duration) {
        self.exact.entering(self.now).unwrap();
        self.now += after;
        (self.exact).stopped(why, self.now, &self.vcpu, &mut self.device);
        self.watch = self.exact.take_watch().unwrap_or(self.watch);
    }

    /// The instructions counted, and the traces lost.
    fn tally(&mut self) -> (u64, u64) {
        let counted = self.exact.counts.total(CounterId::general(0).unwrap());
        (counted, self.exact.take_stats().traces_lost)
    }
}

#[test]
fn a_return_that_drops_the_resume_flag_counts_no_round() {
    // With ECX for its count, LOOP is only stepped.
    let loops_to_themselves: [&[u8]; 2] = [&[0xe2, 0xfe], &[0x67, 0xe2, 0xfd]];
    for program in [PROGRAM].into_iter().chain(loops_to_themselves) {
        assert_eq!(tally_after_return(program), (0, 0));
    }
}

#[test]
fn a_load_of_ss_counts_with_the_instruction_that_it_hides() {
    let mut guest = Guest::new(1000);
    // mov %eax, %ss; jmp 1f; nop; 1:
    guest.vcpu.poke(USER_CODE, &[0x8e, 0xd0, 0xeb, 0x01, 0x90]);
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    assert_eq!(guest.watch.needed[0], Some(USER_CODE + 5));
    guest.go_to(USER_CODE + 5);
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    assert_eq!(guest.tally(), (2, 0));
}

fn tally_after_return(program: &[u8]) -> (u64, u64) {
    // The overflow ends the forecast after one round of the longest program.
    let mut guest = Guest::new(4);
    guest.vcpu.poke(USER_CODE, program);
    let (registers, stack) = (guest.vcpu.cpu.registers, KERNEL_DATA + 0xf00);
    let frame = [USER_CODE, 0x33, ZF_AND_PF | RFLAGS_RF, stack, 0];
    (guest.vcpu).poke(stack, frame.map(u64::to_le_bytes).as_flattened());
    (guest.vcpu.cpu.rip, guest.vcpu.cpu.ring) = (IRET, Ring::Kernel);
    guest.vcpu.cpu.registers.general[RSP] = stack;
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    assert!(guest.watch.block_interrupts);

    guest.vcpu.cpu.registers = registers;
    guest.go_to(USER_CODE);
    if guest.watch.needed.contains(&Some(USER_CODE)) {
        guest.stop(Stop::Breakpoint, Duration::ZERO);
    }
    guest.tally()
}

#[test]
fn a_vcpu_that_the_host_held_up_in_the_loop_loses_nothing() {
    let mut guest = Guest::new(1000);
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    assert_eq!(guest.watch.needed[0], Some(END));
    guest.stop(Stop::Kick, 2 * TRACE_TIMEOUT);
    guest.stop(Stop::Kick, TRACE_TIMEOUT / 2);

    guest.go_to(END);
    guest.vcpu.poke(USER_DATA, &[0]);
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    assert_eq!(guest.tally(), (9 * 4 + 2, 0));
}

#[test]
fn a_vcpu_that_never_leaves_the_loop_gets_its_interrupts_back() {
    let mut guest = Guest::new(1000);
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    for blocked in [true, false] {
        guest.stop(Stop::Kick, 2 * TRACE_TIMEOUT);
        assert_eq!(guest.watch.block_interrupts, blocked);
    }
    assert_eq!(guest.tally(), (0, 1));
}

#[test]
fn the_timer_gets_its_turn_among_dense_samples() {
    let mut guest = Guest::new(1000);
    guest.exact.interrupts.first_chances = SECOND_CHANCE_EVERY;
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    assert_eq!(guest.watch.needed[0], Some(USER_CODE + 2));
    guest.go_to(USER_CODE + 2);
    guest.vcpu.cpu.registers.rflags = 4;
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    assert!(!guest.watch.block_interrupts);
    assert_eq!(
        (guest.tally(), guest.exact.interrupts.first_chances),
        ((1, 0), 0)
    );
}

#[test]
fn an_interrupt_that_the_pmis_handler_has_sent_comes_in_after_one_instruction() {
    // Linux's vectors for deferred work, and for the timer.
    for (vector, stop) in [(0xf6, USER_CODE + 2), (0xec, END)] {
        let mut guest = Guest::new(1);
        guest.stop(Stop::Breakpoint, Duration::ZERO);
        guest.go_to(USER_CODE + 2);
        guest.vcpu.cpu.registers.rflags = 4;
        guest.stop(Stop::Breakpoint, Duration::ZERO);
        assert!(guest.device.take_pmi().is_some());

        guest.vcpu.msrs.insert(X2APIC_IRR_TOP, 1 << (vector % 32));
        guest.go_to(USER_CODE);
        guest.stop(Stop::Breakpoint, Duration::ZERO);
        assert_eq!(guest.watch.needed[0], Some(stop));
        assert_eq!(guest.exact.interrupts.come_in_next(), stop != END);
    }
}

#[cfg(feature = "translator")]
#[test]
fn a_vcpu_that_is_reset_in_the_copy_gets_its_interrupts_back() {
    use crate::testing::machine::USER_SELECTORS;

    let mut guest = Guest::new(1 << 40);
    let memory = crate::TranslatorMemory::new(1 << 30, 1).unwrap();
    guest.exact.translator = Some(Translator::new(memory));
    guest.vcpu.cpu.selectors = USER_SELECTORS;
    guest.stop(Stop::Breakpoint, Duration::ZERO);
    assert!(guest.exact.take_detour().is_some());
    guest.vcpu.cpu = Cpu::default();
    assert!(guest.exact.end_detour(&guest.vcpu).is_none());
    assert_eq!(guest.exact.take_watch(), Some(Watch::default()));
}
