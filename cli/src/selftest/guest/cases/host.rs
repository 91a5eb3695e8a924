// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Cases that compare the guest's PMU with the host's own.
//!
//! Each figure is measured twice by the same code: on the host before the guest boots, and in the guest.

use std::thread;

use anyhow::{Result, anyhow, ensure};
use perf_event_open_sys::bindings::{
    PERF_COUNT_HW_BRANCH_INSTRUCTIONS, PERF_COUNT_HW_BRANCH_MISSES, PERF_COUNT_HW_CACHE_MISSES,
    PERF_COUNT_HW_CPU_CYCLES, PERF_COUNT_HW_INSTRUCTIONS, PERF_SAMPLE_ADDR,
};
use rustix::thread::{CpuSet, sched_getaffinity};
use vm_pmu::Feature;

use super::counting::topdown_group;
use super::precise::{ALL_LOADS, ibs};
use crate::selftest::guest::claims;
use crate::selftest::guest::event::{self, Attr, generic};
use crate::selftest::guest::measure::{move_to, pebs, record, run, sampling};
use crate::selftest::guest::programs::{DICE, Instruction, MISS, Program, SPIN};
use crate::selftest::guest::sample::Sample;
use crate::selftest::settings::Settings;
use crate::selftest::skip::Skip;

/// How close the guest's figure has to come to the host's.
#[derive(Clone, Copy)]
enum Bound {
    Percent(u64),
    /// For a share in thousandths.
    Points(u64),
    /// As many as the host has, unless the guest's model has fewer.
    Counters,
    AtMostTwice,
}

impl Bound {
    fn holds(self, guest: u64, host: u64) -> bool {
        match self {
            Self::Percent(percent) => guest.abs_diff(host) <= host / 100 * percent,
            Self::Points(points) => guest.abs_diff(host) <= points,
            Self::Counters => guest >= host.min(claims::general_counters().into()),
            Self::AtMostTwice => guest / 2 <= host,
        }
    }
}

/// Its name, the feature that it needs, its bound, and how it is measured.
type Figure = (&'static str, Feature, Bound, fn(&Settings) -> Result<u64>);

/// Each case, with the unit of its figures.
#[rustfmt::skip]
const TOPICS: [(&str, &str, &[Figure]); 6] = {
    use Bound::*;
    use Feature::*;
    [
        ("host-counts", "in 1000 rounds", &[
            ("instructions", Instructions, Percent(1), |s| rate(s, PERF_COUNT_HW_INSTRUCTIONS, SPIN, 1)),
            ("branches", Branches, Percent(1), |s| rate(s, PERF_COUNT_HW_BRANCH_INSTRUCTIONS, SPIN, 1)),
            // These vary with the core, and with what its sibling thread does.
            ("cycles", Cycles, Percent(50), |s| rate(s, PERF_COUNT_HW_CPU_CYCLES, SPIN, 1)),
            ("branch-misses", BranchMisses, Percent(25), |s| rate(s, PERF_COUNT_HW_BRANCH_MISSES, DICE, 20)),
            ("cache-misses", CacheMisses, Percent(50), |s| rate(s, PERF_COUNT_HW_CACHE_MISSES, MISS, 1000)),
        ]),
        ("host-overflows", "in 1000 periods", &[("interrupts", Instructions, Points(130), interrupts)]),
        ("host-constraints", "at once", &[("counters", Branches, Counters, counters)]),
        ("host-topdown", "in 1000 slots", &[
            ("retiring", Topdown, Points(150), |s| share_of_slots(s, 0)),
            ("bad-spec", Topdown, Points(150), |s| share_of_slots(s, 1)),
            ("fe-bound", Topdown, Points(150), |s| share_of_slots(s, 2)),
            ("be-bound", Topdown, Points(150), |s| share_of_slots(s, 3)),
        ]),
        ("host-records", "right in 1000", &[("addresses", Precise, Points(50), right_addresses)]),
        ("host-cost", "ticks for 1000 without perf", &[
            ("counting", Cycles, AtMostTwice, |s| slowdown(s, event::cycles())),
            ("sampling", Cycles, AtMostTwice, |s| slowdown(s, sampling(s, event::cycles(), 0))),
        ]),
    ]
};

/// The rounds of [`SPIN`] in a run. On silicon they take about a tenth of a second.
fn rounds(settings: &Settings) -> u64 {
    if settings.exact { 16_000 } else { 128_000_000 }
}

fn per_thousand(part: u64, whole: u64) -> u64 {
    (1000 * part + whole / 2) / whole.max(1)
}

/// The events in 1000 rounds of `program`, each of which takes as long as `cost` of [`SPIN`]'s.
fn rate(settings: &Settings, event: u32, program: Program, cost: u64) -> Result<u64> {
    let run = run(&[generic(event)], program, rounds(settings) / cost)?;
    Ok(per_thousand(run.counts[0], run.rounds))
}

fn interrupts(settings: &Settings) -> Result<u64> {
    const PERIODS: u64 = 16;
    let mut attr = sampling(settings, generic(PERF_COUNT_HW_INSTRUCTIONS), 0);
    // The run ends half a period after its last overflow.
    attr.sample_period = 2 * Instruction::count(rounds(settings)) / (2 * PERIODS + 1);
    let samples = run(&[attr], SPIN, rounds(settings))?.samples;
    Ok(per_thousand(samples.len() as u64, PERIODS))
}

/// The largest group of events on general counters in which each has the known count.
fn counters(settings: &Settings) -> Result<u64> {
    const MOST: usize = 8;
    let (attrs, rounds) = (
        [generic(PERF_COUNT_HW_BRANCH_INSTRUCTIONS); MOST],
        rounds(settings) / 16,
    );
    let known = Instruction::branches(rounds);
    let is_right = |count: &u64| count.abs_diff(known) <= known / 100;
    run(&attrs[..1], SPIN, 1)?;
    let fits = |size: &usize| {
        run(&attrs[..*size], SPIN, rounds).is_ok_and(|run| run.counts.iter().all(is_right))
    };
    Ok((1..=MOST).rev().find(fits).unwrap_or(0) as u64)
}

fn share_of_slots(settings: &Settings, place: usize) -> Result<u64> {
    let counts = run(&topdown_group()?, DICE, rounds(settings) / 20)?.counts;
    Ok(per_thousand(counts[1 + place], counts[0]))
}

/// The precise samples of an access that name its own instruction and address.
fn right_addresses(settings: &Settings) -> Result<u64> {
    let mut attr = match claims::has_driver("ibs_op") {
        true => ibs(settings, "ibs_op", PERF_SAMPLE_ADDR)?,
        false => pebs(settings, event::raw(ALL_LOADS), PERF_SAMPLE_ADDR)?,
    };
    attr.wakeup_events = 1;
    let mut samples = record(settings, &[attr], SPIN)?.samples;
    samples.retain(|sample| sample.address != 0);
    let is_right = |sample: &&Sample| {
        Instruction::at(sample.ip).is_ok_and(|known| known.load | known.store == sample.address)
    };
    let right = samples.iter().filter(is_right).count();
    Ok(per_thousand(right as u64, samples.len() as u64))
}

fn slowdown(settings: &Settings, mut attr: Attr) -> Result<u64> {
    // About perf's default frequency.
    attr.sample_period = u64::from(attr.sample_period != 0) * 1_000_003;
    let quickest = |attrs: &[Attr]| {
        let mut runs = (0..3).map(|_| run(attrs, SPIN, rounds(settings)));
        runs.try_fold(u64::MAX, |least, run| run.map(|run| least.min(run.ticks)))
    };
    Ok(per_thousand(quickest(&[attr])?, quickest(&[])?))
}

/// What the host's own perf gives.
#[derive(Default)]
pub struct HostFigures {
    pub figures: Vec<(String, u64)>,
    /// The cases for which it gives nothing.
    pub idle_cases: Vec<&'static str>,
    /// Why each other figure is missing.
    pub notes: Vec<String>,
}

impl HostFigures {
    /// Measures the figures of the `chosen` cases on this machine.
    pub fn measure(chosen: impl Fn(&str) -> bool + Sync) -> Result<Self> {
        let measure = || {
            // A hybrid processor's first CPUs are its performance cores, which plain events count on.
            let allowed = sched_getaffinity(None)?;
            move_to(
                (0..CpuSet::MAX_CPU)
                    .find(|cpu| allowed.is_set(*cpu))
                    .unwrap_or(0),
            )?;
            let mut host = Self::default();
            for (case, _, figures) in TOPICS.iter().filter(|topic| chosen(topic.0)) {
                let before = host.figures.len();
                for (name, .., measure) in *figures {
                    match measure(&Settings::default()) {
                        Ok(value) => host.figures.push((name.to_string(), value)),
                        Err(why) => host
                            .notes
                            .push(format!("the host's perf gives no {name}: {why:#}")),
                    }
                }
                host.idle_cases
                    .extend((host.figures.len() == before).then_some(case));
            }
            Ok(host)
        };
        // The VMM's threads are not to inherit that one CPU.
        let ended = thread::scope(|scope| scope.spawn(measure).join());
        ended.map_err(|_| anyhow!("measuring the host's figures panicked"))?
    }
}

/// Compares the figures of the topic at `PLACE`.
pub fn compare<const PLACE: usize>(settings: &Settings) -> Result<String> {
    let (_, unit, figures) = TOPICS[PLACE];
    let (mut seen, mut agree) = (Vec::new(), true);
    for (name, feature, bound, measure) in figures {
        let Some((_, host)) = settings.host.iter().find(|figure| figure.0 == *name) else {
            continue;
        };
        let guest = match settings.backed(*feature).and_then(|()| measure(settings)) {
            Err(error) if error.is::<Skip>() => continue,
            guest => guest?,
        };
        let holds = bound.holds(guest, *host);
        let verdict = if holds { "" } else { ", too far apart" };
        seen.push(format!("{name} {guest} (host {host}{verdict})"));
        agree &= holds;
    }
    ensure!(
        !seen.is_empty(),
        Skip("there is no figure from both the host and the guest".into())
    );
    let seen = format!("{unit}: {}", seen.join(", "));
    ensure!(agree, seen);
    Ok(seen)
}
