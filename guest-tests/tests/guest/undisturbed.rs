// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A program cannot tell that it is traced, with page-table isolation on or off.

use std::process::Command;

use vm_pmu_guest_tests::{Plan, Suite, workload};

use crate::models::RECORD;

/// Each case's name, event and rounds. A trace of ring 3 alone is often lost to a switch of tasks at a
/// system call, and is then seldom tried, so that case needs many samples.
const EVENTS: [(&str, &str, &str); 2] = [
    ("user", "cycles:u -c 1000000", "400000"),
    ("precise", "cycles:pp -c 5000000", "80000"),
];

fn cases(plan: Plan, pti: &str) -> Plan {
    let plan = plan
        .options(["--cpus", "2", "--counters", "clock", "--append", pti])
        .options(["--append", "nohz_full=1"])
        .workloads(["undisturbed"]);
    EVENTS
        .into_iter()
        .fold(plan, |plan, (name, event, rounds)| {
            plan.case(name, format!("{RECORD} -e {event} -b undisturbed {rounds}"))
        })
}

fn assert_undisturbed(guest: &Suite) {
    for (name, _, rounds) in EVENTS {
        let native = Command::new(workload("undisturbed"))
            .arg(rounds)
            .output()
            .unwrap();
        assert!(native.status.success(), "{native:?}");
        let case = guest.passed(name);
        assert_eq!(case.stdout_text().as_bytes(), native.stdout, "{}", *case);
        let stacks = case.recording().branch_stacks();
        let traced = stacks.iter().filter(|stack| !stack.is_empty()).count();
        assert!(traced >= 10, "{name}: only {traced} samples were traced");
    }
}

#[test]
#[ignore = "long"]
fn pti_on() {
    static GUEST: Suite = Suite::new("undisturbed-pti-on", |plan| cases(plan, "pti=on"));
    assert_undisturbed(&GUEST);
}

#[test]
#[ignore = "long"]
fn pti_off() {
    static GUEST: Suite = Suite::new("undisturbed-pti-off", |plan| cases(plan, "pti=off"));
    assert_undisturbed(&GUEST);
}
