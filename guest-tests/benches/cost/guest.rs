// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The rows that come from a Linux guest which profiles BusyBox's programs.

use vm_pmu_guest_tests::{
    ALL_EXITS, Measurement, Plan, Suite, TEXT_PROGRAMS, TEXTS, measure_programs,
};

use crate::ROUNDS;
use crate::table::Table;

/// The text that each program reads while `exact` counts it.
const EXACT_BYTES: usize = 8000;

pub fn guest(plan: Plan, counters: &str) -> Plan {
    plan.options(["--counters", counters, "--cpus", "1", "--copy", TEXTS])
        .workloads(["measure"])
        .timeouts(600, 3600)
}

static IDLE: Suite = Suite::new("cost-idle", |plan| {
    // The trap outlasts the last event by a few looks.
    let script = format!(
        "perf stat -e cycles -o /dev/null true; sleep 1\n{}",
        measure_programs("", None)
    );
    (0..ROUNDS).fold(guest(plan, "clock"), |plan, round| {
        plan.case(format!("after-{round}"), &script)
    })
});

static EXACT: Suite = Suite::new("cost-exact", |plan| {
    let script = measure_programs("perf stat -e instructions:u --", Some(EXACT_BYTES));
    (0..ROUNDS).fold(
        guest(plan, "exact").options(["--no-translator"]),
        |plan, round| plan.case(format!("count-{round}"), &script),
    )
});

fn count_and_sample(plan: Plan) -> Plan {
    let script = "perf stat -x ';' -e cycles skew 1500000; perf record -qBN skew 1500000";
    (0..ROUNDS).fold(guest(plan, "clock").workloads(["skew"]), |plan, round| {
        plan.case(round.to_string(), script)
    })
}

static TOTALS: Suite = Suite::new("cost-totals", count_and_sample);
static THROTTLED: Suite = Suite::new("cost-throttled", |plan| {
    count_and_sample(plan.options(["--default-sysctls"]))
});

/// For each program, a figure from each round of `case`.
pub fn cells(suite: &Suite, case: &str, figure: impl Fn(&Measurement) -> f64) -> Vec<Vec<f64>> {
    let cell = |program: usize, round: usize| {
        let output = suite.passed(&format!("{case}-{round}")).stdout_text();
        figure(&Measurement::parse(&output)[program])
    };
    (0..TEXT_PROGRAMS.len())
        .map(|program| (0..ROUNDS).map(|round| cell(program, round)).collect())
        .collect()
}

pub fn rejected(run: &Measurement) -> f64 {
    100.0 * run.ratio(&["forecasts_rejected"], &["forecasts"])
}

pub fn exact(table: &mut Table) {
    let per_exit = |run: &Measurement| run.ratio(&["instructions_traced"], ALL_EXITS);
    table.row(
        "The tracer under `exact`: instructions for each exit",
        &cells(&EXACT, "count", per_exit),
    );
    table.row(
        "The tracer under `exact`: forecasts rejected, %",
        &cells(&EXACT, "count", rejected),
    );
}

pub fn idle(table: &mut Table) {
    let exits = cells(&IDLE, "after", |run| run.total(ALL_EXITS));
    table.row("Not profiling: exits", &exits);
}

pub fn totals(table: &mut Table) {
    for (name, guest) in [("", &TOTALS), (", `--default-sysctls`", &THROTTLED)] {
        let rounds = (0..ROUNDS).map(|round| {
            let case = guest.passed(&round.to_string());
            let sampled: u64 = case.recording().samples().iter().map(|s| s.period).sum();
            sampled as f64 / case.stat().count("cycles") as f64
        });
        let measure = format!("Cycles in `perf record`, against `perf stat`{name}");
        table.row(&measure, &[rounds.collect()]);
    }
}
