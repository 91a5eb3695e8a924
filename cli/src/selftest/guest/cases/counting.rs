// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Cases for events that only count.

use anyhow::{Context, Result, ensure};
use perf_event_open_sys::bindings::{
    PERF_COUNT_HW_BRANCH_INSTRUCTIONS, PERF_COUNT_HW_BRANCH_MISSES, PERF_COUNT_HW_CACHE_MISSES,
    PERF_COUNT_HW_CACHE_REFERENCES, PERF_COUNT_HW_INSTRUCTIONS, PERF_COUNT_HW_REF_CPU_CYCLES,
};
use vm_pmu::Feature;

use crate::selftest::guest::claims;
use crate::selftest::guest::event::{self, Attr, Event, generic, raw};
use crate::selftest::guest::measure::{RUN_TICKS, check_count, count, rounds, run};
use crate::selftest::guest::programs::{CALLS, DICE, Instruction, MISS, Program, SPIN};
use crate::selftest::settings::Settings;
use crate::selftest::skip::{Skip, claimed};

/// RDPMC's number for Intel's fixed counter 0.
pub const FIXED: u32 = 1 << 30;
/// Without a counter mask this flag changes nothing, but it keeps Linux from using a fixed counter.
const INVERT: u64 = 1 << 23;
/// How many usual runs `rings` joins into one. A ring's share may be an estimate, and the kernel of
/// a slow guest can take most of a single run.
const RINGS_RUNS: u64 = 10;

/// The kernel's drivers accepted what CPUID claims.
pub fn driver(_: &Settings) -> Result<String> {
    let (counters, depth) = (claims::general_counters(), claims::branch_depth());
    let (core, ibs) = (claims::has_driver("cpu"), claims::has_driver("ibs_op"));
    claimed(counters != 0 || core, "any counter")?;
    let lbr = claims::has_arch_lbr() || claims::has_lbr_ext_v2();
    for (what, claims, accepted) in [
        ("counters", true, core),
        ("branch records", lbr, depth != 0),
        ("IBS", claims::has_ibs(), ibs),
    ] {
        ensure!(accepted || !claims, "CPUID has {what}; the kernel has not");
    }
    let name = claims::describe("cpu/caps/pmu_name").unwrap_or("unnamed".into());
    let precision = claims::number("cpu/caps/max_precise");
    Ok(format!(
        "{name}: {counters} general counters, precision {precision}, {depth} branch records"
    ))
}

/// Checks an event that advances between `least` and `most` times in 100 ticks of the TSC.
pub fn check_time(settings: &Settings, attr: Attr, least: u64, most: u64) -> Result<String> {
    let run = count(settings, &[attr], SPIN)?;
    if settings.exact {
        return check_count(settings, run.counts[0], Instruction::count(run.rounds), 0);
    }
    // The vCPU may have waited for part of the run, but not for less than the work takes.
    let plausible = RUN_TICKS / 100 * least..=run.ticks / 100 * most;
    let seen = format!("counted {} in {} TSC ticks", run.counts[0], run.ticks);
    ensure!(plausible.contains(&run.counts[0]), seen);
    Ok(seen)
}

/// A PMU that cannot count instructions has only time to go by. Real cycles follow the turbo.
pub fn check_cycles(settings: &Settings, attr: Attr) -> Result<String> {
    let most = need_instructions(settings).map_or(105, |()| 300);
    check_time(settings, attr, 40, most)
}

pub fn check_ref_cycles(settings: &Settings, attr: Attr) -> Result<String> {
    settings.backed(Feature::RefCycles)?;
    check_time(settings, attr, 40, 105)
}

/// Skips the case unless the PMU counts instructions. Their raw encodings open regardless.
fn need_instructions(settings: &Settings) -> Result<()> {
    settings.backed(Feature::Instructions)?;
    Event::open(generic(PERF_COUNT_HW_INSTRUCTIONS), None).map(drop)
}

/// Checks that each of `attrs` counts instructions.
pub fn check_instructions(settings: &Settings, attrs: &[Attr]) -> Result<String> {
    need_instructions(settings)?;
    let run = count(settings, attrs, SPIN)?;
    let check = |&count| check_count(settings, count, Instruction::count(run.rounds), 1);
    let seen: Vec<_> = run.counts.iter().map(check).collect::<Result<_>>()?;
    Ok(seen.join("; "))
}

pub fn cycles(settings: &Settings) -> Result<String> {
    settings.backed(Feature::Cycles)?;
    check_cycles(settings, event::cycles())
}

pub fn ref_cycles(settings: &Settings) -> Result<String> {
    check_ref_cycles(settings, generic(PERF_COUNT_HW_REF_CPU_CYCLES))
}

pub fn instructions(settings: &Settings) -> Result<String> {
    check_instructions(settings, &[generic(PERF_COUNT_HW_INSTRUCTIONS)])
}

pub fn branches(settings: &Settings) -> Result<String> {
    settings.backed(Feature::Branches)?;
    let attr = generic(PERF_COUNT_HW_BRANCH_INSTRUCTIONS);
    let run = count(settings, &[attr], SPIN)?;
    let known = Instruction::branches(run.rounds);
    check_count(settings, run.counts[0], known, 1)
}

/// Checks an event that `program` causes about once a round, and [`SPIN`] hardly ever.
fn check_mishap(settings: &Settings, event: u32, program: Program) -> Result<String> {
    let often = count(settings, &[generic(event)], program)?;
    let seldom = count(settings, &[generic(event)], SPIN)?;
    let [a, b] = [often, seldom].map(|run| run.counts[0] as f64 / run.rounds as f64);
    let seen = format!("{a:.3} a round where it is provoked, and {b:.3} where not");
    ensure!((0.2..8.0).contains(&a) && b < 0.02, seen);
    Ok(seen)
}

pub fn branch_misses(settings: &Settings) -> Result<String> {
    settings.backed(Feature::BranchMisses)?;
    check_mishap(settings, PERF_COUNT_HW_BRANCH_MISSES, DICE)
}

pub fn cache_references(settings: &Settings) -> Result<String> {
    settings.backed(Feature::CacheReferences)?;
    check_mishap(settings, PERF_COUNT_HW_CACHE_REFERENCES, MISS)
}

pub fn cache_misses(settings: &Settings) -> Result<String> {
    settings.backed(Feature::CacheMisses)?;
    check_mishap(settings, PERF_COUNT_HW_CACHE_MISSES, MISS)
}

/// The slots, and their four shares.
pub fn topdown_group() -> Result<Vec<Attr>> {
    let names = [
        "slots",
        "topdown-retiring",
        "topdown-bad-spec",
        "topdown-fe-bound",
        "topdown-be-bound",
    ];
    names.into_iter().map(claims::named_event).collect()
}

/// The four shares add up to the slots, and some slots retire.
pub fn topdown(settings: &Settings) -> Result<String> {
    settings.backed(Feature::Topdown)?;
    let counts = count(settings, &topdown_group()?, SPIN)?.counts;
    let (slots, shares) = (counts[0], &counts[1..]);
    let seen = format!("{slots} slots, shared as {shares:?}");
    let excess = shares.iter().sum::<u64>().abs_diff(slots);
    ensure!(shares[0] != 0 && excess <= slots / 20, seen);
    Ok(seen)
}

/// System calls spend in ring 0 what a loop spends in ring 3, and the rings add up.
pub fn rings(settings: &Settings) -> Result<String> {
    ensure!(
        !settings.exact,
        Skip("exact counts leave out ring 0".into())
    );
    let [user, mut kernel, mut both] = [event::cycles(); 3];
    kernel.set_exclude_kernel(0);
    kernel.set_exclude_user(1);
    both.set_exclude_kernel(0);
    let split = |program| -> Result<[u64; 2]> {
        let rounds = RINGS_RUNS * rounds(settings, program);
        let counts = run(&[both, user, kernel], program, rounds)?.counts;
        check_count(settings, counts[1] + counts[2], counts[0], 10).context("the rings' sum")?;
        Ok([counts[1], counts[2]])
    };
    let (calls, spin) = (split(CALLS)?, split(SPIN)?);
    let seen = format!("rings 3 and 0 count {calls:?} in system calls, and {spin:?} in a loop");
    // On a busy host either run may last any time, so only ring 3's shares can be compared.
    let share = |[user, kernel]: [u64; 2]| user as f64 / (user + kernel) as f64;
    ensure!(
        share(calls) < share(spin) && calls[1] > RINGS_RUNS * RUN_TICKS / 10,
        seen
    );
    Ok(seen)
}

/// All general counters count at once, and agree.
pub fn general_counters(settings: &Settings) -> Result<String> {
    let number = claims::general_counters() as usize;
    claimed(number != 0, "a number of counters")?;
    let attr = match claims::is_intel() {
        true => raw(0x3c | INVERT),
        false => event::cycles(),
    };
    let counts = count(settings, &vec![attr; number], SPIN)?.counts;
    let seen = format!("counted {counts:?}");
    let agrees = |&count| count != 0 && check_count(settings, count, counts[0], 5).is_ok();
    ensure!(counts.iter().all(agrees), seen);
    Ok(seen)
}

/// 0x0100 counts instructions on fixed counter 0, beside 0x00c0 on a general counter.
pub fn pseudo_encoding(settings: &Settings) -> Result<String> {
    claimed(claims::has_fixed_counter(0), "fixed counter 0")?;
    let counter = Event::open(raw(0x0100), None)?.counter()?;
    claimed(counter == FIXED, "the pseudo-encoding 0x0100")?;
    check_instructions(settings, &[raw(0x00c0), raw(0x0100)])
}

/// In a general counter's selector, the pseudo-encodings count nothing.
pub fn pseudo_on_general(settings: &Settings) -> Result<String> {
    claimed(claims::has_fixed_counter(0), "fixed counters")?;
    // Where there are slots, Linux takes their encoding for that counter or not at all.
    let last = if claims::has_fixed_counter(3) { 3 } else { 4 };
    for config in (1..=last).map(|umask| umask << 8) {
        let attr = raw(config | INVERT);
        let counter = Event::open(attr, None)?.counter()?;
        ensure!(counter < FIXED, "{config:#06x} got a fixed counter");
        let counts = count(settings, &[event::cycles(), attr], SPIN)?.counts;
        ensure!(
            counts[0] != 0 && counts[1] == 0,
            "cycles and {config:#06x} counted {counts:?}"
        );
    }
    Ok(format!("0x0100 to {:#06x} counted 0", last << 8))
}
