// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The PMU shares the debug registers with the embedder's debugger, and with the guest.

use kvm_bindings::{
    KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_INJECT_DB, KVM_GUESTDBG_SINGLESTEP, KVM_GUESTDBG_USE_HW_BP,
    KVM_GUESTDBG_USE_SW_BP, kvm_debug_exit_arch, kvm_guest_debug,
};
use vm_pmu::{Counters, Error};

use crate::guest::{DATA, DB, GP, SEEN_DR6, STUBS};
use crate::machine::{CYCLES, Cpu, EVTSEL0, Exit, INSTRUCTIONS, PMC0, cpu, spin};

const VALUE: u64 = 0x1234_5678_9abc;
const DR6_STEP: u64 = 1 << 14;

/// Enables a debugger with these flags, and breakpoints in these registers.
fn debug(cpu: &mut Cpu, flags: u32, breakpoints: &[(usize, u64)]) -> Result<(), Error> {
    let mut setup = kvm_guest_debug {
        control: KVM_GUESTDBG_ENABLE | flags,
        ..Default::default()
    };
    for &(number, address) in breakpoints {
        setup.control |= KVM_GUESTDBG_USE_HW_BP;
        setup.arch.debugreg[number] = address;
        setup.arch.debugreg[7] |= 2 << (2 * number);
    }
    cpu.pmu.set_guest_debug(&mut cpu.fd, &setup)
}

fn detach(cpu: &mut Cpu) {
    let setup = kvm_guest_debug::default();
    cpu.pmu.set_guest_debug(&mut cpu.fd, &setup).unwrap();
}

#[track_caller]
fn stop(cpu: &mut Cpu) -> kvm_debug_exit_arch {
    match cpu.run() {
        Exit::Debug(debug) => debug,
        exit => panic!("{exit:?}"),
    }
}

/// A paused vCPU whose counter 0 holds [`VALUE`], and whose RDPMC trap stays set.
fn reading_cpu() -> Cpu {
    let mut cpu = cpu(Counters::Clock);
    cpu.allow_user_rdpmc();
    cpu.wrmsr(PMC0, VALUE);
    cpu.pause();
    cpu
}

/// Has the guest watch `count` words for writes, start a counter, and write all four words.
fn write_watched_words(counters: Counters, count: u32) -> Cpu {
    let mut cpu = cpu(counters);
    let watch = code!(
        "mov dr0, rcx; add ecx, 8; mov dr1, rcx; add ecx, 8; mov dr2, rcx; add ecx, 8",
        "mov dr3, rcx; mov dr7, rax",
    );
    cpu.call(0, watch, DATA, 0x9999_0000 | 0xaa >> (8 - 2 * count));
    cpu.wrmsr(EVTSEL0, CYCLES);
    let write = code!("mov [rcx], al; mov [rcx + 8], al; mov [rcx + 16], al; mov [rcx + 24], al");
    cpu.call(3, write, DATA, 0);
    cpu
}

/// The guest's debug exceptions, and the watchpoints among their causes.
fn hits(cpu: &Cpu) -> (u64, u64) {
    (cpu.taken(DB), cpu.own(SEEN_DR6) & 0xf)
}

kvm_tests!(
    fn a_debugger_keeps_its_register_and_rdpmc_still_works() {
        let mut cpu = reading_cpu();
        let start = cpu.start(0, code!("rdpmc; nop"), 0, 0);
        debug(&mut cpu, 0, &[(0, DATA), (1, DATA + 1), (3, start + 2)]).unwrap();
        let exit = stop(&mut cpu);
        assert_eq!((exit.pc, exit.dr6 & 0xf), (start + 2, 8));
        detach(&mut cpu);
        assert_eq!(cpu.finish(), VALUE);
        assert_eq!(cpu.rdpmc(0, 0), Some(VALUE));
        assert_eq!([cpu.taken(DB), cpu.taken(GP)], [0, 0]);
    }

    fn a_debugger_may_break_on_the_gp_handler() {
        let mut cpu = reading_cpu();
        cpu.start(0, code!("rdpmc"), 0, 0);
        let handler = STUBS + 16 * u64::from(GP);
        debug(&mut cpu, 0, &[(0, handler)]).unwrap();
        assert_eq!(stop(&mut cpu).pc, handler);
        assert_eq!((cpu.finish(), cpu.taken(GP)), (VALUE, 0));
    }

    fn a_debugger_steps_over_the_pmus_instructions() {
        let mut cpu = reading_cpu();
        let start = cpu.start(
            0,
            code!("rdmsr; xor ecx, ecx; rdpmc; nop; nop"),
            PMC0.into(),
            0,
        );
        debug(&mut cpu, 0, &[(0, start)]).unwrap();
        stop(&mut cpu);
        let stops = [(); 4].map(|()| {
            debug(&mut cpu, KVM_GUESTDBG_SINGLESTEP, &[]).unwrap();
            stop(&mut cpu).pc - start
        });
        assert_eq!(stops, [2, 4, 7, 8]);
        detach(&mut cpu);
        assert_eq!(cpu.finish(), VALUE);
        assert_eq!([cpu.taken(DB), cpu.taken(GP)], [0, 0]);
    }

    fn a_debuggers_exception_is_raised_once() {
        let mut cpu = reading_cpu();
        debug(&mut cpu, KVM_GUESTDBG_INJECT_DB, &[]).unwrap();
        assert_eq!(cpu.rdpmc(0, 0), Some(VALUE));
        // A watchpoint of the guest's makes the PMU set guest debug again.
        cpu.call(0, code!("mov dr0, rcx; mov dr7, rax"), DATA, 0x9_0002);
        cpu.wrmsr(EVTSEL0, CYCLES);
        assert_eq!(cpu.taken(DB), 1);
    }

    fn under_a_debugger_each_ring_counts_but_nothing_is_traced() {
        const USER_CYCLES: u64 = CYCLES & !(1 << 17);
        let mut cpu = reading_cpu();
        debug(&mut cpu, KVM_GUESTDBG_USE_SW_BP, &[]).unwrap();
        cpu.record_every(CYCLES, 100_000);
        cpu.wrmsr(EVTSEL0 + 1, USER_CYCLES);
        cpu.spin_until(|cpu| cpu.rdmsr(PMC0 + 1) > 10_000_000);
        assert_eq!((cpu.records().len(), cpu.pmu.stats().exits.debug), (0, 0));
        cpu.pause();
        detach(&mut cpu);
        cpu.spin_until(|cpu| !cpu.records().is_empty());
        assert!(cpu.pmu.stats().dropped > 0);
    }

    fn a_debugger_that_would_break_the_pmu_is_refused() {
        let all = [0, 1, 2, 3].map(|number| (number, DATA));
        for (counters, breakpoints) in [(Counters::Clock, &all[..]), (Counters::Exact, &[])] {
            let mut cpu = cpu(counters);
            cpu.wrmsr(PMC0, VALUE);
            cpu.pause();
            let refusal = debug(&mut cpu, 0, breakpoints);
            assert!(
                matches!(refusal, Err(Error::DebugConflict(_))),
                "{refusal:?}"
            );
            detach(&mut cpu);
            assert_eq!(cpu.rdpmc(0, 0), Some(VALUE));
        }
    }

    fn the_guest_steps_itself_over_rdpmc() {
        for counters in [Counters::Clock, Counters::Exact] {
            let mut cpu = cpu(counters);
            cpu.allow_user_rdpmc();
            cpu.wrmsr(PMC0, VALUE);
            cpu.wrmsr(EVTSEL0 + 1, INSTRUCTIONS);
            // The flag takes effect after the instruction that follows the first POPF.
            let stepped = code!("push 0x302; popfq; nop; rdpmc; nop; push 0x202; popfq");
            assert_eq!(cpu.attempt(3, stepped, 0, 0), Some(VALUE));
            assert_eq!((cpu.taken(DB), cpu.own(SEEN_DR6) & DR6_STEP), (5, DR6_STEP));
            if counters == Counters::Exact {
                assert_eq!(cpu.rdmsr(PMC0 + 1), 8);
            }
        }
    }

    fn int1_reaches_the_guest_once() {
        let mut cpu = reading_cpu();
        cpu.call(3, code!(".byte 0xf1; nop"), 0, 0);
        assert_eq!(hits(&cpu), (1, 0));
    }

    fn three_watchpoints_fit_and_a_fourth_is_counted() {
        for (count, displaced) in [(3, 0), (4, 1)] {
            let mut cpu = write_watched_words(Counters::Clock, count);
            assert_eq!(hits(&cpu), (3, 0b111));
            assert_eq!(cpu.pmu.stats().guest_breakpoints_displaced, displaced);
        }
    }

    fn one_watchpoint_fits_beside_the_tracer() {
        let mut cpu = write_watched_words(Counters::Exact, 1);
        assert_eq!(hits(&cpu), (1, 1));
        assert_eq!(cpu.rdmsr(PMC0), 5);
    }

    fn a_watchpoint_set_while_counting_is_late_and_counted() {
        let mut cpu = cpu(Counters::Clock);
        cpu.wrmsr(EVTSEL0, CYCLES);
        cpu.call(0, code!("mov dr2, rcx; mov dr7, rax"), DATA, 0x0900_0020);
        while cpu.pmu.stats().guest_breakpoints_late == 0 {
            cpu.call(3, spin(), 100_000, 0);
        }
        cpu.call(3, code!("mov [rcx], al"), DATA, 0);
        assert_eq!(hits(&cpu), (1, 0b100));
    }
);
