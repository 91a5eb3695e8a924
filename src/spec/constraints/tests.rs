// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The tables against Intel's event lists, and the assignment against brute force.

use super::*;
use crate::spec::intel::{MSR_PEBS_FRONTEND, MSR_PEBS_LD_LAT};
use crate::spec::models::Model;
use crate::spec::perfmon::{self, number};

/// Reads `0,1,2,3`, `32` or `Fixed counter 0`.
fn counter_set(text: &str) -> u64 {
    match text.strip_prefix("Fixed counter ") {
        Some(number) => fixed(number.parse().unwrap()),
        None => text.split(',').map(|n| 1 << n.parse::<u8>().unwrap()).sum(),
    }
}

/// Events that also fit on a fixed counter. Intel lists that counter under a pseudo-encoding, and
/// Linux puts the general encoding on it too.
const ALSO_FIXED: [(&str, u8); 2] = [("INST_RETIRED.ANY_P", 0), ("CPU_CLK_UNHALTED.THREAD_P", 1)];

#[test]
#[cfg_attr(not(perfmon_lists), ignore = "needs ../shared/data/perfmon")]
fn the_tables_agree_with_every_event_in_intels_lists() {
    let mut wrong = Vec::new();
    for (model, event, selector) in perfmon::events() {
        let text = |field: &str| event[field].as_str().unwrap();
        let name = text("EventName").replace("CORE_P", "THREAD_P");
        let also = ALSO_FIXED.iter().find(|exception| exception.0 == name);
        let msr = number(&event, "MSRIndex") as u32;
        let value = number(&event, "MSRValue");
        let expected = Constraint {
            counters: counter_set(text("Counter")) | also.map_or(0, |also| fixed(also.1)),
            precise: match text("Precise") {
                "0" => NONE,
                _ => counter_set(text("PEBScounters")),
            },
            extra: (msr != 0).then_some((msr, value)),
        };
        let extra = Some(value);
        let generation = model.identity().generation();
        let ours = generation.constraint(Selector { extra, ..selector });
        if ours != expected {
            wrong.push(format!("{model} {name}: {ours:x?}, not {expected:x?}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn constraint(model: Model, code: u16, umask: u8) -> Constraint {
    let selector = Selector {
        code,
        umask,
        ..Selector::default()
    };
    model.identity().generation().constraint(selector)
}

#[test]
fn pseudo_encodings_fit_their_fixed_counter_alone() {
    for (umask, number) in [(1, 0), (3, 2), (4, 3)] {
        assert_eq!(constraint(Model::Spr, 0, umask).counters, fixed(number));
    }
    assert_eq!(constraint(Model::Spr, 0xa4, 1).counters, ANY);
}

#[test]
fn the_old_precise_instructions_are_special_on_ice_lake_alone() {
    assert_eq!(constraint(Model::Icx, 0xc0, 1).precise, fixed(0));
    assert_eq!(constraint(Model::Icx, 0xc0, 1).counters & ANY, ANY);
    assert_eq!(constraint(Model::Spr, 0xc0, 1).counters, ANY);
}

/// Tries every counter, and every register that can qualify it, for each event in turn.
fn brute_force(events: &[Constraint], free: u64, written: &[(u32, u64)]) -> bool {
    let Some((event, rest)) = events.split_first() else {
        return true;
    };
    let choices = match event.extra {
        None => vec![None],
        Some((MSR_OFFCORE_RSP_0 | MSR_OFFCORE_RSP_1, value)) => {
            vec![
                Some((MSR_OFFCORE_RSP_0, value)),
                Some((MSR_OFFCORE_RSP_1, value)),
            ]
        }
        extra => vec![extra],
    };
    let clashes = |(msr, value)| written.iter().any(|w| w.0 == msr && w.1 != value);
    let mut choices = choices.into_iter().filter(|c| !c.is_some_and(clashes));
    choices.any(|choice| {
        let written = [written, choice.as_slice()].concat();
        let mut bits = (0..64).filter(|bit| event.counters & free & 1 << bit != 0);
        bits.any(|bit| brute_force(rest, free & !(1 << bit), &written))
    })
}

#[test]
fn the_assignment_agrees_with_brute_force() {
    let msrs = [
        MSR_OFFCORE_RSP_0,
        MSR_OFFCORE_RSP_1,
        MSR_PEBS_LD_LAT,
        MSR_PEBS_FRONTEND,
    ];
    let mut random = fastrand::Rng::with_seed(3);
    let mut verdicts = [0; 2];
    for _ in 0..5000 {
        let all = 0x3f | fixed(0) | fixed(1);
        let available = all & (random.u64(..) | random.u64(..));
        let count = random.usize(..8);
        let event = |_| Constraint {
            counters: all & random.u64(..),
            precise: NONE,
            extra: msrs.get(random.usize(..8)).map(|m| (*m, random.u64(..3))),
        };
        let events: Vec<_> = (0..count).map(event).collect();
        let assigned = assign(&events, available);
        let possible = brute_force(&events, available, &[]);
        assert_eq!(assigned.is_some(), possible, "{events:x?} {available:x}");
        verdicts[usize::from(possible)] += 1;
        let mut free = available;
        for (event, bit) in events.iter().zip(assigned.unwrap_or_default()) {
            assert_ne!(event.counters & free & 1 << bit, 0, "{events:x?}");
            free &= !(1 << bit);
        }
    }
    assert!(verdicts.iter().all(|n| *n > 1000), "{verdicts:?}");
}
