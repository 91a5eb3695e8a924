// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The event tables, against Intel's own lists.

use super::*;
use crate::spec::event::BranchClass::*;
use crate::spec::event::EventKind::*;
use crate::spec::identity::Identity;
use crate::spec::models::Model;
use crate::spec::perfmon;

/// What Intel's name for an event says that it counts.
fn kind_by_name(model: Model, name: &str) -> EventKind {
    match name.split_once('.').unwrap_or((name, "")) {
        ("INST_RETIRED", "ANY" | "ANY_P" | "PREC_DIST") => Instructions,
        ("CPU_CLK_UNHALTED", "THREAD" | "THREAD_P" | "CORE" | "CORE_P") => Cycles,
        ("CPU_CLK_UNHALTED", "REF_TSC" | "REF_TSC_P") => RefCycles,
        ("TOPDOWN", "SLOTS" | "SLOTS_P") => Slots,
        ("LONGEST_LAT_CACHE", "REFERENCE") => CacheReferences,
        ("LONGEST_LAT_CACHE", "MISS") => CacheMisses,
        ("BR_MISP_RETIRED", "ALL_BRANCHES") => BranchMisses,
        ("BR_INST_RETIRED", "ALL_BRANCHES") => Branches(All),
        ("BR_INST_RETIRED", "COND") => Branches(Conditional),
        ("BR_INST_RETIRED", "COND_TAKEN") => Branches(ConditionalTaken),
        ("BR_INST_RETIRED", "COND_NTAKEN") => Branches(ConditionalNotTaken),
        ("BR_INST_RETIRED", "NEAR_TAKEN") => Branches(Taken),
        ("BR_INST_RETIRED", "NEAR_CALL") => Branches(Calls),
        ("BR_INST_RETIRED", "NEAR_RETURN") => Branches(Returns),
        ("BR_INST_RETIRED", "FAR_BRANCH") => Branches(Far),
        ("MEM_INST_RETIRED" | "MEM_UOPS_RETIRED", "ALL_LOADS") => Loads,
        ("MEM_INST_RETIRED" | "MEM_UOPS_RETIRED", "ALL_STORES") => Stores,
        (_, "STORE_SAMPLE" | "STORE_LATENCY") => StoreSampling,
        (_, detail) if detail.starts_with("LOAD_LATENCY_GT_") => LoadLatency,
        ("LD_BLOCKS", "STORE_FORWARD") if model == Model::Spr => LoadLatencyAux,
        _ => Other,
    }
}

#[test]
#[cfg_attr(not(perfmon_lists), ignore = "needs ../shared/data/perfmon")]
fn kinds_agree_with_intels_lists() {
    let mut wrong = Vec::new();
    for (model, event, selector) in perfmon::events() {
        let name = event["EventName"].as_str().unwrap();
        let kind = model.identity().generation().classify(selector).kind;
        if kind != kind_by_name(model, name) {
            wrong.push(format!("{model}: {name} is {kind:?}"));
        }
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn a_counter_mask_changes_the_meaning_except_in_skylakes_precise_cycles() {
    let spr = Model::Spr.identity();
    let skylake = Identity { model: 0x55, ..spr };
    let selector = Selector {
        code: 0xc0,
        umask: 1,
        cmask: 16,
        invert: true,
        ..Selector::default()
    };
    assert_eq!(skylake.generation().classify(selector).kind, Cycles);
    assert_eq!(spr.generation().classify(selector).kind, Other);
}
