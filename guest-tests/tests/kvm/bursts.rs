// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A guest ends in the same state whether it makes its accesses itself or a burst does.

use kvm_bindings::kvm_regs;
use vm_memory::{Bytes, GuestAddress};
use vm_pmu::{Counters, Stats};

use crate::guest::{self, DATA, GP, MEMORY_SIZE};
use crate::machine::{Exit, Machine, PMC0, config};

const ROUNDS: u64 = 200;

/// Passes a checksum through a stopped counter and memory. One write in sixteen faults.
fn script() -> &'static [u8] {
    code!(
        "cli; mov edi, 0x100000; mov esi, 200",
        "2: imul eax, eax, 31; add eax, esi; xor edx, edx; test sil, 15; jnz 3f; dec edx",
        "3: cmp eax, edx; wrmsr; rdmsr; stosq; add [rdi + 4096], ax; shld rbx, rax, 7",
        "push rcx; xor ecx, ecx; rdpmc; pop rcx; mov [rdi + 8192], eax",
        "dec esi; jnz 2b",
    )
}

/// Runs the script. A guest that is `moved` goes to a new VM after each of its traps.
fn run(bursts: bool, moved: bool) -> ((kvm_regs, Vec<u8>), Stats) {
    let mut config = config(Counters::Clock);
    config.bursts = bursts;
    let mut cpu = Machine::new(&config).cpu(0);
    guest::keep_ram_from_ring_3(&cpu.memory);
    cpu.call(0, code!("mov rax, cr3; mov cr3, rax"), 0, 0);
    cpu.start(0, script(), PMC0.into(), 1);
    let mut stats = Stats::default();
    loop {
        let exit = cpu.step();
        if exit == Exit::Done {
            break;
        }
        if moved && exit == Exit::Pmu {
            cpu.pause();
            stats += cpu.pmu.stats();
            cpu.migrate(&config);
        }
    }
    stats += cpu.pmu.stats();
    assert_eq!(cpu.taken(GP), ROUNDS / 16);
    assert_ne!(cpu.word(DATA + 8 * (ROUNDS - 1)), 0);

    let mut memory = vec![0; MEMORY_SIZE];
    cpu.memory.read_slice(&mut memory, GuestAddress(0)).unwrap();
    // A trapped RDPMC leaves an exception's frame below the stack pointer.
    let stack = guest::own_page(0) as usize + 0xb000;
    memory[stack..stack + 0x1000].fill(0);
    ((cpu.fd.get_regs().unwrap(), memory), stats)
}

kvm_tests!(
    fn registers_and_memory_come_out_the_same() {
        let (expected, stats) = run(false, false);
        assert_eq!((stats.exits.msr, stats.exits.rdpmc), (2 * ROUNDS, ROUNDS));
        for moved in [false, true] {
            let (state, stats) = run(true, moved);
            assert_eq!(state.0, expected.0);
            assert!(state.1 == expected.1);
            let exits = stats.exits.msr + stats.exits.rdpmc;
            assert_eq!(exits + stats.traps_in_bursts, 3 * ROUNDS);
            assert!(exits <= 2 * (ROUNDS / 16) + 1, "{stats:?}");
        }
    }
);
