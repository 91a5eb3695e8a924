// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Exact counts and records, while the PMU or the whole guest is saved and restored again and again.

use std::fs;
use std::sync::LazyLock;

use serde_json::json;
use vm_pmu_guest_tests::{Counts, Plan, Run, Suite, execution, scratch};

const PERIOD: usize = 101;
/// Between them, these take faults and signals, start programs and repeat string instructions.
const EVENTFUL: [&str; 4] = ["count_faults", "count_signal", "count_fork", "count_rep"];

static MIGRATING: Suite = Suite::new("migrating", |plan| {
    let counted = EVENTFUL.iter().fold(compat(cases(plan)), |plan, name| {
        plan.case(*name, format!("{STAT} {name}"))
    });
    counted
        .workloads(EVENTFUL)
        .workloads(["debugger"])
        .options(["--append", "vdso32=0"])
        .case(
            "debugged",
            format!("{STAT} sh -c 'debugger step; debugger watch 1 0'"),
        )
        .options(["--migrate-every", "50"])
        .options(&*BASELINE)
        .case("hidden", "perf stat -x ';' -e branches:u true")
});
static RESPAWNING: Suite = Suite::new("respawning", |plan| {
    cases(plan).options(["--cpus", "2", "--respawn-every", "2000"])
});

const STAT: &str = "perf stat -x ';' -e instructions:u";

fn cases(plan: Plan) -> Plan {
    plan.options(["--counters", "exact"])
        .workloads(["long_run"])
        .case("count", format!("{STAT} long_run"))
        // With a fixed period, records wait in the guest's buffer until its task is switched out.
        // Each CPU has its own period, so the task stays on one.
        .case(
            "records",
            format!(
                "taskset 1 perf record -BN --no-bpf-event -e instructions:upp -c {PERIOD} long_run"
            ),
        )
}

fn compat(plan: Plan) -> Plan {
    let variables = "perf stat -o /dev/null -e task-clock env | wc -l";
    plan.workloads(["calls_32"])
        .case("compat", format!("{variables}; {STAT} calls_32"))
}

/// The options for a pool of two hosts: one lacks a feature, and the other some counters.
static BASELINE: LazyLock<[String; 2]> = LazyLock::new(|| {
    let dir = scratch("baseline");
    let features = ["cycles", "instructions", "precise", "lbr", "branches"];
    let host = |(general_counters, features): (u8, &[&str])| {
        let source =
            json!({"name": "exact", "general_counters": general_counters, "features": features});
        let report = json!({"model": "srf", "counters": "clock", "sources": [source]});
        let file = dir.join(format!("{general_counters}.json"));
        fs::write(&file, report.to_string()).unwrap();
        format!("--baseline={}", file.display())
    };
    [(8, &features[..4]), (5, &features)].map(host)
});

fn assert_exact(guest: &Suite, moves: &str) {
    let counted = guest.passed("count").stat().count("instructions:u");
    assert_eq!(counted, Counts::known("long_run").instructions);
    assert!(guest.total(moves) > 0);
    assert_eq!(guest.total("traces_lost"), 0);
    guest.assert_clean_log();
}

/// Each record must lie one period after the last, going by its place in the workload's loop.
fn assert_each_record_once(guest: &Suite) {
    let samples = guest.passed("records").recording().samples();
    let steps = execution("long_run", &[]);
    let mut next = PERIOD - 1;
    for (number, sample) in samples.iter().enumerate() {
        // Linux stretches a period by one if a task is switched in with a single event left.
        let found = (next..next + 2).find(|&index| steps[index].ip == sample.ip);
        next = found.unwrap_or_else(|| panic!("record {number} is out of step")) + PERIOD;
    }
    assert!(next >= steps.len(), "records are missing at the end");
    assert_eq!(guest.total("samples"), samples.len() as u64);
    assert_eq!(guest.total("dropped"), 0);
}

#[test]
fn counts_stay_exact_in_new_pmus() {
    assert_exact(&MIGRATING, "migrations");
    for name in EVENTFUL {
        let counted = MIGRATING.passed(name).stat().count("instructions:u");
        assert_eq!(counted, Counts::known(name).instructions, "{name}");
    }
}

#[test]
#[ignore = "long"]
fn counts_stay_exact_in_new_processes() {
    assert_exact(&RESPAWNING, "respawns");
}

#[test]
fn no_record_is_lost_or_doubled_in_new_pmus() {
    assert_each_record_once(&MIGRATING);
}

#[test]
#[ignore = "long"]
fn no_record_is_lost_or_doubled_in_new_processes() {
    assert_each_record_once(&RESPAWNING);
}

/// `vdso` is the number of instructions in a call of the vDSO, or of what stands in for it.
fn assert_32_bit_count(guest: &Suite, vdso: u64) {
    let case = guest.passed("compat");
    let variables: u64 = case.stdout_text().trim().parse().unwrap();
    let expected = 16 + 3 * variables + 20 * (2007 + vdso);
    assert_eq!(case.stat().count("instructions:u"), expected);
}

#[test]
fn a_32_bit_program_is_counted_exactly() {
    assert_32_bit_count(&MIGRATING, 2);
}

#[test]
#[ignore = "long"]
fn a_32_bit_program_is_counted_exactly_through_the_vdso() {
    static AMD: Suite = Suite::new("migrating-vdso", |plan| {
        compat(plan)
            .options(["--model", "zen4", "--counters", "exact"])
            .options(["--migrate-every", "50", "--append", "vdso32=1"])
    });
    // It saves four registers, enters the kernel, restores three and returns.
    assert_32_bit_count(&AMD, 9);
}

#[test]
fn a_debugger_works_under_exact_counting() {
    assert_eq!(MIGRATING.passed("debugged").stdout_text(), "50\n5\n");
}

#[test]
fn the_guest_sees_only_what_the_whole_pool_has() {
    let stat = MIGRATING.passed("hidden").stat();
    assert_eq!(stat.lines("branches:u")[0].value, "<not supported>");
    let log = MIGRATING.dmesg();
    let line = log.lines().find(|line| line.contains("generic registers:"));
    assert!(line.unwrap().ends_with(" 5"), "{line:?}");
}

#[test]
fn a_baseline_that_is_no_report_is_refused_before_the_boot() {
    let output = Run::new("bad-baseline")
        .args(["run", "--baseline", "/dev/null", "true"])
        .output();
    assert_eq!(output.status, 125, "{output}");
    assert!(output.stderr_text().contains("probe --json"), "{output}");
}
