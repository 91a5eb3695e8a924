// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A valid RDPMC gives the counter's value, and any other raises #GP.

use std::time::{Duration, Instant};

use vm_pmu::Counters;

use crate::guest::{self, DATA};
use crate::machine::{CYCLES, Cpu, EVTSEL0, Exit, Machine, PMC0, config, cpu, spin};

const VALUE: u64 = 0x1234_5678_9abc;

/// Spins with interrupts off until the PMU has looked at the vCPU of its own accord.
fn await_a_look(cpu: &mut Cpu) {
    let kicks = cpu.pmu.stats().exits.kick;
    while cpu.pmu.stats().exits.kick == kicks {
        cpu.call(0, code!("cli; 2: dec rcx; jnz 2b"), 100_000, 0);
    }
}

/// Gives the guest a new IDT, whose handlers are at new addresses.
fn change_idt(cpu: &mut Cpu) {
    guest::write_idt(&cpu.memory, DATA, DATA + 0x1000);
    let lidt = code!("push rcx; sub rsp, 2; mov [rsp], ax; lidt [rsp]; add rsp, 10");
    cpu.call(0, lidt, DATA, 0xfff);
}

kvm_tests!(
    fn ring_3_needs_pce_and_ring_0_does_not() {
        let mut cpu = cpu(Counters::Clock);
        // The counter has never been enabled.
        cpu.wrmsr(PMC0, VALUE);
        cpu.wrmsr(PMC0 + 1, 1);
        cpu.wrmsr(EVTSEL0 + 2, CYCLES);
        assert_eq!([cpu.rdpmc(0, 0), cpu.rdpmc(3, 0)], [Some(VALUE), None]);
        cpu.allow_user_rdpmc();
        for ring in [0, 3] {
            let counters = [0, 1, 8, 1 << 30, 1 << 30 | 7, !0];
            let expected = [Some(VALUE), Some(1), None, Some(0), None, None];
            assert_eq!(counters.map(|counter| cpu.rdpmc(ring, counter)), expected);
        }
    }

    fn the_caller_keeps_its_ring_stack_and_flags() {
        let mut cpu = cpu(Counters::Clock);
        cpu.allow_user_rdpmc();
        cpu.wrmsr(PMC0, VALUE);
        let changes = code!(
            "stc; std; pushfq; mov rsi, rsp; rdpmc; pushfq; cld",
            "pop rdx; sub rsi, rsp; pop rax; xor rdx, rax; or rdx, rsi",
            "mov eax, ss; shl eax, 16; mov esi, cs; or eax, esi",
        );
        assert_eq!(cpu.attempt(0, changes, 0, 0), Some(0x10_0008));
        assert_eq!(cpu.attempt(3, changes, 0, 0), Some(0x23_001b));
    }

    fn a_held_trap_needs_no_msr_access() {
        let mut config = config(Counters::Clock);
        config.hold_rdpmc_trap = true;
        let mut cpu = Machine::new(&config).cpu(0);
        cpu.spin_until(|cpu| cpu.pmu.stats().exits.kick > 3);
        assert_eq!(cpu.rdpmc(0, 0), Some(0));
    }

    fn a_disabled_counter_can_be_read_while_interrupts_stay_off() {
        let mut cpu = cpu(Counters::Clock);
        cpu.wrmsr(EVTSEL0, CYCLES);
        cpu.spin_until(|cpu| cpu.rdmsr(PMC0) > 0);
        cpu.call(0, code!("cli; wrmsr"), EVTSEL0.into(), 0);
        let value = cpu.rdmsr(PMC0);
        (0..4).for_each(|_| await_a_look(&mut cpu));
        assert_eq!(cpu.rdpmc(0, 0), Some(value));
    }

    fn an_unused_pmu_causes_no_exit() {
        let mut cpu = cpu(Counters::Clock);
        cpu.wrmsr(PMC0, VALUE);
        let mut last_exit = Instant::now();
        while last_exit.elapsed() < Duration::from_millis(300) {
            cpu.start(0, spin(), 100_000, 0);
            while cpu.step() != Exit::Done {
                last_exit = Instant::now();
            }
            assert!(cpu.pmu.stats().exits.kick < 10);
        }
    }

    fn it_is_the_first_instruction_after_a_restore() {
        let mut cpu = cpu(Counters::Clock);
        cpu.wrmsr(PMC0, VALUE);
        cpu.pause();
        cpu.migrate(&config(Counters::Clock));
        assert_eq!(cpu.rdpmc(0, 0), Some(VALUE));
    }

    fn a_new_idt_is_followed_at_the_next_msr_access() {
        let mut cpu = cpu(Counters::Clock);
        cpu.wrmsr(PMC0, 1);
        change_idt(&mut cpu);
        cpu.wrmsr(PMC0, VALUE);
        assert_eq!(cpu.rdpmc(0, 0), Some(VALUE));
    }

    fn a_rewritten_gate_is_followed_at_the_next_msr_access() {
        let mut cpu = cpu(Counters::Clock);
        change_idt(&mut cpu);
        cpu.wrmsr(PMC0, 1);
        guest::write_idt(&cpu.memory, DATA, DATA + 0x2000);
        cpu.wrmsr(PMC0, VALUE);
        assert_eq!(cpu.rdpmc(0, 0), Some(VALUE));
    }

    fn a_new_idt_is_followed_at_the_next_look() {
        let mut cpu = cpu(Counters::Clock);
        cpu.allow_user_rdpmc();
        cpu.wrmsr(PMC0, VALUE);
        change_idt(&mut cpu);
        await_a_look(&mut cpu);
        assert_eq!(cpu.rdpmc(3, 0), Some(VALUE));
    }

    /// KVM leaves the bit of an interrupt that was once on its way in the run structure.
    fn an_earlier_interrupt_does_not_arrive_again() {
        let mut cpu = cpu(Counters::Clock);
        cpu.allow_user_rdpmc();
        cpu.wrmsr(PMC0, VALUE);
        cpu.pause();
        let mut events = cpu.fd.get_vcpu_events().unwrap();
        (events.interrupt.injected, events.interrupt.nr) = (1, 0x41);
        cpu.fd.set_vcpu_events(&events).unwrap();
        assert_eq!(cpu.rdpmc(3, 0), Some(VALUE));
        assert_eq!(cpu.taken(0x41), 1);
    }
);
