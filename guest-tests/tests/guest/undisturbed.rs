// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A program cannot tell that it is traced, with page-table isolation on or off.

use std::process::Command;

use vm_pmu_guest_tests::{Plan, Suite, workload};

use crate::models::RECORD;

const ROUNDS: &str = "80000";
/// Each case's name and event.
const EVENTS: [(&str, &str); 2] = [
    ("user", "cycles:u -c 1000000"),
    ("precise", "cycles:pp -c 5000000"),
];

fn cases(plan: Plan, pti: &str) -> Plan {
    let plan = plan
        .options(["--cpus", "2", "--counters", "clock", "--append", pti])
        .options(["--append", "nohz_full=1"])
        .workloads(["undisturbed"]);
    EVENTS.into_iter().fold(plan, |plan, (name, event)| {
        plan.case(name, format!("{RECORD} -e {event} -b undisturbed {ROUNDS}"))
    })
}

fn assert_undisturbed(guest: &Suite) {
    let native = Command::new(workload("undisturbed"))
        .arg(ROUNDS)
        .output()
        .unwrap();
    assert!(native.status.success(), "{native:?}");
    for (name, _) in EVENTS {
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
