// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The rows that come from a Linux guest which profiles BusyBox's programs.

use std::sync::OnceLock;

use vm_pmu_guest_tests::{
    ALL_EXITS, Measurement, Plan, Suite, TEXT_PROGRAMS, TEXTS, measure_programs, tsc_hz,
};

use crate::ROUNDS;
use crate::table::{Goal, Table, median};

const SAMPLES: &[&str] = &["samples"];
const FREQUENCIES: [u32; 2] = [100, 4000];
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
    (0..ROUNDS).fold(guest(plan, "exact"), |plan, round| {
        plan.case(format!("count-{round}"), &script)
    })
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
        "`exact`: instructions for each exit",
        Goal::AtLeast(50.0),
        &cells(&EXACT, ["count"], per_exit),
    );
    table.row(
        "`exact`: forecasts rejected, %",
        Goal::Under(1.0),
        &cells(&EXACT, ["count"], rejected),
    );
}

/// The guest with the `clock` source. It boots when a row first needs it.
pub struct Clock(());

impl Clock {
    pub fn plan(wanted: &dyn Fn(&str) -> bool) -> Self {
        let mut profilers = Vec::new();
        let mut add = |name: &str, options: String| profilers.push((name.to_owned(), options));
        if wanted("idle") {
            add("after", String::new());
        }
        if wanted("samples") {
            let period = tsc_hz() / 100;
            add("plain", format!("-e cycles -c {period}"));
            add("user", format!("-e cycles:u -c {period}"));
            add("precise", format!("-e cycles:uP -c {period}"));
            add("timer", "-e cpu-clock:u -c 10000000".into());
            add("branches", format!("-e cycles:uP -b -c {period}"));
        }
        for hz in FREQUENCIES.into_iter().filter(|_| wanted("rates")) {
            add(&format!("precise{hz}"), format!("-e cycles:uP -F {hz}"));
            add(&format!("timer{hz}"), format!("-e cpu-clock:u -F {hz}"));
            add(&format!("branches{hz}"), format!("-e cycles:uP -b -F {hz}"));
        }
        PROFILERS.set(profilers).unwrap();
        Self(())
    }

    pub fn samples(&self, table: &mut Table) {
        let per_sample =
            |case, exits: &[&str]| cells(&CLOCK, [case], |[r]| r.ratio(exits, SAMPLES));
        for (measure, goal, cells) in [
            (
                "Debug exits for a PEBS sample with 32 branches",
                Goal::AtMost(16.0),
                per_sample("branches", &["exits.debug"]),
            ),
            (
                "Debug exits for a PEBS sample without branches",
                Goal::AtMost(1.5),
                per_sample("precise", &["exits.debug"]),
            ),
            (
                "Forecasts rejected, %",
                Goal::Under(1.0),
                cells(&CLOCK, ["branches"], rejected),
            ),
            (
                "Exits beyond the guest's traps, for a plain sample",
                Goal::AtMost(1.2),
                per_sample("plain", &["exits.debug", "exits.kick"]),
            ),
            (
                "The same for ring 3 alone",
                Goal::AtMost(1.2),
                per_sample("user", &["exits.debug", "exits.kick"]),
            ),
        ] {
            table.row(measure, goal, &cells);
        }
        for (case, event, limit) in [
            ("precise", "`cycles:uP`", 1.5),
            ("branches", "with `-b`", 2.0),
        ] {
            let slowdowns = cells(&CLOCK, [case, "timer"], slowdown);
            let name = format!("Fixed period, {event}");
            table.row(
                &format!("{name}: slowdown"),
                Goal::AtMost(limit),
                &slowdowns,
            );
            let rates = cells(&CLOCK, [case], rate);
            table.row(&format!("{name}: samples a second"), Goal::None, &rates);
        }
    }

    pub fn idle(&self, table: &mut Table) {
        let exits = cells(&CLOCK, ["after"], |[run]| run.total(ALL_EXITS));
        table.row("Not profiling: exits", Goal::AtMost(0.0), &exits);
    }

    /// `empty_exit` has the seconds that an exit takes when nothing is done for it.
    pub fn rates(&self, table: &mut Table, empty_exit: &[f64]) {
        let floor = |[run, base]: [&Measurement; 2]| {
            1.0 + run.total(&["exits.msr", "exits.rdpmc"]) * median(empty_exit) / base.seconds()
        };
        for hz in FREQUENCIES {
            for (case, event) in [("precise", "`cycles:uP`"), ("branches", "with `-b`")] {
                let (case, timer) = (&format!("{case}{hz}"), &format!("timer{hz}"));
                for (measure, cells) in [
                    ("samples a second", cells(&CLOCK, [case], rate)),
                    ("slowdown", cells(&CLOCK, [case, timer], slowdown)),
                    ("floor", cells(&CLOCK, [case, timer], floor)),
                ] {
                    table.row(
                        &format!("`-F {hz}`, {event}: {measure}"),
                        Goal::None,
                        &cells,
                    );
                }
            }
        }
    }
}
