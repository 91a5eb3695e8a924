// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The rows that come from a Linux guest which profiles BusyBox's programs.

use std::sync::OnceLock;

use vm_pmu_guest_tests::{
    ALL_EXITS, Measurement, Plan, Suite, TEXT_PROGRAMS, TEXTS, measure_programs, tsc_hz,
};

use crate::ROUNDS;
use crate::table::Table;

const SAMPLES: &[&str] = &["samples"];
/// Each case with a frequency, and the options of its `perf record`.
const FREQUENCIES: [(&str, &str); 3] = [
    ("default", ""),
    ("default-branches", "-b"),
    ("timer", "-e cpu-clock"),
];
/// The text that each program reads while `exact` counts it.
const EXACT_BYTES: usize = 8000;

/// The names of the cases in a round, and the options of their `perf record`.
static PROFILERS: OnceLock<Vec<(String, String)>> = OnceLock::new();

fn guest(plan: Plan, counters: &str) -> Plan {
    plan.options(["--counters", counters, "--cpus", "1", "--copy", TEXTS])
        .workloads(["measure"])
        .timeouts(600, 3600)
}

/// The configurations take turns, so that a change in the machine's speed reaches them all.
static CLOCK: Suite = Suite::new("cost-clock", |plan| {
    let unprofiled = measure_programs("", None);
    let mut plan = guest(plan, "clock").case("warm-up", &unprofiled);
    for round in 0..ROUNDS {
        for (name, options) in PROFILERS.get().unwrap() {
            let script = match name.as_str() {
                // The trap outlasts the last event by a few looks.
                "after" => format!("perf stat -e cycles -o /dev/null true; sleep 1\n{unprofiled}"),
                _ => {
                    measure_programs(&format!("perf record -qBN {options} --"), None)
                        + "rm perf.data"
                }
            };
            plan = plan.case(format!("{name}-{round}"), script);
        }
    }
    plan
});

static EXACT: Suite = Suite::new("cost-exact", |plan| {
    let script = measure_programs("perf stat -e instructions:u --", Some(EXACT_BYTES));
    (0..ROUNDS).fold(
        guest(plan, "exact").options(["--no-translator"]),
        |plan, round| plan.case(format!("count-{round}"), &script),
    )
});

fn totals(plan: Plan) -> Plan {
    let script = "perf stat -x ';' -e cycles skew 1500000; perf record -qBN skew 1500000";
    (0..ROUNDS).fold(guest(plan, "clock").workloads(["skew"]), |plan, round| {
        plan.case(round.to_string(), script)
    })
}

static TOTALS: Suite = Suite::new("cost-totals", totals);
static THROTTLED: Suite = Suite::new("cost-throttled", |plan| {
    totals(plan.options(["--default-sysctls"]))
});

/// For each program, a figure for each round, from that round's measurements of `cases`.
fn cells<const N: usize>(
    suite: &Suite,
    cases: [&str; N],
    figure: impl Fn([&Measurement; N]) -> f64,
) -> Vec<Vec<f64>> {
    let cell = |program: usize, round: usize| {
        let output = cases.map(|case| suite.passed(&format!("{case}-{round}")).stdout_text());
        let measured = output.map(|output| Measurement::parse(&output).remove(program));
        figure(measured.each_ref())
    };
    (0..TEXT_PROGRAMS.len())
        .map(|program| (0..ROUNDS).map(|round| cell(program, round)).collect())
        .collect()
}

fn rejected([run]: [&Measurement; 1]) -> f64 {
    100.0 * run.ratio(&["forecasts_rejected"], &["forecasts"])
}

fn slowdown([run, base]: [&Measurement; 2]) -> f64 {
    run.seconds() / base.seconds()
}

fn rate([run]: [&Measurement; 1]) -> f64 {
    run.total(SAMPLES) / run.seconds()
}

pub fn exact(table: &mut Table) {
    let per_exit = |[run]: [&Measurement; 1]| run.ratio(&["instructions_traced"], ALL_EXITS);
    table.row(
        "The tracer under `exact`: instructions for each exit",
        &cells(&EXACT, ["count"], per_exit),
    );
    table.row(
        "The tracer under `exact`: forecasts rejected, %",
        &cells(&EXACT, ["count"], rejected),
    );
}

/// The guest with the `clock` source. It boots when a row first needs it.
pub struct Clock(());

impl Clock {
    pub fn plan(wanted: &dyn Fn(&str) -> bool) -> Self {
        let mut profilers = Vec::new();
        let mut add = |name: &str, options: String| profilers.push((name.to_owned(), options));
        if ["idle", "samples", "rates"].into_iter().any(wanted) {
            add("after", String::new());
        }
        if wanted("samples") {
            let period = tsc_hz() / 100;
            add("plain", format!("-e cycles -c {period}"));
            add("user", format!("-e cycles:u -c {period}"));
            add("precise", format!("-e cycles:uP -c {period}"));
            add("branches", format!("-e cycles:uP -b -c {period}"));
        }
        for (name, options) in FREQUENCIES.into_iter().filter(|_| wanted("rates")) {
            add(name, options.into());
        }
        PROFILERS.set(profilers).unwrap();
        Self(())
    }

    pub fn samples(&self, table: &mut Table) {
        let per_sample =
            |case, exits: &[&str]| cells(&CLOCK, [case], |[r]| r.ratio(exits, SAMPLES));
        for (measure, cells) in [
            (
                "Debug exits for a PEBS sample with 32 branches",
                per_sample("branches", &["exits.debug"]),
            ),
            (
                "Debug exits for a PEBS sample without branches",
                per_sample("precise", &["exits.debug"]),
            ),
            (
                "Forecasts rejected, %",
                cells(&CLOCK, ["branches"], rejected),
            ),
            (
                "Exits beyond the guest's traps, for a plain sample",
                per_sample("plain", &["exits.debug", "exits.kick"]),
            ),
            (
                "The same for ring 3 alone",
                per_sample("user", &["exits.debug", "exits.kick"]),
            ),
        ] {
            table.row(measure, &cells);
        }
        self.profile(table, "precise", "`cycles:uP`, every 10 ms");
        self.profile(table, "branches", "The same with `-b`");
    }

    fn profile(&self, table: &mut Table, case: &str, name: &str) {
        table.row(
            &format!("{name}: slowdown"),
            &cells(&CLOCK, [case, "after"], slowdown),
        );
        if case != "timer" {
            table.row(
                &format!("{name}: samples a second"),
                &cells(&CLOCK, [case], rate),
            );
        }
    }

    pub fn idle(&self, table: &mut Table) {
        let exits = cells(&CLOCK, ["after"], |[run]| run.total(ALL_EXITS));
        table.row("Not profiling: exits", &exits);
    }

    pub fn rates(&self, table: &mut Table) {
        for (name, guest) in [("", &TOTALS), (", `--default-sysctls`", &THROTTLED)] {
            let rounds = (0..ROUNDS).map(|round| {
                let case = guest.passed(&round.to_string());
                let sampled: u64 = case.recording().samples().iter().map(|s| s.period).sum();
                sampled as f64 / case.stat().count("cycles") as f64
            });
            let measure = format!("Cycles in `perf record`, against `perf stat`{name}");
            table.row(&measure, &[rounds.collect()]);
        }
        for (case, options) in FREQUENCIES {
            let command = format!("perf record {options}");
            self.profile(table, case, &format!("`{}`", command.trim_end()));
        }
    }
}
