// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Counts and samples a program, for as long as the PMU under test needs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use perf_event_open_sys::bindings::PERF_SAMPLE_IP;
use rustix::thread::{CpuSet, sched_setaffinity};
use vm_pmu::Feature;

use super::claims;
use super::event::{Attr, Event};
use super::programs::Program;
use super::sample::Sample;
use crate::selftest::settings::Settings;
use crate::selftest::skip::claimed;

/// The length of a run in TSC ticks, and in rounds where counts are exact.
pub const RUN_TICKS: u64 = 100_000_000;
const EXACT_ROUNDS: u64 = 60;

/// Periods. IBS takes only multiples of 16, and neither shares a factor with a round's length.
const PERIOD: u64 = 16 * 62_501;
const EXACT_PERIOD: u64 = 16 * 4;

const LEAST_SAMPLES: usize = 6;
/// How long a run may give no sample, and how long it may give too few.
const SILENCE: Duration = Duration::from_secs(4);
const PATIENCE: Duration = Duration::from_secs(30);

/// The rounds of one run. No event may be open.
pub fn rounds(settings: &Settings, program: Program) -> u64 {
    match settings.exact {
        true => EXACT_ROUNDS,
        false => program.rounds_for(RUN_TICKS),
    }
}

/// What a run gave.
pub struct Run {
    pub rounds: u64,
    pub ticks: u64,
    /// What the program returned.
    pub result: u64,
    /// One for each event.
    pub counts: Vec<u64>,
    /// The last event's samples from ring 3.
    pub samples: Vec<Sample>,
}

/// Runs `program` once under a new group of events.
pub fn run(attrs: &[Attr], program: Program, rounds: u64) -> Result<Run> {
    let events = Event::group(attrs)?;
    let (result, ticks) = program.run(rounds);
    let mut samples = events.last().map_or(Ok(Vec::new()), Event::samples)?;
    // An interrupt may skid into the kernel, and IBS cannot leave the kernel out.
    samples.retain(|sample| sample.user);
    Ok(Run {
        rounds,
        ticks,
        result,
        counts: events.iter().map(Event::read).collect::<Result<_>>()?,
        samples,
    })
}

/// Counts a run of the usual length.
pub fn count(settings: &Settings, attrs: &[Attr], program: Program) -> Result<Run> {
    run(attrs, program, rounds(settings, program))
}

/// Makes `attr` sample the IP, and `fields`.
pub fn sampling(settings: &Settings, mut attr: Attr, fields: u32) -> Attr {
    attr.sample_type |= u64::from(PERF_SAMPLE_IP | fields);
    attr.sample_period = if settings.exact { EXACT_PERIOD } else { PERIOD };
    attr
}

/// Repeats a run, longer each time, until it gives several samples.
pub fn record(settings: &Settings, attrs: &[Attr], program: Program) -> Result<Run> {
    let mut rounds = rounds(settings, program) / if settings.exact { 1 } else { 4 };
    loop {
        let start = Instant::now();
        let run = run(attrs, program, rounds)?;
        let (samples, took) = (run.samples.len(), start.elapsed());
        if samples >= LEAST_SAMPLES {
            return Ok(run);
        }
        let limit = if samples == 0 { SILENCE } else { PATIENCE };
        ensure!(took < limit, "{samples} samples in {took:.1?}");
        rounds *= (2 * LEAST_SAMPLES / samples.max(2)) as u64;
    }
}

/// Checks that `count` is `known`: exactly where counts are exact, and else within `percent`.
pub fn check_count(settings: &Settings, count: u64, known: u64, percent: u64) -> Result<String> {
    let slack = known * percent / 100 * u64::from(!settings.exact);
    let seen = format!("counted {count} of {known}");
    ensure!(count.abs_diff(known) <= slack, seen);
    Ok(seen)
}

/// Makes `attr` sample with PEBS.
pub fn pebs(settings: &Settings, attr: Attr, fields: u32) -> Result<Attr> {
    claimed(claims::has_pebs(), "PEBS")?;
    settings.backed(Feature::Precise)?;
    let mut attr = sampling(settings, attr, fields);
    attr.set_precise_ip(2);
    Ok(attr)
}

/// Confines this process to one CPU.
pub fn move_to(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}
