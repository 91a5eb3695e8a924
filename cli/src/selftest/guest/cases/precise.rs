// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Cases for precise samples: Intel's PEBS and AMD's IBS.

use anyhow::{Result, ensure};
use perf_event_open_sys::bindings::{
    PERF_MEM_LVL_HIT, PERF_MEM_LVL_L1, PERF_MEM_LVL_SHIFT, PERF_MEM_LVLNUM_L1,
    PERF_MEM_LVLNUM_SHIFT, PERF_MEM_OP_LOAD, PERF_MEM_OP_STORE, PERF_SAMPLE_ADDR,
    PERF_SAMPLE_DATA_SRC, PERF_SAMPLE_REGS_INTR,
};
use vm_pmu::Feature;

use super::branches;
use crate::selftest::guest::claims;
use crate::selftest::guest::event::{self, Attr};
use crate::selftest::guest::measure::{Run, count, pebs, record, sampling};
use crate::selftest::guest::programs::{Instruction, MARK, SPIN};
use crate::selftest::guest::sample::Sample;
use crate::selftest::settings::Settings;
use crate::selftest::skip::claimed;

/// The bits of AX, R8, R9, R10 and R15 in `sample_regs_intr`, and of all XMM registers' halves.
const GENERAL: u64 = 1 | 0b1000_0111 << 16;
const XMM: u64 = 0xffff_ffff << 32;

/// Intel's events for every load and every store, since Haswell.
pub const ALL_LOADS: u64 = 0x81d0;
const ALL_STORES: u64 = 0x82d0;

pub fn ibs(settings: &Settings, pmu: &str, fields: u32) -> Result<Attr> {
    claimed(claims::has_driver(pmu), "IBS")?;
    settings.backed(Feature::Precise)?;
    let attr = event::attr(claims::number(&format!("{pmu}/type")), 0);
    Ok(sampling(settings, attr, fields))
}

/// Samples [`SPIN`], and has `check` compare each sample with the instruction that it names.
fn check_samples(
    settings: &Settings,
    attrs: &[Attr],
    mut check: impl FnMut(&Sample, &Instruction) -> Result<()>,
) -> Result<Run> {
    let run = record(settings, attrs, SPIN)?;
    for sample in &run.samples {
        ensure!(sample.exact_ip, "a sample's IP is not marked as exact");
        check(sample, Instruction::at(sample.ip)?)?;
    }
    Ok(run)
}

fn summary(run: Run) -> String {
    format!("{} samples", run.samples.len())
}

/// Checks the IPs, and where counts are exact, that no record is lost or repeated.
fn check_records(settings: &Settings, attr: Attr) -> Result<String> {
    let run = check_samples(settings, &[attr], |_, _| Ok(()))?;
    let (samples, periods) = (run.samples.len() as u64, run.counts[0] / attr.sample_period);
    let seen = format!("{samples} samples in {periods} periods");
    let least = if settings.exact { periods } else { 0 };
    ensure!((least..=periods + 1).contains(&samples), seen);
    Ok(seen)
}

/// Each record interrupts, and the kernel reloads the counter.
pub fn pebs_basic(settings: &Settings) -> Result<String> {
    let mut attr = pebs(settings, event::cycles(), 0)?;
    attr.wakeup_events = 1;
    check_records(settings, attr)
}

/// Records collect in the buffer, and the PMU reloads the counter.
pub fn pebs_large(settings: &Settings) -> Result<String> {
    check_records(settings, pebs(settings, event::cycles(), 0)?)
}

fn with_registers(mut attr: Attr, registers: u64) -> Attr {
    attr.sample_type |= u64::from(PERF_SAMPLE_REGS_INTR);
    attr.sample_regs_intr = registers;
    attr.wakeup_events = 1;
    attr
}

/// The registers are those that the sampled instruction left.
fn check_registers(sample: &Sample, known: &Instruction, registers: u64) -> Result<()> {
    let mut expected = vec![known.rax, MARK + 8, MARK + 9, MARK + 10, MARK + 15];
    if registers & XMM != 0 {
        expected.extend((0..32).map(|half| MARK + half / 2));
    }
    let seen = &sample.registers;
    ensure!(*seen == expected, "got {seen:x?}, not {expected:x?}");
    Ok(())
}

fn check_group(settings: &Settings, registers: u64) -> Result<String> {
    let attr = with_registers(pebs(settings, event::cycles(), 0)?, registers);
    let check = |sample: &_, known: &_| check_registers(sample, known, registers);
    check_samples(settings, &[attr], check).map(summary)
}

/// Skips the case unless records have groups. Linux refuses XMM registers otherwise.
fn need_adaptive_pebs(settings: &Settings) -> Result<()> {
    let attr = with_registers(pebs(settings, event::cycles(), 0)?, XMM);
    claimed(event::Event::open(attr, None).is_ok(), "adaptive PEBS")
}

pub fn pebs_registers(settings: &Settings) -> Result<String> {
    check_group(settings, GENERAL)
}

pub fn pebs_xmm(settings: &Settings) -> Result<String> {
    need_adaptive_pebs(settings)?;
    check_group(settings, GENERAL | XMM)
}

fn check_address(sample: &Sample, known: u64) -> Result<()> {
    let (ip, address) = (sample.ip, sample.address);
    ensure!(known != 0, "{ip:#x} makes no such access");
    ensure!(address == known, "got {address:#x}, not {known:#x}");
    Ok(())
}

fn memory_event(settings: &Settings, name: &str, fields: u32) -> Result<Attr> {
    claimed(claims::has_pebs(), "PEBS")?;
    pebs(settings, claims::named_event(name)?, fields)
}

/// Memory, registers, XMM registers and branches share one record.
pub fn pebs_all_groups(settings: &Settings) -> Result<String> {
    need_adaptive_pebs(settings)?;
    let attr = pebs(settings, event::raw(ALL_LOADS), PERF_SAMPLE_ADDR)?;
    let attr = branches::stacks(settings, attr, branches::ANY)?;
    let mut branches = 0;
    let attrs = [with_registers(attr, GENERAL | XMM)];
    let run = check_samples(settings, &attrs, |sample, known| {
        check_address(sample, known.load)?;
        for branch in branches::in_ring_3(sample) {
            Instruction::at(branch.from)?;
            Instruction::at(branch.to)?;
            branches += 1;
        }
        check_registers(sample, known, GENERAL | XMM)
    })?;
    ensure!(branches != 0, "no sample has a branch");
    Ok(summary(run))
}

pub fn load_addresses(settings: &Settings) -> Result<String> {
    let attrs = [pebs(settings, event::raw(ALL_LOADS), PERF_SAMPLE_ADDR)?];
    check_samples(settings, &attrs, |s, known| check_address(s, known.load)).map(summary)
}

pub fn store_addresses(settings: &Settings) -> Result<String> {
    let attrs = [pebs(settings, event::raw(ALL_STORES), PERF_SAMPLE_ADDR)?];
    check_samples(settings, &attrs, |s, known| check_address(s, known.store)).map(summary)
}

pub fn ibs_op(settings: &Settings) -> Result<String> {
    check_samples(settings, &[ibs(settings, "ibs_op", 0)?], |_, _| Ok(())).map(summary)
}

/// A load or a store is reported as such, with its address, and nothing else is.
pub fn ibs_addresses(settings: &Settings) -> Result<String> {
    let attrs = [ibs(
        settings,
        "ibs_op",
        PERF_SAMPLE_ADDR | PERF_SAMPLE_DATA_SRC,
    )?];
    let mut accesses = 0;
    let mut check = |sample: &Sample, known: &Instruction| {
        let (op, address) = match (known.load, known.store) {
            (0, 0) => (0, 0),
            (0, store) => (PERF_MEM_OP_STORE, store),
            (load, _) => (PERF_MEM_OP_LOAD, load),
        };
        let seen = sample.data_source as u32 & (PERF_MEM_OP_LOAD | PERF_MEM_OP_STORE);
        ensure!(seen == op, "{:#x} has operation {seen}, not {op}", known.ip);
        if op != 0 {
            accesses += 1;
            check_address(sample, address)?;
        }
        Ok(accesses)
    };
    // IBS picks among all instructions, so a short run may meet no access.
    for _ in 0..8 {
        let mut seen = 0;
        check_samples(settings, &attrs, |s, known| {
            check(s, known).map(|n| seen = n)
        })?;
        if seen != 0 {
            return Ok(format!("{seen} accesses"));
        }
    }
    anyhow::bail!("no sample is of a load or a store")
}

/// Fetches are of the program's code, though not only of what retires. Linux offers the event
/// with any IBS, so a PMU that does not claim it must give no sample.
pub fn ibs_fetch(settings: &Settings) -> Result<String> {
    let attr = ibs(settings, "ibs_fetch", 0)?;
    if claims::cpuid(0x8000_001b).eax & 2 == 0 {
        let samples = count(settings, &[attr], SPIN)?.samples.len();
        let seen = format!("{samples} samples, and CPUID claims none");
        ensure!(samples == 0, seen);
        return Ok(seen);
    }
    let run = record(settings, &[attr], SPIN)?;
    let is_near = |sample: &&Sample| (0..64).any(|n| Instruction::at(sample.ip + n).is_ok());
    let near = run.samples.iter().filter(is_near).count();
    let seen = format!("{near} of {} fetches are the program's", run.samples.len());
    ensure!(2 * near > run.samples.len(), seen);
    Ok(seen)
}

/// Loads of the same three lines hit the first-level cache.
pub fn memory_levels(settings: &Settings) -> Result<String> {
    settings.backed(Feature::MemoryLevels)?;
    let attrs = if claims::has_driver("ibs_op") {
        vec![ibs(settings, "ibs_op", PERF_SAMPLE_DATA_SRC)?]
    } else {
        let leader = memory_event(settings, "mem-loads-aux", 0).ok();
        let loads = memory_event(settings, "mem-loads", PERF_SAMPLE_DATA_SRC)?;
        leader.into_iter().chain([loads]).collect()
    };
    let hit = u64::from(PERF_MEM_LVL_L1 | PERF_MEM_LVL_HIT) << PERF_MEM_LVL_SHIFT;
    let (mut loads, mut hits) = (0, 0);
    check_samples(settings, &attrs, |sample, known| {
        let level = (sample.data_source >> PERF_MEM_LVLNUM_SHIFT & 0xf) as u32;
        if known.load != 0 {
            loads += 1;
            hits += u32::from(sample.data_source & hit == hit || level == PERF_MEM_LVLNUM_L1);
        }
        Ok(())
    })?;
    let seen = format!("{hits} of {loads} loads hit L1");
    ensure!(2 * hits > loads, seen);
    Ok(seen)
}
