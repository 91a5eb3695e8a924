// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The rows that need no operating system in the guest: single traps, and memory.
//!
//! The benchmark runs itself inside the emulated host to measure them.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;
use std::{env, io};

use kvm_bindings::{KVM_SYNC_X86_REGS, KVM_SYNC_X86_SREGS};
use kvm_ioctls::{Kvm, VcpuExit, VcpuFd};
use perf_event_open_sys::bindings::{PERF_TYPE_TRACEPOINT, perf_event_attr};
use vm_memory::GuestMemoryMmap;
use vm_pmu::{Claim, Host, VcpuPmu};
use vm_pmu_guest_tests::{Run, read_text};

use crate::ROUNDS;
use crate::machine::{DATA, Machine, program, set_breakpoint, wrmsr};
use crate::table::{Table, median};

/// The argument with which the benchmark runs itself.
pub const INSIDE: &str = "--inside-emulated-host";

const WARM_UP: usize = 200;
const EXITS: usize = 200;
const TURNS: usize = 40;
/// A trap within this many seconds of the median was not interrupted by the host.
const QUICK: f64 = 50e-6;
const SAMPLES: u64 = 30;

const FIXED_CTR1: u32 = 0x30a;
const FIXED_CTR_CTRL: u32 = 0x38d;
const GLOBAL_STATUS: u32 = 0x38e;
const GLOBAL_CTRL: u32 = 0x38f;
const GLOBAL_STATUS_RESET: u32 = 0x390;
const CYCLES: u64 = 1 << 33;

/// Counts the bytes that the heap holds, and has ever given out.
struct Heap;

static HELD: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// A vCPU with its PMU.
struct Served<'a>(VcpuFd, VcpuPmu<&'a GuestMemoryMmap>);

impl<'a> Served<'a> {
    fn new(kvm: &Kvm, host: &Host, machine: &'a Machine) -> Self {
        let vm_pmu = machine.add_pmu(kvm, host);
        let mut vcpu = machine.add_vcpu(kvm);
        let mut pmu = vm_pmu.create_vcpu(&vcpu, &machine.memory).unwrap();
        pmu.bind_thread().unwrap();
        pmu.before_run(&mut vcpu).unwrap();
        Self(vcpu, pmu)
    }

    /// Runs to the next exit and serves it. Returns whether it was a trap, and how much `gauge`
    /// grew outside `KVM_RUN`.
    fn exit(&mut self, mut gauge: impl FnMut() -> u64) -> (bool, u64) {
        let exit = self.0.run();
        let before = gauge();
        let claim = self.1.handle_exit(&exit);
        match exit {
            Ok(VcpuExit::IoOut(..)) => {}
            Ok(exit) => assert!(claim == Claim::Mine, "{exit:?}"),
            Err(error) => assert_eq!(error.errno(), libc::EINTR),
        }
        self.1.before_run(&mut self.0).unwrap();
        (claim == Claim::Mine, gauge() - before)
    }
}

/// The seconds that a call of the first of `exits` takes, then the others' times against it.
///
/// They take short turns, so that a change in the machine's speed reaches them all.
fn compare<const N: usize>(mut exits: [&mut dyn FnMut(); N]) -> [f64; N] {
    let mut turn = || {
        exits.each_mut().map(|exit| {
            let start = Instant::now();
            (0..EXITS).for_each(|_| exit());
            start.elapsed().as_secs_f64() / EXITS as f64
        })
    };
    turn();
    let turns = [(); TURNS].map(|()| turn());
    std::array::from_fn(|index| match index {
        0 => median(&turns.map(|times| times[0])),
        _ => median(&turns.map(|times| times[index] / times[0])),
    })
}

/// Counts this thread's system calls, without the reads of the count.
fn system_calls() -> impl FnMut() -> u64 {
    let id = read_text("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id");
    let mut attr = perf_event_attr {
        type_: PERF_TYPE_TRACEPOINT,
        size: size_of::<perf_event_attr>() as u32,
        config: id.trim().parse().unwrap(),
        ..Default::default()
    };
    // SAFETY: `attr` is live, and states its size.
    let fd = unsafe { perf_event_open_sys::perf_event_open(&mut attr, 0, -1, -1, 0) };
    assert!(fd >= 0, "{}", io::Error::last_os_error());
    // SAFETY: the descriptor is new, and nothing else owns it.
    let (mut event, mut reads) = (unsafe { File::from_raw_fd(fd) }, 0);
    move || {
        let mut count = [0; 8];
        event.read_exact(&mut count).unwrap();
        reads += 1;
        u64::from_ne_bytes(count) - reads
    }
}

/// The heap that a vCPU holds after some PEBS samples with 32 branches, and after ten times as
/// many, in MiB; and the allocations in between.
fn memory(kvm: &Kvm, host: &Host) -> [f64; 3] {
    const RELOAD: u64 = (1 << 48) - 1_000_000;
    const BUFFER: u64 = DATA + 0x1000;
    let setup = [
        // IA32_DS_AREA, MSR_PEBS_DATA_CFG, IA32_PEBS_ENABLE and IA32_LBR_CTL.
        (0x600, DATA),
        (0x3f2, 31 << 24 | 0xb),
        (0x3f1, CYCLES),
        (0x14ce, 0x7f_0003),
        (FIXED_CTR1, RELOAD),
        (FIXED_CTR_CTRL, 1 << 36 | 0x30),
        (GLOBAL_CTRL, CYCLES),
    ];
    // mov dword [DATA + 0x28], BUFFER, which empties the buffer
    let [index, base] = [DATA + 0x28, BUFFER].map(|address| (address as u32).to_le_bytes());
    let body = [&[0xc7, 0x04, 0x25][..], &index, &base].concat();
    let machine = Machine::new(kvm, &program(&setup, &body));
    for (offset, address) in [(0x20, 0), (0x28, 0), (0x30, 0x8000), (0x38, 0x7000)] {
        machine.poke(DATA + offset, BUFFER + address);
    }
    for counter in 0..48 {
        machine.poke(DATA + 0x40 + 8 * counter, RELOAD);
    }

    let without = HELD.load(Relaxed);
    let mut served = Served::new(kvm, host, &machine);
    let [early, late] = [SAMPLES, 10 * SAMPLES].map(|samples| {
        while served.1.stats().samples < samples {
            served.exit(|| 0);
        }
        [HELD.load(Relaxed) - without, ALLOCATIONS.load(Relaxed)].map(|count| count as f64)
    });
    assert!(served.1.stats().forecasts >= 10 * SAMPLES);
    let mib = f64::from(1 << 20);
    [early[0] / mib, late[0] / mib, late[1] - early[1]]
}

/// Prints each figure's value in each round, as JSON.
pub fn measure() {
    // SAFETY: every x86-64 CPU has CPUID, and any leaf may be read.
    #[allow(unused_unsafe, reason = "the intrinsic is safe only in newer Rust")]
    let hypervisor = unsafe { std::arch::x86_64::__cpuid(0x4000_0000) };
    assert!(
        hypervisor.ebx.to_le_bytes() == *b"TCGT",
        "not the emulated host"
    );
    let kvm = &Kvm::new().unwrap();
    let host = &Host::probe(kvm).unwrap();

    // A write, then mov ecx, GLOBAL_STATUS; rdmsr.
    let read = [&[0xb9][..], &GLOBAL_STATUS.to_le_bytes(), &[0x0f, 0x32]].concat();
    let accesses = [wrmsr(GLOBAL_STATUS_RESET, 0), read].concat();
    let traps = program(&[(FIXED_CTR_CTRL, 0x30), (GLOBAL_CTRL, CYCLES)], &accesses);
    // out 0x80, al
    let port = program(&[], &[0xe6, 0x80]);
    let bare = |code: &[u8], prepare: fn(&mut VcpuFd)| {
        let machine = Machine::new(kvm, code);
        machine.filter_msrs(FIXED_CTR_CTRL);
        let mut vcpu = machine.add_vcpu(kvm);
        prepare(&mut vcpu);
        move || {
            let _alive = &machine;
            match vcpu.run() {
                Ok(exit) => assert!(!matches!(exit, VcpuExit::Shutdown)),
                // The PMU of another machine has kicked this thread.
                Err(error) => assert_eq!(error.errno(), libc::EINTR),
            }
        }
    };
    let equip = |vcpu: &mut VcpuFd| {
        set_breakpoint(vcpu);
        vcpu.get_kvm_run().kvm_valid_regs = (KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS).into();
    };

    let mut results = BTreeMap::<_, Vec<_>>::new();
    let mut note = |name, value: f64| results.entry(name).or_default().push(value);
    for _ in 0..ROUNDS {
        let machine = Machine::new(kvm, &traps);
        let mut served = Served::new(kvm, host, &machine);
        let times = compare([
            &mut bare(&traps, |_| ()),
            &mut bare(&traps, |vcpu| set_breakpoint(vcpu)),
            &mut bare(&traps, equip),
            &mut || _ = served.exit(|| 0),
        ]);
        for (name, time) in ["empty", "breakpoint", "registers", "trap"]
            .into_iter()
            .zip(times)
        {
            note(name, time);
        }
        drop(served);

        let machine = Machine::new(kvm, &port);
        let mut served = Served::new(kvm, host, &machine);
        let [_, idle] = compare([&mut bare(&port, |_| ()), &mut || _ = served.exit(|| 0)]);
        note("idle", idle);
        drop(served);

        let [early, late, allocations] = memory(kvm, host);
        note("early", early);
        note("late", late);
        note("allocations", allocations);
    }
    // Last, as the tracepoint slows every system call.
    let mut gauge = system_calls();
    for _ in 0..ROUNDS {
        let machine = Machine::new(kvm, &traps);
        let mut served = Served::new(kvm, host, &machine);
        let exits = std::iter::repeat_with(|| {
            let start = Instant::now();
            let (trap, calls) = served.exit(&mut gauge);
            (trap, calls as f64, start.elapsed().as_secs_f64())
        });
        let exits = Vec::from_iter(exits.skip(WARM_UP).take(TURNS * EXITS));
        let usual = median(&Vec::from_iter(exits.iter().map(|exit| exit.2)));
        for (name, longest) in [("quick calls", usual + QUICK), ("calls", f64::MAX)] {
            // A kick's signal may land in the trap before it.
            let traps = exits.windows(2).filter(|pair| pair[0].0 && pair[1].0);
            let chosen = traps.filter(|pair| pair[0].2 < longest);
            let calls = Vec::from_iter(chosen.map(|pair| pair[0].1));
            note(name, calls.iter().sum::<f64>() / calls.len() as f64);
        }
    }
    println!("{}", serde_json::to_string(&results).unwrap());
}

pub struct Results(BTreeMap<String, Vec<f64>>);

impl Results {
    pub fn fetch() -> Self {
        let this = env::current_exe().unwrap();
        let output = Run::new("cost-traps")
            .args(["emulate", "--timeout", "500", "--copy"])
            .args([
                this.as_os_str(),
                "--".as_ref(),
                this.as_os_str(),
                INSIDE.as_ref(),
            ])
            .output();
        Self(serde_json::from_slice(&output.success().stdout).unwrap())
    }

    /// In seconds.
    fn empty_exit(&self) -> &[f64] {
        &self.0["empty"]
    }

    pub fn report(&self, table: &mut Table, wanted: &dyn Fn(&str) -> bool) {
        let micros = self.empty_exit().iter().map(|time| time * 1e6).collect();
        table.row("An MSR exit that does nothing, µs", &[micros]);
        let mut row = |group, name: &str, measure| {
            if wanted(group) {
                table.row(measure, std::slice::from_ref(&self.0[name]));
            }
        };
        row("traps", "trap", "A register's trap, against that exit");
        row(
            "traps",
            "breakpoint",
            "That exit with a breakpoint set, against it",
        );
        row(
            "traps",
            "registers",
            "The same with the registers copied out",
        );
        row(
            "traps",
            "quick calls",
            "System calls besides `KVM_RUN`, for a trap that nothing interrupts",
        );
        row("traps", "calls", "The mean for all traps");
        row(
            "idle",
            "idle",
            "Not profiling: the VMM's own exit, against no PMU",
        );
        row(
            "memory",
            "early",
            "Heap for each vCPU after 30 samples, MiB",
        );
        row("memory", "late", "After 300 samples");
        row("memory", "allocations", "Allocations in between");
    }
}
