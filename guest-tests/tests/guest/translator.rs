// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! A program that runs as a copy behaves as it does natively, and has the counts that the tracer gives.

mod workloads;

use std::process::Command;

use vm_pmu_guest_tests::{
    ALL_EXITS, Branch, Measurement, Plan, Program, Suite, TEXT_PROGRAMS, TEXTS, python_library,
    scratch, translator_footprint, workload,
};

use crate::models::{RECORD, SPR_EXACT_ONCE};

const STAT: &str = "perf stat -x ';' -e instructions:u";
/// The events on which the translator and the tracer are compared.
const EVENTS: &str = "instructions:u,branches:u,r11c4:u,r20c4:u,r02c4:u,r81d0:u,r82d0:u";
const LIBM: &str = "/lib/x86_64-linux-gnu/libm.so.6";
const PERIOD: u64 = 1_000_003;
const ROUNDS: [u64; 2] = [10_000_000, 30_000_000];

pub fn cases(plan: Plan) -> Plan {
    let countdowns =
        ROUNDS.map(|rounds| format!("taskset 1 measure run {STAT} countdown {rounds}"));
    plan.workloads([
        "changing",
        "countdown",
        "measure",
        "reload_dynamic",
        "restartable",
        "ticked",
    ])
    .options(["--copy", LIBM])
    .case("changing", format!("{STAT} changing"))
    .case("reload_dynamic", format!("{STAT} reload_dynamic"))
    .case("restartable", format!("{STAT} restartable"))
    .case("ticked", format!("{STAT} $(which ticked)"))
    .case(
        "sampled",
        format!(
            "taskset 1 measure run {RECORD} -e instructions:upp -b -c {PERIOD} countdown {}",
            ROUNDS[1]
        ),
    )
    .case("countdown", countdowns.join("\n"))
}

#[track_caller]
fn assert_native_output(guest: &Suite, case: &str, arguments: &[&str]) {
    let native = Command::new(workload(case))
        .args(arguments)
        .current_dir(scratch(&format!("native-{case}")))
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
fn a_library_that_is_replaced_at_its_address_runs_anew() {
    assert_native_output(&SPR_EXACT_ONCE, "reload_dynamic", &[]);
}

#[test]
fn a_preempted_restartable_sequence_is_restarted() {
    assert_eq!(
        SPR_EXACT_ONCE.passed("restartable").stdout_text(),
        "40000, restarted\n"
    );
}

#[test]
fn signals_at_any_instruction_change_neither_the_result_nor_the_count() {
    let (case, native) = (
        SPR_EXACT_ONCE.passed("ticked"),
        Command::new(workload("ticked")).output(),
    );
    assert_eq!(case.stdout[..8], native.unwrap().stdout[..8]);
    let signals = u64::from_le_bytes(case.stdout[8..].try_into().unwrap());
    assert!(signals > 0);
    let fixed = Program::workload("ticked").symbol("known_fixed");
    assert_eq!(case.stat().count("instructions:u"), fixed + 4 * signals);
}

#[test]
fn samples_with_branches_leave_all_but_their_last_instructions_to_the_copy() {
    let case = SPR_EXACT_ONCE.passed("sampled");
    let (recording, run) = (
        case.recording(),
        &Measurement::parse(&case.stdout_text())[0],
    );
    let samples = recording.samples();
    // The loop is 180 instructions short of a whole period, and libc's start makes up for those.
    assert_eq!(samples.len() as u64, (2 * ROUNDS[1]).div_ceil(PERIOD));
    // The period is odd, so the samples take turns on the loop's two instructions.
    assert!(
        samples
            .windows(3)
            .all(|three| three[0].ip == three[2].ip && three[0].ip != three[1].ip)
    );
    let stacks = recording.branch_stacks();
    let is_the_loop = |branch: &Branch| {
        (branch.from, branch.to)
            == (
                samples[0].ip.max(samples[1].ip),
                samples[0].ip.min(samples[1].ip),
            )
    };
    assert!(stacks.iter().flatten().all(is_the_loop));
    // A switch of tasks empties the stack, but a moment of the loop fills it.
    assert!(stacks.iter().filter(|stack| stack.len() == 32).count() > samples.len() / 2);
    assert!(
        run.ratio(&["instructions_traced"], &["samples"]) < 120.0,
        "{run:?}"
    );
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
        let plan = plan.options(["--counters", "exact", "--model", "spr", "--copy", TEXTS]);
        TEXT_PROGRAMS
            .into_iter()
            .fold(plan, |plan, (name, arguments, _)| {
                let stat =
                    format!("perf stat -x ';' -e {EVENTS} /bin/busybox {name} {arguments} text");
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

#[test]
#[ignore = "long"]
fn gdb_stops_and_steps_as_it_does_uncounted() {
    // gdb reports an unknown name by a C++ exception.
    const GDB: &str = "/usr/bin/gdb -nx -batch -ex 'set startup-with-shell off' -ex 'break main' \
        -ex run -ex 'stepi 5' -ex 'p $pc' -ex 'watch -l ((char *)&text)[1]' -ex c -ex c -ex 'p $pc' \
        -ex delete -ex 'break by_protection' -ex c -ex c -ex 'p/d ((char *)&text)[1]' \
        -ex 'p nothing' -ex 'p 7' $(which changing) 2>&1 | grep -E '^([$]|No symbol|New value)'";
    static GUEST: Suite = Suite::new("translator-gdb", |plan| {
        plan.options(["--counters", "exact", "--memory", "1G"])
            .options(
                ["/usr/bin/gdb", &python_library()]
                    .into_iter()
                    .flat_map(|path| ["--copy", path]),
            )
            .workloads(["changing"])
            .case("plain", GDB)
            .case("counted", format!("{STAT} -o stat {GDB}"))
    });
    let [plain, counted] = ["plain", "counted"].map(|case| GUEST.passed(case).stdout_text());
    assert!(
        plain.contains("New value = 2 ") && plain.contains("$3 = 2\n"),
        "{plain}"
    );
    assert_eq!(counted, plain);
    assert!(GUEST.total("instructions_in_copies") > 100 * GUEST.total("instructions_traced"));
}

#[test]
#[ignore = "long"]
fn ten_times_the_code_takes_no_more_than_64_mib() {
    let [small, large] = translator_footprint();
    assert!(small > 2.0 && large < 64.0, "{small} and {large} MiB");
}
