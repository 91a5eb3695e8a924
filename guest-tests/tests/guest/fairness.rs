// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A sample of cycles falls where the time went, by the same guest's `cpu-clock`.
//!
//! Both sample the same run. In an emulator, a function's true share can change fivefold from one
//! second to the next.

use std::collections::BTreeSet;

use vm_pmu_guest_tests::{Plan, Program, Recording, Suite, TEXTS};

use crate::checks::{assert_true_stacks, stacks_in};
use crate::models::RECORD;

/// What `perf record` is given: on the default model, and on one with IBS.
const EVENTS: &[&str] = &["-e cycles:u", "-e cycles:upp", "-e cycles:upp -b"];
const IBS: &[&str] = &["-e cycles:p"];
const RATES: &[&str] = &["-c 10000000", "-F 997", ""];

/// With these, a share's standard error is about one point.
const SAMPLES: u32 = 2200;

const SCRIPT: &str = "
import sys
counts = {}
for line in open(sys.argv[1]):
    for word in line.split():
        counts[word] = counts.get(word, 0) + len(word) ** 2
";

/// Each runs for about a second in the emulated host.
const SKEW: &str = "skew 1000000";
const GZIP: &str = "/usr/bin/gzip -c /tmp/text";
const SORT: &str = "/usr/bin/sort /tmp/text /tmp/text";
const PYTHON: &str = "/usr/bin/python3 -S /tmp/words.py /tmp/short";

fn case_name(event: &str, rate: &str) -> String {
    format!("{event} {rate}")
        .trim()
        .replace("-e ", "")
        .replace(' ', "_")
}

fn cases(plan: Plan, command: &str, events: &[&str], rates: &[&str], samples: u32) -> Plan {
    let program = command.split(' ').next().unwrap();
    let mut plan = plan
        .workloads(["measure", "skew"])
        .options(["--copy", TEXTS]);
    if program.starts_with('/') {
        plan = plan.options(["--copy", program]);
    }
    if command == PYTHON {
        let library = std::fs::canonicalize(program).unwrap();
        let library = library.to_str().unwrap().replace("/bin/", "/lib/");
        for part in ["os.py", "encodings"] {
            plan = plan.options(["--copy", &format!("{library}/{part}")]);
        }
    }
    plan = plan.case(
        "setup",
        format!(
            "cat {TEXTS}/* >/tmp/short
            for _ in $(seq 12); do cat /tmp/short; done >/tmp/text
            echo '{SCRIPT}' >/tmp/words.py"
        ),
    );
    let clock = format!("{RECORD} -o clock.data -e cpu-clock:u -F 499");
    for event in events {
        for rate in rates {
            let record = format!("{RECORD} {event} {rate} measure run {command}");
            plan = plan.case(
                case_name(event, rate),
                format!("SAMPLES={samples} {clock} {record}"),
            );
        }
    }
    plan.timeouts(600, 3000)
}

/// Asserts that each function with over 10% of either profile is within `points` of the clock's.
fn assert_fair(guest: &Suite, events: &[&str], rates: &[&str], points: f64) {
    let mut worst = 0.0f64;
    for event in events {
        for rate in rates {
            let case = guest.passed(&case_name(event, rate));
            let (others, ours) = (["perf", "measure"], case.recording());
            let shares = ours.function_shares(&others, &[]);
            // A timer that expires while we take a sample fires just after that instruction.
            let clock =
                Recording::new(case.file("clock.data")).function_shares(&others, &ours.times());
            for function in BTreeSet::from_iter(clock.keys().chain(shares.keys())) {
                let [expected, seen] = [&clock, &shares].map(|s| *s.get(function).unwrap_or(&0.0));
                if expected.max(seen) > 10.0 {
                    println!("{event} {rate}: {seen:.1}% for {expected:.1}% in {function}");
                    worst = worst.max((seen - expected).abs());
                }
            }
        }
    }
    assert!(worst > 0.0 && worst <= points, "off by {worst:.1} points");
}

#[test]
fn a_slow_instruction_keeps_its_share_and_gets_full_stacks() {
    static GUEST: Suite = Suite::new("fair", |plan| {
        cases(plan, SKEW, &EVENTS[2..], &RATES[..1], 400)
    });
    assert_fair(&GUEST, &EVENTS[2..], &RATES[..1], 8.0);
    let recording = GUEST.passed(&case_name(EVENTS[2], RATES[0])).recording();
    let stacks = stacks_in(&recording, &["slow", "fast"]);
    assert_true_stacks(&Program::workload("skew"), &stacks);
}

macro_rules! fair {
    ($($name:ident: $command:ident,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            #[ignore = "long"]
            fn on_the_default_model() {
                static GUEST: Suite = Suite::new(concat!("fair-", stringify!($name)), |plan| {
                    cases(plan, $command, EVENTS, RATES, SAMPLES)
                });
                assert_fair(&GUEST, EVENTS, RATES, 5.0);
            }

            #[test]
            #[ignore = "long"]
            fn with_ibs() {
                static GUEST: Suite = Suite::new(concat!("fair-ibs-", stringify!($name)), |plan| {
                    cases(plan.options(["--model", "zen4"]), $command, IBS, RATES, SAMPLES)
                });
                assert_fair(&GUEST, IBS, RATES, 5.0);
            }
        }
    )*};
}

fair! {
    skew: SKEW,
    gzip: GZIP,
    sort: SORT,
    python: PYTHON,
}
