// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! How much a profiler slows a program.
//!
//! The machine's speed drifts from one second to the next. So one `perf record` has its events switched
//! off and on for short runs in turn, and only neighbours are compared.

use vm_pmu_guest_tests::{Measurement, Suite, TEXT_PROGRAMS, TEXTS, tsc_hz};

use crate::ROUNDS;
use crate::guest::guest;
use crate::table::{Table, median};

/// The pairs of runs of each program in a round.
const TURNS: usize = 3;

/// Each profiler's name, and the options of its `perf record`. `$C` is the cycles in 10 ms.
const PROFILERS: [(&str, &str); 7] = [
    ("default", ""),
    ("F-timer", "-e cpu-clock -F 100"),
    ("F-precise", "-e cycles:uP -F 100"),
    ("F-branches", "-e cycles:uP -F 100 -b"),
    ("c-timer", "-e cpu-clock -c 10000000"),
    ("c-precise", "-e cycles:uP -c $C"),
    ("c-branches", "-e cycles:uP -c $C -b"),
];

/// The script that `perf record` runs.
fn turns() -> String {
    let mut script = String::from("switch() { echo $1 >control; read -r _ <answer; }\n");
    for (name, arguments, copies) in TEXT_PROGRAMS {
        let program = format!(
            "busybox {name} {arguments} {}",
            "text ".repeat(copies.div_ceil(2))
        );
        let pair =
            format!("switch disable; measure off {program}\nswitch enable; measure on {program}\n");
        script += &pair.repeat(TURNS);
    }
    script
}

static GUEST: Suite = Suite::new("cost-slowdown", |plan| {
    let (mut plan, cycles) = (guest(plan, "clock"), tsc_hz() / 100);
    let turns = shell_words::quote(&turns()).into_owned();
    for round in 0..ROUNDS {
        for (name, options) in PROFILERS {
            let script = format!(
                "C={cycles}; cat {TEXTS}/* >text; mkfifo control answer
                 perf record -qBN -o /tmp/perf.data --control fifo:control,answer {options} -- sh -ec {turns}
                 rm text control answer"
            );
            plan = plan.case(format!("{name}-{round}"), script);
        }
    }
    plan
});

/// A program's time under `profiler`, against that without it.
fn slowdown(profiler: &str, program: usize, round: usize) -> f64 {
    let runs = Measurement::parse(&GUEST.passed(&format!("{profiler}-{round}")).stdout_text());
    let pairs = runs.chunks(2).skip(program * TURNS).take(TURNS);
    median(&Vec::from_iter(
        pairs.map(|pair| pair[1].seconds() / pair[0].seconds()),
    ))
}

pub fn report(table: &mut Table) {
    for (measure, profiler, base) in [
        ("`perf record`, against no profiling", "default", None),
        (
            "`cycles:uP -F 100`, against `cpu-clock` at that rate",
            "F-precise",
            Some("F-timer"),
        ),
        ("The same with `-b`", "F-branches", Some("F-timer")),
        (
            "`cycles:uP` every 10 ms, against `cpu-clock` at that rate",
            "c-precise",
            Some("c-timer"),
        ),
        ("The same with `-b`", "c-branches", Some("c-timer")),
    ] {
        let cell = |program| {
            let against = |round| base.map_or(1.0, |base| slowdown(base, program, round));
            Vec::from_iter(
                (0..ROUNDS).map(|round| slowdown(profiler, program, round) / against(round)),
            )
        };
        table.row(measure, &Vec::from_iter((0..TEXT_PROGRAMS.len()).map(cell)));
    }
}
