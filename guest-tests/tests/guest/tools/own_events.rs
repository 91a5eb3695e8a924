// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A program that counts for itself. `own_events.c` says what runs between its system calls.

use vm_pmu_guest_tests::{Case, Plan, Suite};

use crate::models::on_guests;

const ROUNDS: u64 = 100_000;
const BRANCH_PERIOD: u64 = 1000;
/// The `si_code` of an overflow, and of the last that a refresh allows.
const POLL_IN: u64 = 1;
const POLL_HUP: u64 = 6;

pub fn exactly(plan: Plan) -> Plan {
    let signals = format!("own_events signals branches {BRANCH_PERIOD}");
    plan.workloads(["own_events", "count_fork"])
        .case("own-counts", "own_events counts count_fork")
        .case("own-signals", signals)
}

pub fn by_the_clock(plan: Plan) -> Plan {
    plan.workloads(["own_events"])
        .case("own-signals", "own_events signals cycles 50000000")
}

/// The numbers on all lines that start with `name`.
fn observed(case: &Case, name: &str) -> Vec<u64> {
    let text = case.stdout_text();
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let numbers = lines.filter(|line| line.0 == name).map(|line| line.1);
    let numbers = numbers.flat_map(str::split_whitespace);
    numbers.map(|number| number.parse().unwrap()).collect()
}

on_guests!(a_group_counts_while_it_is_enabled, [SPR_EXACT], long: [SRF_EXACT, ZEN4_EXACT]);

fn a_group_counts_while_it_is_enabled(guest: &Suite) {
    let case = guest.passed("own-counts");
    let windows = |count, rounds| [2 * rounds + 4 * count, rounds + count];
    assert_eq!(observed(&case, "group"), windows(1, ROUNDS));
    assert_eq!(observed(&case, "resumed"), windows(2, ROUNDS + 1));
    assert_eq!(observed(&case, "reset"), [0, 0]);
    assert_eq!(observed(&case, "after_reset"), windows(1, 7));
}

on_guests!(counting_starts_at_exec_and_passes_to_children, [SPR_EXACT], long: [SRF_EXACT, ZEN4_EXACT]);

fn counting_starts_at_exec_and_passes_to_children(guest: &Suite) {
    // The instructions of `count_fork.S`, and those of its first process.
    let case = guest.passed("own-counts");
    assert_eq!(observed(&case, "inherited"), [2019]);
    assert_eq!(observed(&case, "not_inherited"), [13]);
}

on_guests!(rdpmc_counts_a_few_instructions, [SPR_EXACT], long: [SRF_EXACT, ZEN4_EXACT]);

fn rdpmc_counts_a_few_instructions(guest: &Suite) {
    let case = guest.passed("own-counts");
    let instructions = [2, 2 + 3, 2 + 1 + 2 * 1000];
    assert_eq!(
        observed(&case, "rdpmc_instructions"),
        instructions.repeat(3)
    );
    assert_eq!(observed(&case, "rdpmc_branches"), [0, 1, 1000].repeat(3));
}

on_guests!(each_overflow_sends_a_signal, [SPR_EXACT], long: [SRF_EXACT, ZEN4_EXACT, SPR_CLOCK]);

fn each_overflow_sends_a_signal(guest: &Suite) {
    let signals = observed(&guest.passed("own-signals"), "signals");
    assert_eq!(signals, [POLL_IN, POLL_IN, POLL_HUP]);
}

on_guests!(the_signal_skids_by_one_instruction, [SPR_EXACT], long: [SRF_EXACT, ZEN4_EXACT]);

fn the_signal_skids_by_one_instruction(guest: &Suite) {
    let case = guest.passed("own-signals");
    // The instruction after the loop's branch starts the next round.
    let rounds = observed(&case, "rounds_before_first")[0];
    assert!(
        (BRANCH_PERIOD..=BRANCH_PERIOD + 1).contains(&rounds),
        "{rounds}"
    );
    assert_eq!(observed(&case, "count"), [3 * BRANCH_PERIOD]);
}
