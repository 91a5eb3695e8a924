// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A program that runs as a copy behaves as it does natively, and has the counts that the tracer gives.

use std::process::Command;

use vm_pmu_guest_tests::{ALL_EXITS, Measurement, Plan, Suite, TEXT_PROGRAMS, TEXTS, workload};

use crate::models::SPR_EXACT_ONCE;

const STAT: &str = "perf stat -x ';' -e instructions:u";
const ROUNDS: [u64; 2] = [10_000_000, 30_000_000];

pub fn cases(plan: Plan) -> Plan {
    let countdowns =
        ROUNDS.map(|rounds| format!("taskset 1 measure run {STAT} countdown {rounds}"));
    plan.workloads(["changing", "countdown", "measure"])
        // Pages that keep changing go to the tracer, which loses counts if two vCPUs race.
        .case("changing", format!("taskset 1 {STAT} changing"))
        .case("countdown", countdowns.join("\n"))
}

#[track_caller]
fn assert_native_output(guest: &Suite, case: &str, arguments: &[&str]) {
    let native = Command::new(workload(case))
        .args(arguments)
        .output()
        .unwrap();
    assert!(native.status.success() && !native.stdout.is_empty());
    assert_eq!(guest.passed(case).stdout, native.stdout);
    assert!(guest.total("instructions_in_copies") > guest.total("instructions_traced"));
    assert_eq!(guest.total("traces_lost"), 0);
}

#[test]
fn code_that_changes_is_never_run_as_it_was() {
    assert_native_output(&SPR_EXACT_ONCE, "changing", &[]);
}

#[test]
fn a_loop_on_registers_takes_no_exit_for_its_rounds() {
    let case = SPR_EXACT_ONCE.passed("countdown");
    let counts = Vec::from_iter(
        case.stat()
            .0
            .iter()
            .map(|line| line.value.parse::<u64>().unwrap()),
    );
    assert_eq!(counts[1] - counts[0], 2 * (ROUNDS[1] - ROUNDS[0]));
    let run = &Measurement::parse(&case.stdout_text())[1];
    assert!(
        run.ratio(&["instructions_in_copies"], ALL_EXITS) > 10_000.0,
        "{run:?}"
    );
}

#[test]
#[ignore = "long"]
fn signals_and_forks_see_nothing_of_the_copy_under_page_table_isolation() {
    static GUEST: Suite = Suite::new("translator-pti", |plan| {
        plan.options(["--counters", "exact", "--cpus", "2", "--append", "pti=on"])
            .workloads(["undisturbed"])
            .case("undisturbed", format!("{STAT} undisturbed 100"))
    });
    assert_native_output(&GUEST, "undisturbed", &["100"]);
}

#[test]
#[ignore = "long"]
fn the_translator_and_the_tracer_agree_on_real_programs() {
    fn guest(plan: Plan) -> Plan {
        let events = "instructions:u,branches:u,r11c4:u,r20c4:u,r02c4:u,r81d0:u,r82d0:u";
        let plan = plan.options(["--counters", "exact", "--model", "spr", "--copy", TEXTS]);
        TEXT_PROGRAMS
            .into_iter()
            .fold(plan, |plan, (name, arguments, _)| {
                let stat =
                    format!("perf stat -x ';' -e {events} /bin/busybox {name} {arguments} text");
                plan.case(
                    name,
                    format!("head -c 2000 {TEXTS}/Apache-2.0 >text; {stat}"),
                )
            })
    }
    static COPIED: Suite = Suite::new("agree-copied", guest);
    static TRACED: Suite = Suite::new("agree-traced", |plan| {
        guest(plan).options(["--no-translator"])
    });
    for (name, ..) in TEXT_PROGRAMS {
        let [copied, traced] = [&COPIED, &TRACED].map(|guest| {
            let case = guest.passed(name);
            let counts = case
                .stat()
                .0
                .into_iter()
                .map(|line| line.value.parse::<u64>().unwrap());
            (Vec::from_iter(counts), case.stdout.clone())
        });
        assert!(copied.0.len() == 7 && !copied.0.contains(&0), "{name}");
        assert_eq!(copied, traced, "{name}");
    }
    assert!(
        COPIED.total("instructions_in_copies") > 0 && TRACED.total("instructions_in_copies") == 0
    );
}
