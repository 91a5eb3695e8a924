// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! `perf record -a` on two CPUs, with page-table isolation on and off.

use vm_pmu_guest_tests::{Plan, Suite};

use crate::checks::assert_hot_ranking;
use crate::models::RECORD;

/// Linux drains large PEBS at a task's last switch, and names no task if another CPU has reaped it
/// by then. So each has its parent on its own CPU.
const ON_EACH_CPU: &str =
    r#"sh -c 'for cpu in 1 2; do taskset $cpu sh -c "hot 5; true" & done; wait'"#;

fn cases(plan: Plan, pti: &str) -> Plan {
    plan.options(["--cpus", "2", "--counters", "clock", "--append", pti])
        .options(["--append", "nohz_full=1"])
        .workloads(["hot"])
        .case(
            "all-cpus",
            format!("{RECORD} -a -c 10000000 -- {ON_EACH_CPU}"),
        )
}

/// Large PEBS holds samples back. Without their own timestamps they would sort after the exit of
/// their task, where perf has forgotten its mappings.
fn system_wide_samples_have_symbols(guest: &Suite) {
    let recording = guest.passed("all-cpus").recording();
    let commands = recording.fields("comm");
    let orphans = commands.iter().filter(|name| name.starts_with(':')).count();
    assert!(
        orphans * 10 < commands.len(),
        "{orphans} of {} samples have no task",
        commands.len()
    );
}

fn both_cpus_are_sampled(guest: &Suite) {
    let recording = guest.passed("all-cpus").recording();
    let (samples, cpus) = (recording.samples(), recording.fields("cpu"));
    for wanted in ["[000]", "[001]"] {
        let on_cpu = samples.iter().zip(&cpus).filter(|(_, cpu)| *cpu == wanted);
        assert_hot_ranking(&on_cpu.map(|(sample, _)| sample.clone()).collect::<Vec<_>>());
    }
}

#[test]
#[ignore = "long"]
fn pti_on() {
    static GUEST: Suite = Suite::new("system-wide-pti-on", |plan| cases(plan, "pti=on"));
    system_wide_samples_have_symbols(&GUEST);
    both_cpus_are_sampled(&GUEST);
}

#[test]
#[ignore = "long"]
fn pti_off() {
    static GUEST: Suite = Suite::new("system-wide-pti-off", |plan| cases(plan, "pti=off"));
    system_wide_samples_have_symbols(&GUEST);
    both_cpus_are_sampled(&GUEST);
}
