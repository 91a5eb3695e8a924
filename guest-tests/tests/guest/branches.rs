// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Branch records, against each program's known history.

use std::collections::{BTreeSet, HashMap};

use vm_pmu_guest_tests::BranchKind::{
    self, Call, Conditional, IndirectCall, IndirectJump, Jump, Return,
};
use vm_pmu_guest_tests::{
    Branch, Counts, Plan, Program, Recording, Step, Suite, execution, hex, is_kernel,
};

use crate::checks::FULL_STACK;
use crate::models::{
    ICX_EXACT, RECORD, SPR_CLOCK, SPR_EXACT, SRF_EXACT, UNDISTURBED, ZEN4_EXACT, on_guests,
};

const ANY: &[BranchKind] = &[Conditional, Jump, IndirectJump, Call, IndirectCall, Return];

/// One of perf's filters, and the near branches that it lets through.
type Filter = (&'static str, &'static [BranchKind]);

const FILTERS: &[Filter] = &[
    ("any,u", ANY),
    ("any_call,u", &[Call, IndirectCall]),
    ("any_ret,u", &[Return]),
    ("ind_call,u", &[IndirectCall]),
    ("ind_jmp,u", &[IndirectJump]),
    ("cond,u", &[Conditional]),
    ("call,u", &[Call]),
    ("any,u,save_type", ANY),
    ("any,u,no_flags,no_cycles", ANY),
];

/// The guest reads the stack from MSRs for the first, and from a PEBS record for the second.
const MODIFIERS: [&str; 2] = ["u", "upp"];
const PERIOD: usize = 1499;

/// Linux refuses the last filter on AMD.
const AMD_FILTERS: &[Filter] = FILTERS.split_last().unwrap().1;

fn filter_cases(mut plan: Plan, filters: &[Filter], modifiers: &[&str]) -> Plan {
    for (filter, _) in filters {
        for modifier in modifiers {
            let event = format!("-e instructions:{modifier} -c {PERIOD} -j {filter}");
            let script = format!("{UNDISTURBED} {RECORD} --per-thread {event} branch_kinds");
            plan = plan.case(format!("{filter}-{modifier}"), script);
        }
    }
    plan.workloads(["branch_kinds"])
}

pub fn filters(plan: Plan) -> Plan {
    filter_cases(plan, FILTERS, &MODIFIERS)
}

pub fn on_amd(plan: Plan) -> Plan {
    filter_cases(plan, AMD_FILTERS, &MODIFIERS[..1])
}

pub fn call_stacks(plan: Plan) -> Plan {
    MODIFIERS
        .iter()
        .fold(plan.workloads(["call_chain"]), |plan, modifier| {
            let event = format!("-e instructions:{modifier} -c 211 --call-graph lbr");
            plan.case(
                format!("chain-{modifier}"),
                format!("{RECORD} --per-thread {event} call_chain"),
            )
        })
}

pub fn counters(plan: Plan) -> Plan {
    let counted = "-e '{branch-instructions:uppp,instructions:u}:S' -c 997 -j any,u,counter";
    let misses = "-e '{branch-instructions,branch-misses}:S' -j any";
    plan.workloads(["branch_gaps"])
        .case(
            "counters",
            format!("{UNDISTURBED} {RECORD} {counted} branch_gaps"),
        )
        .case("misses", format!("{RECORD} {misses} branch_gaps"))
}

pub fn kernel(plan: Plan) -> Plan {
    // The delay skips its first page faults. Linux drops a legacy LBR's entry for a fault on code that
    // it cannot read, which leaves a gap.
    let dd = "-D 150 dd if=/dev/zero of=/dev/null bs=64 count=200000";
    plan.case(
        "kernel",
        format!("{RECORD} -e cycles:k -c 10000000 -j any,k,save_type {dd}"),
    )
    .workloads(["fault_in_loop"])
    .case(
        "returns",
        format!("{RECORD} -e cycles -c 10000000 -j any_ret,u,k fault_in_loop"),
    )
}

pub fn ratio(plan: Plan) -> Plan {
    plan.workloads(["three_in_four"]).case(
        "ratio",
        format!("{RECORD} -e cycles:upp -c 3000000 -j any,u three_in_four"),
    )
}

fn assert_histories(guest: &Suite, filters: &[Filter], modifiers: &[&str], depth: usize) {
    let history = execution("branch_kinds", &[]);
    for (filter, kinds) in filters {
        let stack_after = |instructions: usize| -> Vec<_> {
            let steps = history[..instructions].iter().rev();
            let passed = steps.filter(|step| step.kind.is_some_and(|kind| kinds.contains(&kind)));
            passed
                .filter_map(|step| Some((step.ip, step.taken_to?)))
                .take(depth)
                .collect()
        };
        let expected: Vec<_> = (PERIOD..history.len())
            .step_by(PERIOD)
            .map(stack_after)
            .collect();
        for modifier in modifiers {
            let stacks = guest
                .passed(&format!("{filter}-{modifier}"))
                .recording()
                .branch_stacks();
            let pairs = |stack: &Vec<Branch>| Vec::from_iter(stack.iter().map(|b| (b.from, b.to)));
            let stacks: Vec<_> = stacks.iter().map(pairs).collect();
            assert!(
                stacks == expected,
                "{filter}:{modifier}\n{stacks:x?}\n{expected:x?}"
            );
        }
    }
}

#[test]
fn arch_lbr_equals_the_history() {
    assert_histories(&SPR_EXACT, FILTERS, &MODIFIERS, FULL_STACK);
}

#[test]
#[ignore = "long"]
fn legacy_lbr_equals_the_history() {
    assert_histories(&ICX_EXACT, FILTERS, &MODIFIERS, FULL_STACK);
}

#[test]
#[ignore = "long"]
fn amd_lbr_equals_the_history() {
    assert_histories(&ZEN4_EXACT, AMD_FILTERS, &MODIFIERS[..1], 16);
}

on_guests!(saved_types_are_the_instructions_own, [SPR_EXACT], long: [ICX_EXACT]);

fn saved_types_are_the_instructions_own(guest: &Suite) {
    let program = Program::workload("branch_kinds");
    for modifier in MODIFIERS {
        let recording = guest
            .passed(&format!("any,u,save_type-{modifier}"))
            .recording();
        for branch in recording.branch_stacks().concat() {
            let expected = match program.instruction(branch.from).unwrap().kind.unwrap() {
                Conditional => "COND",
                Jump => "UNCOND",
                IndirectJump => "IND",
                Call => "CALL",
                IndirectCall => "IND_CALL",
                Return => "RET",
            };
            assert_eq!(branch.kind, expected, "{branch:x?}");
        }
    }
}

/// Asserts that each sample of `call_chain`, at a period of 211, holds the calls under way.
/// `skid` is 1 where the sample names the instruction after the one that overflowed.
#[track_caller]
pub fn assert_true_call_stacks(recording: &Recording, skid: usize) {
    let history = execution("call_chain", &[]);
    let mut calls = Vec::new();
    let chain_after = |step: &Step| {
        match step.kind {
            Some(Call) => calls.insert(0, step.ip),
            Some(Return) => drop(calls.remove(0)),
            _ => {}
        }
        calls.clone()
    };
    let chains: Vec<_> = history.iter().map(chain_after).collect();
    let (samples, stacks) = (recording.samples(), recording.branch_stacks());
    assert_eq!(samples.len(), history.len() / 211);
    // The numbers of instructions that may have retired at the last sample.
    let mut retired = BTreeSet::from([0]);
    for (index, (sample, stack)) in samples.iter().zip(&stacks).enumerate() {
        let sites: Vec<_> = stack.iter().map(|branch| branch.from).collect();
        let fits = |count: &usize| {
            let named = history.get(count - 1 + skid);
            named.is_some_and(|step| step.ip == sample.ip) && chains[count - 1] == sites
        };
        // Linux adds one to a period each time that a context switch finds one event left. It takes
        // that off the next period, unless PEBS reloads the counter.
        if skid == 1 {
            retired = BTreeSet::from([211 * index]);
        }
        let next = retired.iter().flat_map(|last| last + 211..=last + 213);
        retired = next.filter(fits).collect();
        assert!(!retired.is_empty(), "{sample:x?} {sites:x?}");
    }
}

on_guests!(call_stacks_are_the_true_chains, [SPR_EXACT], long: [ICX_EXACT]);

fn call_stacks_are_the_true_chains(guest: &Suite) {
    for (case, skid) in [("chain-u", 1), ("chain-upp", 0)] {
        let recording = guest.passed(case).recording();
        assert_true_call_stacks(&recording, skid);
        let chains = recording.call_chains();
        let deepest = ["leaf", "middle_inner", "middle", "second", "_start"];
        assert!(chains.iter().any(|chain| chain == &deepest), "{chains:?}");
    }
}

#[test]
#[ignore = "long"]
fn branch_counters_log_the_known_counts() {
    let program = Program::workload("branch_gaps");
    // The branches and the instructions since the entry before, which saturate at 3.
    let known = [
        ("after_1", 1, 1),
        ("after_2", 1, 2),
        ("after_3", 2, 3),
        ("after_6", 1, 3),
    ];
    let known = HashMap::from(known.map(|(label, branches, instructions)| {
        (program.symbol(label), branches | instructions << 2)
    }));
    let recording = SRF_EXACT.passed("counters").recording();
    // Only the raw dump has a line for each entry's counters, after the lines for the entries.
    let dump = recording.perf("report", &["-D"]);
    let stacks: Vec<_> = dump.split("... branch stack: nr:").skip(1).collect();
    assert_eq!(
        stacks.len() as u64,
        Counts::known("branch_gaps").branches / 997
    );
    for stack in stacks {
        let entries = stack.lines().filter_map(|line| {
            line.strip_prefix("..... ")?
                .split(' ')
                .find(|word| word.len() == 16)
        });
        let entries: Vec<_> = entries.take(2 * FULL_STACK).map(hex).collect();
        let (sources, counters) = entries.split_at(FULL_STACK);
        let expected: Vec<u64> = sources.iter().map(|from| known[from]).collect();
        assert_eq!(counters, expected, "{stack}");
    }
}

#[test]
#[ignore = "long"]
fn a_group_with_mispredictions_fails_cleanly() {
    let case = SRF_EXACT.case("misses");
    let error = case.stderr_text();
    assert!(
        error.contains("branch-misses") && error.contains("not supported"),
        "{error}"
    );
    assert_eq!(case.dmesg, "");
}

on_guests!(kernel_branches_join_up, long: [SPR_CLOCK, ICX_CLOCK]);

fn kernel_branches_join_up(guest: &Suite) {
    let stacks = guest.passed("kernel").recording().branch_stacks();
    let full = stacks
        .iter()
        .filter(|stack| stack.len() == FULL_STACK)
        .count();
    assert!(full >= 5, "{full} of {} stacks are full", stacks.len());
    for pair in stacks.iter().flat_map(|stack| stack.windows(2)) {
        let (younger, older) = (&pair[0], &pair[1]);
        assert!(is_kernel(younger.to), "{pair:x?}");
        // The filter goes by the target, so it passes an entry to the kernel and not the way out.
        let enters = !is_kernel(younger.from) && younger.kind == "SYSCALL";
        assert!(
            enters || (older.to..older.to + 4096).contains(&younger.from),
            "{pair:x?}"
        );
        assert!(!["", "-"].contains(&younger.kind.as_str()), "{pair:x?}");
    }
    // On icx the guest's kernel types each branch by decoding its own code.
    let kinds: Vec<_> = stacks
        .concat()
        .into_iter()
        .map(|branch| branch.kind)
        .collect();
    for kind in ["CALL", "RET", "COND"] {
        assert!(kinds.iter().any(|seen| seen == kind), "no {kind}");
    }
}

on_guests!(no_branch_is_missing_after_the_return_from_a_fault, long: [SPR_CLOCK, ICX_CLOCK]);

fn no_branch_is_missing_after_the_return_from_a_fault(guest: &Suite) {
    let program = Program::workload("fault_in_loop");
    let [touch, again] = ["touch", "again"].map(|label| program.symbol(label));
    let stacks = guest.passed("returns").recording().branch_stacks();
    let pairs = stacks.iter().flat_map(|stack| stack.windows(2));
    let returns = pairs.filter(|pair| is_kernel(pair[1].from) && pair[1].to == touch);
    let next: Vec<_> = returns.map(|pair| pair[0].to).collect();
    println!("{} of {} stacks hold a return", next.len(), stacks.len());
    // An interrupt returns to the second call as well, but a trace seldom starts in one.
    let whole = next.iter().filter(|to| **to == again).count();
    assert!(whole >= 3 && whole * 2 > next.len(), "{next:x?}");
}

#[test]
#[ignore = "long"]
fn a_branch_taken_three_times_in_four_shows_as_that() {
    let program = Program::workload("three_in_four");
    let [biased, again] = ["biased", "again"].map(|label| program.symbol(label));
    let stacks = SPR_CLOCK.passed("ratio").recording().branch_stacks();
    // A round starts where `again` leads, and the next entry says which way it went.
    let pairs = stacks.iter().flat_map(|stack| stack.windows(2));
    let rounds: Vec<_> = pairs.filter(|pair| pair[1].from == again).collect();
    let taken = rounds.iter().filter(|pair| pair[0].from == biased).count();
    let percent = 100.0 * taken as f64 / rounds.len() as f64;
    println!("taken in {percent:.1}% of {} rounds", rounds.len());
    assert!(rounds.len() >= 1000 && (percent - 75.0).abs() <= 3.0);
}
