// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The known programs of `programs.s`, and their tables.

use std::arch::x86_64::_rdtsc;
use std::ffi::c_int;
use std::slice;

use anyhow::{Context, Result};

std::arch::global_asm!(include_str!("programs.s"), MARK = const MARK);

/// In [`SPIN`], R8, R9, R10, R15 and both halves of each XMM register hold this plus their number.
pub const MARK: u64 = 0x5a5a_1234_5678_0000;
/// The traps that [`STEP`] causes.
pub const STEP_TRAPS: u64 = 5;

#[repr(C)]
struct Table<T>(*const T, usize);

unsafe extern "C" {
    safe fn vm_pmu_spin(rounds: u64) -> u64;
    safe fn vm_pmu_tour(rounds: u64) -> u64;
    safe fn vm_pmu_dice(rounds: u64) -> u64;
    safe fn vm_pmu_miss(rounds: u64) -> u64;
    safe fn vm_pmu_calls(rounds: u64) -> u64;
    safe fn vm_pmu_step(rounds: u64) -> u64;
    safe fn vm_pmu_on_trap(signal: c_int);
    static vm_pmu_tour_outer: u8;
    static vm_pmu_spin_table: Table<Instruction>;
    static vm_pmu_tour_table: Table<Edge>;
}

/// A loop that runs with this process's events enabled.
#[derive(Clone, Copy)]
pub struct Program(extern "C" fn(u64) -> u64);

/// Loads, stores and register moves: see [`Instruction`].
pub const SPIN: Program = Program(vm_pmu_spin);
/// Each kind of near branch: see [`Edge`].
pub const TOUR: Program = Program(vm_pmu_tour);
/// A branch that cannot be predicted.
pub const DICE: Program = Program(vm_pmu_dice);
/// A load that misses every cache.
pub const MISS: Program = Program(vm_pmu_miss);
/// System calls.
pub const CALLS: Program = Program(vm_pmu_calls);
/// Looks for the trap flag, then sets it. It needs [`count_traps`].
pub const STEP: Program = Program(vm_pmu_step);

impl Program {
    /// Returns the program's result, and the TSC ticks that it took.
    pub fn run(self, rounds: u64) -> (u64, u64) {
        // SAFETY: Every x86-64 CPU has RDTSC.
        let tsc = || unsafe { _rdtsc() };
        let start = tsc();
        let result = self.0(rounds.max(1));
        (result, tsc().wrapping_sub(start))
    }

    /// The rounds that take `ticks` of the TSC when nothing disturbs them. No event may be open.
    pub fn rounds_for(self, ticks: u64) -> u64 {
        let quickest = |rounds| (0..3).map(|_| self.run(rounds).1).min().unwrap_or(0);
        let mut rounds = 256;
        loop {
            match quickest(rounds) {
                ..1_000_000 if rounds < 1 << 24 => rounds *= 4,
                took => return rounds * ticks / took.max(1),
            }
        }
    }
}

/// Installs the handler that [`STEP`] needs.
pub fn count_traps() {
    let handler: extern "C" fn(c_int) = vm_pmu_on_trap;
    // SAFETY: The handler only increments a word of its own.
    unsafe { libc::signal(libc::SIGTRAP, handler as libc::sighandler_t) };
}

/// An instruction of [`SPIN`].
#[derive(Debug)]
#[repr(C)]
pub struct Instruction {
    pub ip: u64,
    /// RAX once it has retired.
    pub rax: u64,
    /// The address that it loads from, or zero.
    pub load: u64,
    /// The address that it stores to, or zero.
    pub store: u64,
}

impl Instruction {
    /// The instructions that retire in `rounds`.
    pub fn count(rounds: u64) -> u64 {
        9 * rounds + 3
    }

    /// The branches among them. The closing system call is one.
    pub fn branches(rounds: u64) -> u64 {
        rounds + 1
    }

    pub fn at(ip: u64) -> Result<&'static Self> {
        let found = Self::all().iter().find(|known| known.ip == ip);
        found.with_context(|| {
            let start = Self::all()[0].ip;
            format!("{ip:#x} is no instruction of the program at {start:#x}")
        })
    }

    fn all() -> &'static [Self] {
        // SAFETY: The assembler made the table, whose rows have this layout, and nothing writes it.
        unsafe { slice::from_raw_parts(vm_pmu_spin_table.0, vm_pmu_spin_table.1) }
    }
}

/// A branch that each round of [`TOUR`] takes.
#[derive(Debug)]
#[repr(C)]
pub struct Edge {
    pub from: u64,
    pub to: u64,
    /// One of `PERF_BR_*`.
    pub kind: u64,
    /// Its place in the round.
    place: u64,
}

impl Edge {
    /// The branches of a round, in the order in which they are taken.
    pub fn round() -> Vec<&'static Self> {
        // SAFETY: As for `Instruction::all`.
        let all = unsafe { slice::from_raw_parts(vm_pmu_tour_table.0, vm_pmu_tour_table.1) };
        let mut round = Vec::from_iter(all);
        round.sort_by_key(|edge| edge.place);
        round
    }

    /// The calls that have not returned when `ip` is next, the youngest first.
    pub fn calls_at(ip: u64) -> Vec<&'static Self> {
        let starts = [
            &raw const vm_pmu_tour_outer as u64,
            TOUR.0 as *const () as u64,
        ];
        let depth = starts.iter().filter(|&&start| ip < start).count();
        Self::round().into_iter().take(depth).rev().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tables_match_the_code() {
        // SAFETY: The callers pass addresses in the programs' code or data.
        let byte = |address: u64| unsafe { *(address as *const u8) };
        SPIN.run(2);
        assert_eq!(Instruction::all().len() as u64, Instruction::count(1));
        for known in Instruction::all() {
            for address in [known.load, known.store].into_iter().filter(|&a| a != 0) {
                assert_eq!(u64::from(byte(address)), known.rax, "{known:x?}");
            }
        }

        TOUR.run(2);
        let round = Edge::round();
        let opcodes = Vec::from_iter(round.iter().map(|edge| byte(edge.from)));
        assert_eq!(opcodes, [0xe8, 0xff, 0xc3, 0xc3, 0xff, 0xeb, 0x75]);
        let depths = Vec::from_iter(round.iter().map(|edge| Edge::calls_at(edge.to).len()));
        assert_eq!(depths, [1, 2, 1, 0, 0, 0, 0]);
    }

    #[test]
    fn the_programs_run_natively() {
        count_traps();
        assert_eq!(STEP.run(3).0, STEP_TRAPS);
        for program in [DICE, MISS, CALLS] {
            assert!(program.rounds_for(100_000_000) > 0);
        }
    }
}
