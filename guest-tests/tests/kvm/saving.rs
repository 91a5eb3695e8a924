// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Saving, restoring and resetting, at any exit.

use std::thread;

use kvm_bindings::kvm_msi;
use vm_memory::bitmap::Bitmap;
use vm_memory::{GuestMemoryBackend, MmapRegion};
use vm_pmu::{Counters, Error, StateError};

use crate::guest::{self, DATA, GP, NMI};
use crate::machine::{
    AS_NMI, CYCLES, Cpu, DS_AREA, EVTSEL0, Exit, INSTRUCTIONS, INTERRUPT, Machine, PMC0, RECORDS,
    config, cpu, spin,
};

const VALUE: u64 = 0x1234_5678_9abc;

/// Runs the call to its end, and moves to a new VM at every `nth` exit of the PMU's, before the
/// PMU has served it. Returns the call's result, and the number of moves.
fn finish_migrating(cpu: &mut Cpu, counters: Counters, nth: u64) -> (u64, u64) {
    let mut exits = 0;
    loop {
        match cpu.step() {
            Exit::Pmu => exits += 1,
            Exit::Done => return (cpu.own(16) << 32 | cpu.own(0), exits / nth),
            _ => continue,
        }
        if exits % nth == 0 {
            cpu.migrate(&config(counters));
        }
    }
}

kvm_tests!(
    fn a_half_finished_trap_happens_once() {
        let mut cpu = cpu(Counters::Clock);
        cpu.allow_user_rdpmc();
        let mut call = |ring, code, ecx: u32, value| {
            cpu.start(ring, code, ecx.into(), value);
            (
                finish_migrating(&mut cpu, Counters::Clock, 1),
                cpu.taken(GP),
            )
        };
        assert_eq!(call(0, code!("wrmsr"), PMC0, VALUE), ((VALUE, 1), 0));
        assert_eq!(call(0, code!("rdmsr"), PMC0, 0), ((VALUE, 1), 0));
        assert_eq!(call(0, code!("rdpmc"), 0, 0), ((VALUE, 1), 0));
        assert_eq!(call(3, code!("rdpmc"), 0, 0), ((VALUE, 1), 0));
        // The second exit is the fault's arrival at the guest's handler.
        assert_eq!(call(0, code!("wrmsr"), EVTSEL0, !0), ((!0, 2), 1));
    }

    fn a_pending_pmi_arrives_once() {
        for counters in [Counters::Clock, Counters::Exact] {
            let mut cpu = cpu(counters);
            cpu.route_pmi(AS_NMI);
            cpu.overflow_after(CYCLES | INTERRUPT, 100);
            cpu.start(3, spin(), 1000, 0);
            while cpu.pmu.stats().pmis == 0 {
                if cpu.step() == Exit::Done {
                    cpu.start(3, spin(), 1000, 0);
                }
                cpu.pmu.before_run(&mut cpu.fd).unwrap();
            }
            assert_eq!(cpu.taken(NMI), 0);
            cpu.migrate(&config(counters));
            cpu.finish();
            assert_eq!(cpu.taken(NMI), 1, "{counters}");
        }
    }

    fn a_trace_under_way_loses_and_doubles_nothing() {
        let mut cpu = cpu(Counters::Exact);
        cpu.wrmsr(EVTSEL0 + 1, INSTRUCTIONS);
        cpu.record_every(INSTRUCTIONS, 3);
        let start = cpu.start(3, spin(), 30, 0);
        let (_, moves) = finish_migrating(&mut cpu, Counters::Exact, 3);
        assert!(moves >= 6, "{moves}");
        // Thirty rounds of two instructions, and the INT.
        assert_eq!(cpu.rdmsr(PMC0 + 1), 61);
        assert_eq!(cpu.records(), [start, start + 3].repeat(10));
    }

    fn clock_records_go_on_in_each_new_vm() {
        let mut cpu = cpu(Counters::Clock);
        cpu.record_every(CYCLES, 100_000);
        let mut served = 0;
        for round in 1..4 {
            cpu.spin_until(|cpu| cpu.records().len() >= 5 * round);
            cpu.pause();
            let stats = cpu.pmu.stats();
            served += stats.samples + stats.repeated;
            cpu.migrate(&config(Counters::Clock));
        }
        assert_eq!(cpu.records().len() as u64, served);
    }

    fn another_source_takes_over_or_names_what_it_lacks() {
        let mut cpu = cpu(Counters::Clock);
        cpu.wrmsr(PMC0, VALUE);
        for counters in [Counters::Exact, Counters::Clock] {
            cpu.pause();
            cpu.migrate(&config(counters));
            assert_eq!(cpu.rdpmc(0, 0), Some(VALUE));
        }

        cpu.pause();
        let mut richer = self::cpu(Counters::Exact);
        richer.pause();
        let state = richer.pmu.save(&mut richer.fd);
        cpu.pmu.bind_thread().unwrap();
        match cpu.pmu.restore(&state.unwrap()) {
            Err(Error::State(StateError::LostFeature(name))) => assert_eq!(name, "instructions"),
            result => panic!("{result:?}"),
        }
        assert_eq!(cpu.rdpmc(0, 0), Some(VALUE));
    }

    fn a_reset_stops_and_clears_everything() {
        for counters in [Counters::Clock, Counters::Exact] {
            let mut cpu = cpu(counters);
            cpu.record_every(CYCLES, 10_000);
            cpu.spin_until(|cpu| !cpu.records().is_empty());
            cpu.pause();
            cpu.pmu.reset().unwrap();
            let (records, traced) = (cpu.records(), cpu.pmu.stats().instructions_traced);
            cpu.call(3, spin(), 1_000_000, 0);
            assert_eq!(
                [EVTSEL0, PMC0, DS_AREA].map(|index| cpu.rdmsr(index)),
                [0; 3]
            );
            assert_eq!(cpu.records(), records);
            assert_eq!(cpu.pmu.stats().instructions_traced, traced);
        }
    }

    fn an_init_leaves_the_pmu_as_it_is() {
        let machine = Machine::new(&config(Counters::Clock));
        let mut cpu = machine.cpu(1);
        cpu.route_pmi(AS_NMI);
        cpu.wrmsr(EVTSEL0, CYCLES);
        cpu.pause();
        let real_mode = code!(".code16", "mov ecx, 0x186; rdmsr; out 0x10, al", ".code64");
        guest::write(&cpu.memory, 0x9000, real_mode);
        // INIT, then a startup IPI for that page.
        for data in [0xc500, 0x609] {
            let address_lo = 0xfee0_1000;
            let message = kvm_msi {
                address_lo,
                data,
                ..Default::default()
            };
            assert_eq!(machine.vm.signal_msi(message), Ok(1));
        }
        cpu.finish();
        cpu.pause();
        assert_eq!(cpu.fd.get_sregs().unwrap().cs.base, 0x9000);
        assert_eq!(cpu.fd.get_regs().unwrap().rax, CYCLES);

        guest::enter(&cpu.fd, 1);
        cpu.finish();
        let before = cpu.rdpmc(0, 0).unwrap();
        cpu.call(0, spin(), 1_000_000, 0);
        assert!(cpu.rdpmc(0, 0).unwrap() > before);
    }

    fn a_vcpu_moves_between_threads_in_mid_trace() {
        let mut cpu = cpu(Counters::Exact);
        cpu.wrmsr(EVTSEL0, INSTRUCTIONS);
        cpu.start(3, code!("2: cpuid; inc ebp; cmp ebp, 20; jne 2b"), 0, 0);
        let mut done = false;
        while !done {
            let turn = || {
                assert!(matches!(
                    cpu.pmu.before_run(&mut cpu.fd),
                    Err(Error::NotBound)
                ));
                cpu.pmu.bind_thread().unwrap();
                (0..6).any(|_| cpu.step() == Exit::Done)
            };
            done = thread::scope(|scope| scope.spawn(turn).join().unwrap());
            if !done {
                cpu.pmu.settle(&mut cpu.fd).unwrap();
            }
        }
        cpu.pmu.bind_thread().unwrap();
        assert_eq!(cpu.rdmsr(PMC0), 81);
    }

    fn records_are_marked_dirty() {
        let mut cpu = cpu(Counters::Clock);
        cpu.record_every(CYCLES, 100_000);
        let memory = cpu.memory.clone();
        let bitmap = MmapRegion::bitmap(memory.iter().next().unwrap());
        cpu.wrmsr(EVTSEL0, 0);
        let earlier = cpu.records().len();
        bitmap.reset();
        cpu.overflow_after(CYCLES, 100_000);
        cpu.spin_until(|cpu| cpu.records().len() > earlier);
        let dirty = [DATA, DATA + 0x1000, RECORDS].map(|page| bitmap.dirty_at(page as usize));
        assert_eq!(dirty, [true, false, true]);
    }
);
