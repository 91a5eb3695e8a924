// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The MSRs that the hypervisor has to hand to the device, in at most eight ranges.

use std::ops::Range;

use crate::sample::{CounterId, MAX_BRANCHES};
use crate::spec::amd::*;
use crate::spec::generation::Generation;
use crate::spec::ibs::{IBS_BR_TARGET, IBS_FETCH_CTL};
use crate::spec::intel::*;
use crate::spec::lbr::*;

pub(super) fn intel(generation: &Generation) -> [Option<Range<u32>>; 8] {
    let per_counter = |first| Some(first..first + u32::from(CounterId::MAX_GENERAL));
    let offcore = MSR_OFFCORE_RSP_0..MSR_OFFCORE_RSP_1 + 1;
    let entries = |first| first + MAX_BRANCHES as u32;
    // The legacy LBR's registers join their neighbours' ranges, because KVM allows so few.
    let (debug_start, store_end, branches) = match generation.lbr {
        Some(LbrFormat::Legacy) => (
            MSR_LBR_SELECT,
            entries(MSR_LASTBRANCH_0_TO_IP),
            Some(MSR_LBR_INFO_0..entries(MSR_LBR_INFO_0)),
        ),
        lbr => (
            IA32_DEBUGCTL,
            IA32_DS_AREA + 1,
            lbr.map(|_| IA32_LBR_INFO_0..entries(IA32_LBR_TO_0)),
        ),
    };
    [
        per_counter(IA32_PMC0),
        per_counter(IA32_PERFEVTSEL0),
        (!generation.extra_msrs.is_empty()).then_some(offcore),
        Some(debug_start..IA32_DEBUGCTL + 1),
        Some(IA32_FIXED_CTR0..MSR_PEBS_FRONTEND + 1),
        per_counter(IA32_A_PMC0),
        generation.pebs.map(|_| IA32_DS_AREA..store_end),
        branches,
    ]
}

pub(super) fn amd(generation: &Generation) -> [Option<Range<u32>>; 8] {
    let pairs = |first, count: u8| first..first + 2 * u32::from(count);
    let lbr = generation.lbr;
    let global = PERF_CNTR_GLOBAL_STATUS..PERF_CNTR_GLOBAL_STATUS_SET + 1;
    [
        lbr.map(|_| IA32_DEBUGCTL..IA32_DEBUGCTL + 1),
        lbr.map(|_| LBR_SELECT..DEBUG_EXTN_CTL + 1),
        (generation.version >= 2).then_some(global),
        Some(pairs(PERF_LEGACY_CTL0, LEGACY_COUNTERS)),
        Some(pairs(PERF_CTL0, CORE_COUNTERS)),
        lbr.map(|format| pairs(LAST_BRANCH_STACK_FROM0, format.depth())),
        generation.ibs.map(|_| IBS_FETCH_CTL..IBS_BR_TARGET + 1),
        None,
    ]
}
