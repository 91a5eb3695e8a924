// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Cases for overflows and their interrupts.

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use vm_pmu::Feature;

use super::branches;
use super::counting::{FIXED, check_cycles, check_instructions, check_ref_cycles, check_time};
use crate::selftest::guest::claims;
use crate::selftest::guest::event::{self, Attr, Event};
use crate::selftest::guest::measure::{self, move_to, record, sampling};
use crate::selftest::guest::programs::{self, Instruction, SPIN, STEP, STEP_TRAPS};
use crate::selftest::settings::Settings;
use crate::selftest::skip::claimed;

const LEAST_PERIODS: u64 = 8;

/// Checks that each period ends in a sample of the program.
///
/// Unless counts are exact, a PMU may merge overflows, so periods are long and half may be missed.
fn check_interrupts(settings: &Settings, counting: Attr) -> Result<String> {
    let mut attr = sampling(settings, counting, 0);
    let mut rounds = measure::rounds(settings, SPIN);
    if !settings.exact {
        let trial = measure::run(&[counting], SPIN, rounds)?;
        attr.sample_period = (trial.counts[0] / 4).max(1000);
        rounds *= 3;
    }
    let mut run = measure::run(&[attr], SPIN, rounds)?;
    // On a busy host, a sample can take longer than such a period.
    if !settings.exact && (run.samples.len() as u64) < run.counts[0] / attr.sample_period / 2 {
        attr.sample_period *= 4;
        rounds *= 4;
        run = measure::run(&[attr], SPIN, rounds)?;
    }
    // A busy host can inflate the trial, and so leave too few periods to judge.
    for factor in [2, 4, 8, 16] {
        if run.counts[0] / attr.sample_period < LEAST_PERIODS {
            run = measure::run(&[attr], SPIN, factor * rounds)?;
        }
    }
    for sample in &run.samples {
        Instruction::at(sample.ip)?;
    }
    let periods = run.counts[0] / attr.sample_period;
    let least = if settings.exact { periods } else { periods / 2 };
    let samples = run.samples.len() as u64;
    let seen = format!("{samples} interrupts in {periods} periods");
    ensure!((least.max(1)..=periods).contains(&samples), seen);
    Ok(seen)
}

/// Every CPU counts and interrupts.
pub fn overflow(settings: &Settings) -> Result<String> {
    let cpus = sched_getaffinity(Some(rustix::process::Pid::INIT))?;
    let mut seen = Vec::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)) {
        move_to(cpu)?;
        let result = check_interrupts(settings, event::cycles());
        seen.push(result.with_context(|| format!("CPU {cpu}"))?);
    }
    Ok(seen.join("; "))
}

/// Fixed counter `N` counts its event, and interrupts.
pub fn fixed<const N: u32>(settings: &Settings) -> Result<String> {
    claimed(claims::has_fixed_counter(N), "the counter")?;
    let attr = match N {
        0 => event::raw(0x00c0),
        1 => event::raw(0x003c),
        2 => event::raw(0x0300),
        _ => settings
            .backed(Feature::Topdown)
            .and(claims::named_event("slots"))?,
    };
    let counted = match N {
        0 => check_instructions(settings, &[attr]),
        1 => check_cycles(settings, attr),
        2 => check_ref_cycles(settings, attr),
        _ => check_time(settings, attr, 40, 4000),
    }?;
    let counter = Event::open(attr, None)?.counter()?;
    ensure!(counter == FIXED + N, "the event ran on {counter:#x}");
    Ok(format!("{counted}; {}", check_interrupts(settings, attr)?))
}

/// A program under the most detailed sampling sees no trap flag, and can step itself.
pub fn stepping(settings: &Settings) -> Result<String> {
    let mut attr = branches::stacks(settings, event::cycles(), branches::ANY)
        .unwrap_or_else(|_| sampling(settings, event::cycles(), 0));
    attr.set_precise_ip(if claims::has_pebs() { 2 } else { 0 });
    programs::count_traps();
    let run = record(settings, &[attr], STEP)?;
    ensure!(run.result < 0x100, "the program saw a trap flag");
    let seen = format!("{} traps in {STEP_TRAPS} steps", run.result);
    ensure!(run.result == STEP_TRAPS, seen);
    Ok(seen)
}
