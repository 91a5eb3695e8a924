// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Whatever a guest does to its PMU, it keeps running and the VMM's resources stay flat.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use fastrand::Rng;
use vm_pmu::{Counters, Model};

use crate::guest::{self, DATA, NMI};
use crate::machine::{
    AS_NMI, CYCLES, Cpu, Exit, INSTRUCTIONS, INTERRUPT, Machine, RECORDS, config, cpu, spin,
};

/// Pairs of an MSR and a value.
const WRITES: u64 = DATA - 0x8000;

static LOG_LINES: AtomicU64 = AtomicU64::new(0);

struct CountingLog;

impl log::Log for CountingLog {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, _: &log::Record) {
        LOG_LINES.fetch_add(1, Ordering::Relaxed);
    }

    fn flush(&self) {}
}

/// Runs `round` a few times, and checks that only the first takes resources.
fn assert_flat(mut round: impl FnMut()) {
    let _ = log::set_logger(&CountingLog).map(|()| log::set_max_level(log::LevelFilter::Trace));
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    // Allocated rather than resident: the tracer's fixed buffers are first touched in any round.
    let kibibytes = || -> u64 {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let mut words = status
            .split_whitespace()
            .skip_while(|word| *word != "VmData:");
        words.nth(1).unwrap().parse().unwrap()
    };
    round();
    let before = (descriptors(), kibibytes());
    (0..3).for_each(|_| round());
    assert_eq!(descriptors(), before.0);
    assert!(kibibytes() < before.1 + 256, "{before:?} {}", kibibytes());
    // The library has fewer messages than this, and logs none twice.
    assert!(LOG_LINES.load(Ordering::Relaxed) < 32);
}

/// Most random words would only raise #GP, so most of these are nearly right for some register.
fn value(rng: &mut Rng) -> u64 {
    let plausible = [
        CYCLES | INTERRUPT,
        INSTRUCTIONS | INTERRUPT,
        0x53_0076,
        (1 << 48) - 1,
        0xf_0000_00ff,
        0xbbb,
        0x7f_0007,
        0x1f00_000f,
        1 << 17 | 9,
        DATA,
    ];
    match rng.u8(..8) {
        0 => rng.u64(..),
        1 => rng.u64(..) >> rng.u8(..64),
        2 => rng.u64(..4),
        3 => rng.choice(plausible).unwrap() ^ 1 << rng.u8(..64),
        _ => rng.choice(plausible).unwrap(),
    }
}

/// Has the guest write these values, try an RDPMC, and then run in ring 3.
fn write_all(cpu: &mut Cpu, writes: &[[u64; 2]]) {
    guest::write_words(&cpu.memory, WRITES, writes.as_flattened());
    let write_each = code!(
        "mov rsi, rax; mov rdi, rcx",
        "2: mov ecx, [rsi]; mov eax, [rsi + 8]; mov edx, [rsi + 12]; wrmsr",
        "add rsi, 16; dec rdi; jnz 2b",
        "mov ecx, eax; rdpmc",
    );
    cpu.start(0, write_each, writes.len() as u64, WRITES);
    while cpu.run() != Exit::Done {}
    cpu.call(3, spin(), 10, 0);
}

fn scribble(counters: Counters, models: [Model; 3]) {
    let mut rng = Rng::with_seed(8);
    for model in models {
        let mut config = config(counters);
        config.model = Some(model);
        let machine = Machine::new(&config);
        let mut cpu = machine.cpu(0);
        cpu.route_pmi(AS_NMI);
        cpu.allow_user_rdpmc();
        let area = [RECORDS, RECORDS, RECORDS + 0x8000, RECORDS + 0x1000];
        guest::write_words(&cpu.memory, DATA + 0x20, &area);

        let all = Vec::from_iter(machine.pmu.msr_ranges().into_iter().flatten());
        let mut readable = all.clone();
        readable.retain(|&index| cpu.attempt(0, code!("rdmsr"), index, 0).is_some());
        let mut write_each = |mut msrs: Vec<u32>| {
            rng.shuffle(&mut msrs);
            for indices in msrs.chunks(32) {
                let writes = indices.iter().map(|&index| [index.into(), value(&mut rng)]);
                write_all(&mut cpu, &Vec::from_iter(writes));
            }
        };
        write_each(all);
        assert_flat(|| write_each(readable.repeat(2)));
    }
}

kvm_tests!(
    fn random_values_in_every_msr_with_the_clock() {
        scribble(Counters::Clock, [Model::Icx, Model::Spr, Model::Zen4]);
    }

    fn random_values_in_every_msr_with_exact_counts() {
        scribble(Counters::Exact, [Model::Gnr, Model::Srf, Model::Zen4]);
    }

    fn a_period_of_one_leaves_the_guest_time_to_run() {
        let mut cpu = cpu(Counters::Clock);
        cpu.route_pmi(AS_NMI);
        cpu.record_every(CYCLES, 1);
        // With a threshold of zero, each record interrupts too.
        guest::write_words(&cpu.memory, DATA + 0x38, &[0]);
        let started = Instant::now();
        assert_flat(|| {
            guest::write_words(&cpu.memory, DATA + 0x28, &[RECORDS]);
            cpu.call(3, spin(), 5_000_000, 0);
        });
        let most = started.elapsed().as_micros() as u64 / 100;
        assert!((1..most).contains(&cpu.taken(NMI)), "{}", cpu.taken(NMI));
    }
);
