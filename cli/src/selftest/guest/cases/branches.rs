// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Cases for branch records.

use anyhow::{Context, Result, ensure};
use perf_event_open_sys::bindings::{
    PERF_BR_CALL, PERF_BR_COND, PERF_BR_IND_CALL, PERF_BR_RET, PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
    PERF_SAMPLE_BRANCH_ANY_CALL, PERF_SAMPLE_BRANCH_ANY_RETURN, PERF_SAMPLE_BRANCH_CALL_STACK,
    PERF_SAMPLE_BRANCH_COND, PERF_SAMPLE_BRANCH_COUNTERS, PERF_SAMPLE_BRANCH_NO_CYCLES,
    PERF_SAMPLE_BRANCH_NO_FLAGS, PERF_SAMPLE_BRANCH_STACK, PERF_SAMPLE_BRANCH_TYPE_SAVE,
    PERF_SAMPLE_BRANCH_USER,
};
use vm_pmu::Feature;

pub use perf_event_open_sys::bindings::PERF_SAMPLE_BRANCH_ANY as ANY;

use crate::selftest::guest::claims;
use crate::selftest::guest::event::{self, Attr};
use crate::selftest::guest::measure::{pebs, record, sampling};
use crate::selftest::guest::programs::{DICE, Edge, Program, TOUR};
use crate::selftest::guest::sample::{Branch, Sample};
use crate::selftest::settings::Settings;
use crate::selftest::skip::claimed;

/// Makes `attr` sample the branches of ring 3 that pass `filter`.
pub fn stacks(settings: &Settings, attr: Attr, filter: u32) -> Result<Attr> {
    claimed(claims::branch_depth() != 0, "branch records")?;
    settings.backed(Feature::Lbr)?;
    let mut attr = sampling(settings, attr, PERF_SAMPLE_BRANCH_STACK);
    attr.branch_sample_type = (filter | PERF_SAMPLE_BRANCH_USER).into();
    Ok(attr)
}

/// A sample's branches, without the entries to and returns from the kernel.
pub fn in_ring_3(sample: &Sample) -> impl Iterator<Item = &Branch> {
    let is_user = |address: u64| address.cast_signed() > 0;
    let branches = sample.branches.iter();
    branches.filter(move |branch| is_user(branch.from) && is_user(branch.to))
}

/// Checks that a stack walks backwards through `round`. Returns the youngest branch's place.
fn check_stack(sample: &Sample, round: &[&Edge]) -> Result<Option<usize>> {
    let mut places = Vec::new();
    for Branch { from, to, kind, .. } in in_ring_3(sample) {
        let place = round.iter().position(|e| (e.from, e.to) == (*from, *to));
        let place = place.with_context(|| format!("{from:#x} to {to:#x} does not belong"))?;
        let known = round[place].kind;
        ensure!(*kind == known, "{from:#x} has type {kind}, not {known}");
        places.push(place);
    }
    let follows = |pair: &[usize]| pair[0] == (pair[1] + 1) % round.len();
    ensure!(
        places.windows(2).all(follows),
        "the branches are out of order: {places:?}, youngest first"
    );
    Ok(places.first().copied())
}

/// Samples [`TOUR`], whose branches that pass the filter are `round`.
fn check_tour(settings: &Settings, mut attr: Attr, round: &[&Edge]) -> Result<String> {
    attr.branch_sample_type |= u64::from(PERF_SAMPLE_BRANCH_TYPE_SAVE);
    let samples = record(settings, &[attr], TOUR)?.samples;
    let end = round.last().map_or(0, |last| last.from);
    for sample in &samples {
        if let Some(place) = check_stack(sample, round)?
            && sample.exact_ip
            && sample.ip <= end
        {
            let (youngest, next) = (round[place], round[(place + 1) % round.len()]);
            ensure!(
                sample.ip == youngest.from || (youngest.to..=next.from).contains(&sample.ip),
                "the youngest branch, to {:#x}, does not lead to {:#x}",
                youngest.to,
                sample.ip
            );
        }
    }
    let longest = samples.iter().map(|s| in_ring_3(s).count()).max();
    let (longest, depth) = (longest.unwrap_or(0), claims::branch_depth());
    let seen = format!("{} stacks of up to {longest} branches", samples.len());
    // The kernel may filter in software, after the records have filled with other branches.
    let least = depth * round.len() / Edge::round().len() - depth / 8;
    ensure!(longest >= least.max(1), seen);
    Ok(seen)
}

/// Records are the program's branches with their types, the youngest first.
pub fn order(settings: &Settings) -> Result<String> {
    let attr = stacks(settings, event::cycles(), ANY)?;
    check_tour(settings, attr, &Edge::round())
}

/// So they are in a PEBS record, where they also lead to its IP.
pub fn in_pebs(settings: &Settings) -> Result<String> {
    let attr = stacks(settings, pebs(settings, event::cycles(), 0)?, ANY)?;
    check_tour(settings, attr, &Edge::round())
}

/// Filters leave the branches of their types, and no others.
pub fn filter(settings: &Settings) -> Result<String> {
    let filters: [(u32, &[u32]); 2] = [
        (
            PERF_SAMPLE_BRANCH_ANY_CALL,
            &[PERF_BR_CALL, PERF_BR_IND_CALL],
        ),
        (
            PERF_SAMPLE_BRANCH_ANY_RETURN | PERF_SAMPLE_BRANCH_COND,
            &[PERF_BR_RET, PERF_BR_COND],
        ),
    ];
    let mut seen = Vec::new();
    for (filter, kinds) in filters {
        let mut round = Edge::round();
        round.retain(|edge| kinds.contains(&(edge.kind as u32)));
        let attr = stacks(settings, event::cycles(), filter)?;
        seen.push(check_tour(settings, attr, &round)?);
    }
    Ok(seen.join("; "))
}

/// In call-stack mode, records are the calls that have not returned.
pub fn call_stack(settings: &Settings) -> Result<String> {
    settings.backed(Feature::LbrCallStack)?;
    let mode =
        PERF_SAMPLE_BRANCH_CALL_STACK | PERF_SAMPLE_BRANCH_NO_FLAGS | PERF_SAMPLE_BRANCH_NO_CYCLES;
    let attr = stacks(settings, event::cycles(), mode)?;
    let samples = record(settings, &[attr], TOUR)?.samples;
    for sample in &samples {
        let seen = Vec::from_iter(in_ring_3(sample).map(|call| (call.from, call.to)));
        let known = Vec::from_iter(Edge::calls_at(sample.ip).iter().map(|e| (e.from, e.to)));
        let ip = sample.ip;
        ensure!(seen == known, "at {ip:#x} got {seen:x?}, not {known:x?}");
    }
    let inside = samples.iter().filter(|s| !s.branches.is_empty()).count();
    let seen = format!("{inside} of {} samples are inside a call", samples.len());
    ensure!(inside != 0, seen);
    Ok(seen)
}

/// Checks that more than `percent` of a program's branch records are as `holds` says.
fn check_share(
    settings: &Settings,
    attr: Attr,
    program: Program,
    percent: usize,
    holds: fn(&Branch) -> bool,
) -> Result<String> {
    let samples = record(settings, &[attr], program)?.samples;
    let all = || samples.iter().flat_map(in_ring_3);
    let (some, total) = (all().filter(|branch| holds(branch)).count(), all().count());
    let seen = format!("{some} of {total} records have it");
    ensure!(100 * some > percent * total, seen);
    Ok(seen)
}

/// Skips the case if architectural records lack the field with this bit in CPUID.
fn need_field(bit: u32) -> Result<()> {
    let claims = !claims::has_arch_lbr() || claims::cpuid(0x1c).ecx >> bit & 1 != 0;
    claimed(claims, "the field")
}

pub fn mispredict(settings: &Settings) -> Result<String> {
    settings.backed(Feature::LbrMispredict)?;
    need_field(0)?;
    let attr = stacks(settings, event::cycles(), ANY)?;
    check_share(settings, attr, DICE, 5, |branch| branch.mispredicted)
}

pub fn cycles(settings: &Settings) -> Result<String> {
    settings.backed(Feature::LbrCycles)?;
    claimed(claims::is_intel(), "the field")?;
    need_field(1)?;
    let attr = stacks(settings, event::cycles(), ANY)?;
    check_share(settings, attr, TOUR, 25, |branch| branch.cycles != 0)
}

/// Every branch of [`TOUR`] is taken, so one retires from each record to the next.
pub fn counters(settings: &Settings) -> Result<String> {
    settings.backed(Feature::LbrCounters)?;
    let loggable = claims::number("cpu/caps/branch_counter_nr");
    claimed(loggable != 0, "counters in branch records")?;
    let attr = event::generic(PERF_COUNT_HW_BRANCH_INSTRUCTIONS);
    let attr = stacks(settings, attr, ANY | PERF_SAMPLE_BRANCH_COUNTERS)?;
    check_share(settings, attr, TOUR, 90, |branch| branch.counters == 1)
}
